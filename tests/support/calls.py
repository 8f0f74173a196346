"""One small call of each kind, for the tests of PyTorch's machinery."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import octile
from octile.nn.experts._product import Frozen, Settings, frozen_experts
from octile.nn.linear._product import frozen_linear
from support.emulated_library import emulate
from support.tensors import assert_same_bits

TOKENS, K, N, EXPERTS = 8, 128, 256, 2
_UNCAST = octile.Options(cast_input=False)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def also_emulated(request, monkeypatch):
    """Also runs a test on the CPU through the launches, which see only addresses."""
    if request.param != "emulated":
        return request.param
    emulate(monkeypatch)
    return "cpu"


# For a test in a module that takes `also_emulated` as `device`. Dynamo can't trace the emulation.
not_emulated = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def inputs(device, seed=0):
    torch.manual_seed(seed)
    shapes = (TOKENS, K), (EXPERTS, N, K)
    return tuple(torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)


def model_of(device, trainable, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.ReLU(), torch.nn.Linear(N, 48))
    return octile.nn.convert(model.to(device, torch.bfloat16), trainable=trainable, **settings)


def assert_same_results(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_same_bits(ours, theirs)


def _blocks(w):
    return octile.quantize(w, (128, 128))


def _ids(x):
    return (x.detach()[:, :2] > 0).long()


def _gemm_out(x, w):
    out = x.detach().new_ones(TOKENS, N)
    return octile.gemm(octile.quantize(x), _blocks(w[0]), out=out, accumulate=True)


def _add_norm(x, w):
    residual = x.detach() * 2
    return octile.rms_norm_quantize(x, w[0, 0], residual=residual), residual


def _add_norm_select(x, w):
    residual = x.detach() * 2
    results = octile.rms_norm_select_experts(x, w[0, 0], w[1], 3, residual=residual, scale=2.5)
    return *results, residual


def _routed(x, w):
    routing = octile.route(_ids(x), EXPERTS)
    y = octile.grouped_gemm(octile.quantize(x[routing.tokens]), _blocks(w), routing.groups)
    return routing.combine(y, x.detach()[:, :2])


def _moe(x, w):
    down = _blocks(w[:, :128].contiguous())
    return octile.fused_moe(x, _blocks(w), down, _ids(x), x[:, :2])


def _experts(x, w):
    gate_up, down = [*_blocks(w)], [*_blocks(w[:, :128].contiguous())]
    held = Frozen(gate_up, "BlockFp8", down, "BlockFp8", None, None)
    return frozen_experts(x, _ids(x), x[:, :2], held, Settings(None, None))


def _pack(x, w):
    packed = octile.pack(octile.quantize(x.repeat(16, 1), (1, 32), dtype=torch.float4_e2m1fn_x2))
    assert packed.scale.dim() == 3
    return tuple(packed)


def _four_bit(kind, w):
    """Of any values, from operations that every tracer takes."""
    if kind is octile.Nvfp4:
        data = octile.quantize(w, (1, 32), dtype=torch.float4_e2m1fn_x2).data
        groups = octile.quantize(w[..., ::16]).data
        return octile.pack(kind(data, groups, w.new_full((), 2**-12, dtype=torch.float32)))
    words = (w.detach()[..., ::8].float() * 2**28).int()
    return octile.pack(kind(words, w.detach()[..., ::32] / 64, (words[..., ::4] & 15).byte()))


def _four_bit_moe(x, w):
    gate_up, down = _four_bit(octile.Int4, w), _four_bit(octile.Nvfp4, w[:, :128])
    return octile.fused_moe(x, gate_up, down, _ids(x), x[:, :2], options=_UNCAST)


def _mlp(x, w):
    return octile.fused_mlp(x, _blocks(w[0]), _blocks(w[1, :128]), down_bias=w[0, 0].detach())


def _k_grouped(x, w):
    ends = torch.tensor([0, K], dtype=torch.int32, device=x.device)
    return octile.k_grouped_gemm(octile.quantize(x), octile.quantize(w[0]), ends)


# Those that record no gradient.
LOW_LEVEL = {
    "quantize": lambda x, w: octile.quantize(x),
    "quantize_both": lambda x, w: octile.quantize_both(x, (1, 32)),
    "fp4": lambda x, w: octile.dequantize(
        octile.quantize(x, (1, 32), dtype=torch.float4_e2m1fn_x2)
    ),
    "pack": _pack,
    "silu": lambda x, w: octile.silu_mul_quantize(x),
    "norm": lambda x, w: octile.rms_norm_quantize(x, w[0, 0]),
    "add_norm": _add_norm,
    "scale_dim": lambda x, w: octile.scale_dim1(x),
    "gemm": lambda x, w: octile.gemm(octile.quantize(x), _blocks(w[0])),
    "gemm_out": _gemm_out,
    "k_grouped": _k_grouped,
    "select": lambda x, w: octile.select_experts(x, w[0], 2, groups=4, top_groups=2),
    "add_norm_select": _add_norm_select,
    "routed": _routed,
    "moe": _moe,
    "four_bit_moe": _four_bit_moe,
    "mlp": _mlp,
}
CALLS = {
    **LOW_LEVEL,
    "frozen": lambda x, w: frozen_linear(x, [*_blocks(w[0])], None, None, torch.bfloat16),
    "int4": lambda x, w: octile.quantized_linear(x, _four_bit(octile.Int4, w[0]), options=_UNCAST),
    "linear": lambda x, w: octile.linear(x, w[0], w[1, :, 0]),
    "experts": _experts,
    "trainable_moe": lambda x, w: octile.trainable_moe(x, w, w[:, :128], _ids(x), x[:, :2]),
}
