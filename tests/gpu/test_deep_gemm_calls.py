"""`octile.deep_gemm` against float64, against DeepGEMM itself, and as transformers calls it."""

import types

import pytest
import torch
from support.tensors import assert_same_bits, relative_error

import octile
from octile import deep_gemm

N, K, SIZES = 256, 512, (100, 0, 130, 1)
BFLOAT16_ERROR = 2.5e-3


def cast_rows(*shape, device):
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    data, scale = deep_gemm.per_token_cast_to_fp8(x.flatten(0, -2), use_ue8m0=False)
    return data.view(shape), scale.view(*shape[:-1], -1)


def cast_blocks(*shape, device):
    return tuple(octile.quantize(torch.randn(shape, device=device), (128, 128)))


def values(q):
    return octile.dequantize(q, torch.float32).double()


def dense(module, device):
    a, b = cast_rows(77, K, device=device), cast_blocks(N, K, device=device)
    d = torch.empty(77, N, dtype=torch.bfloat16, device=device)
    aligned = (a[0], module.get_mn_major_tma_aligned_tensor(a[1]))
    module.fp8_gemm_nt(aligned, b, d, disable_ue8m0_cast=True)
    return d, values(a) @ values(b).T


def contiguous(module, device, psum=False):
    """The valid rows, and with `psum` the padding rows too, whose zeros must come through."""
    step = module.get_mk_alignment_for_contiguous_layout()
    owners, ends = [], []
    for group, size in enumerate(SIZES):
        ends.append(len(owners) + size)
        owners += [group] * size + [-1] * (-size % step)
    owners, ends = (torch.tensor(t, dtype=torch.int32, device=device) for t in (owners, ends))
    a, b = cast_rows(len(owners), K, device=device), cast_blocks(len(SIZES), N, K, device=device)
    a[0].view(torch.uint8)[owners < 0] = 0
    d = torch.ones(len(owners), N, dtype=torch.bfloat16, device=device)
    layout = ends if psum else owners
    module.m_grouped_fp8_gemm_nt_contiguous(a, b, d, layout, recipe=None, use_psum_layout=psum)
    expected = (values(a) @ values(b).mT)[owners, range(len(owners))]
    return (d, expected) if psum else (d[owners >= 0], expected[owners >= 0])


def psum(module, device):
    return contiguous(module, device, psum=True)


def masked(module, device):
    a, b = (
        cast_rows(len(SIZES), 256, K, device=device),
        cast_blocks(len(SIZES), N, K, device=device),
    )
    counts = torch.tensor(SIZES, dtype=torch.int32, device=device)
    d = torch.empty(len(SIZES), 256, N, dtype=torch.bfloat16, device=device)
    module.fp8_m_grouped_gemm_nt_masked(a, b, d, masked_m=counts, expected_m=64)
    valid = torch.arange(256, device=device) < counts[:, None]
    return d[valid], (values(a) @ values(b).mT)[valid]


PRODUCTS = [dense, contiguous, psum, masked]


@pytest.fixture(autouse=True)
def seeded_with_default_alignment():
    torch.manual_seed(0)
    yield
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@pytest.fixture
def real():
    module = pytest.importorskip("deep_gemm", reason="DeepGEMM is not installed")
    if module is deep_gemm:
        pytest.skip("`import deep_gemm` gives Octile")
    return module


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_match_float64(device, product):
    assert relative_error(*product(deep_gemm, device)) < BFLOAT16_ERROR


@pytest.mark.parametrize("product", [contiguous, psum])
@pytest.mark.parametrize("alignment", [48, 64, 256])
def test_contiguous_layouts_follow_the_alignment_in_force(device, product, alignment):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    assert relative_error(*product(deep_gemm, device)) < BFLOAT16_ERROR


@pytest.mark.parametrize("in_place", [False, True])
def test_c_is_added(device, in_place):
    a, b = cast_rows(70, K, device=device), cast_rows(N, K, device=device)
    c = 20 * torch.randn(70, N, device=device)
    d, expected = c if in_place else torch.empty_like(c), c + values(a) @ values(b).T
    deep_gemm.fp8_gemm_nt(a, b, d, c, recipe=(1, 1, 128))
    assert relative_error(d, expected) < 1e-3


@pytest.mark.parametrize("product", PRODUCTS)
def test_products_match_deep_gemms(real, product):
    ours, _ = product(deep_gemm, "cuda")
    torch.manual_seed(0)
    theirs, _ = product(real, "cuda")
    assert relative_error(ours, theirs) < BFLOAT16_ERROR


@pytest.mark.parametrize("name", ["per_token_cast_to_fp8", "per_block_cast_to_fp8"])
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_casts_match_deep_gemms(real, name, use_ue8m0):
    x = torch.randn(300, 576, device="cuda")
    ours, theirs = (getattr(module.utils, name)(x, use_ue8m0) for module in (deep_gemm, real))
    assert [t.stride() for t in ours] == [t.stride() for t in theirs]
    if use_ue8m0:
        assert_same_bits(ours[0], theirs[0])
    # Otherwise the two round the scale in different places, which can tip an element's rounding.
    torch.testing.assert_close(ours[1], theirs[1], rtol=3e-7, atol=0)
    assert (ours[0].float() != theirs[0].float()).float().mean() < 1e-4


def test_helpers_match_deep_gemms(real):
    scale = torch.rand(3, 77, 4, device="cuda")
    ours, theirs = (
        torch.from_dlpack(module.transform_sf_into_required_layout(scale, 77, K, (1, 128), 3))
        for module in (deep_gemm, real)
    )
    assert ours.stride() == theirs.stride() and torch.equal(ours, theirs)
    assert deep_gemm.get_tma_aligned_size(77, 4) == real.get_tma_aligned_size(77, 4)
    for name in ("num_sms", "theoretical_mk_alignment_for_contiguous_layout"):
        assert getattr(deep_gemm, f"get_{name}")() == getattr(real, f"get_{name}")()


@pytest.fixture
def transformers_calls(monkeypatch):
    """transformers' DeepGEMM integration, on Octile, without its search for a card and nvcc."""
    calls = pytest.importorskip("transformers.integrations.deepgemm")
    if not hasattr(calls, "is_deepgemm_loadable"):
        pytest.skip("this version of transformers loads DeepGEMM differently")
    monkeypatch.setattr(calls, "is_deepgemm_loadable", lambda raise_error=False: True)
    monkeypatch.setattr(calls, "is_sm100", lambda: False)
    monkeypatch.setattr(calls, "_DEEPGEMM", None)
    monkeypatch.setattr(deep_gemm._install, "_MODULES", ())  # keeps the real one importable
    kernels = pytest.importorskip("transformers.integrations.hub_kernels")._KERNEL_MODULE_MAPPING
    monkeypatch.setitem(kernels, "deep-gemm", None)
    monkeypatch.setattr(deep_gemm._original, "load", lambda: "DeepGEMM is not installed")
    deep_gemm.install(transformers=True)
    return calls


@pytest.mark.filterwarnings("ignore:DeepGEMM was imported")
def test_transformers_linear_and_experts_run_on_octile(device, transformers_calls):
    x = torch.randn(33, K, dtype=torch.bfloat16, device=device)
    up, down = cast_blocks(3, N, K, device=device), cast_blocks(3, K, N, device=device)
    y = transformers_calls.deepgemm_fp8_fp4_linear(x, up[0][0], up[1][0], block_size=(128, 128))
    assert relative_error(y, values(octile.quantize(x)) @ values(up)[0].T) < BFLOAT16_ERROR

    flags = "_deepgemm_disabled is_transposed has_gate has_post_expert_norm _is_expert_parallel"
    experts = types.SimpleNamespace(
        **dict.fromkeys(flags.split(), False),
        **dict(up_proj=up[0], up_proj_scale_inv=up[1], act_fn=torch.relu, num_experts=3),
        **dict(down_proj=down[0], down_proj_scale_inv=down[1]),
        **dict(activation_scheme="dynamic", block_size=(128, 128)),
    )
    weights, ids = torch.rand(33, 3, device=device).topk(2)
    y = transformers_calls.deepgemm_fp8_fp4_experts_forward(experts, x, ids, weights)
    each = (x.double() @ values(up).mT).relu() @ values(down).mT
    expected = (each[ids, torch.arange(33, device=device)[:, None]] * weights[..., None]).sum(1)
    assert relative_error(y, expected) < 0.045  # two casts to e4m3, of 2.6% each
    with pytest.raises(octile.UnsupportedError, match="no fp8_fp4_mega_moe"):
        transformers_calls.load_deepgemm_kernel().fp8_fp4_mega_moe()
