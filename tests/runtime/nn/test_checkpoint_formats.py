"""A layer loads each published format, multiplies it, and saves what it loaded."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tensors import relative_error
from torch import nn

import octile
from octile.nn import Linear, convert

N, K = 200, 288
E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROW, TENSOR = (1, K), (N, K)
# The weight's name and type; the scale's name, type and block, and its shape if that is no matrix.
CHECKPOINTS = {
    "blocks": ("weight", E4M3, "weight_scale_inv", torch.float32, (128, 128), None),
    "bfloat16 blocks": ("weight", E4M3, "weight_scale", torch.bfloat16, (128, 128), None),
    "E8M0 blocks": ("weight", E4M3, "scale", E8M0, (128, 128), None),
    "byte blocks": ("weight", E4M3, "weight_scale_inv", torch.uint8, (128, 128), None),
    "groups": ("weight", E4M3, "weight_scale", torch.float16, (1, 128), None),
    "channels": ("weight", E4M3, "weight_scale", torch.bfloat16, ROW, None),
    "flat channels": ("weight", E4M3, "weight_scale", torch.float32, ROW, (N,)),
    "scalar": ("weight", E4M3, "weight_scale_inv", torch.float32, TENSOR, ()),
    "one value": ("weight", E4M3, "weight_scale", torch.bfloat16, TENSOR, (1,)),
    "MXFP8": ("weight", E4M3, "weight_scale_inv", torch.uint8, (1, 32), None),
    "MXFP8 32x32": ("weight", E4M3, "weight_scale_inv", E8M0, (32, 32), None),
    "MXFP4": ("weight_packed", torch.uint8, "weight_scale", torch.uint8, (1, 32), None),
    "int8 MXFP4": ("weight", torch.int8, "weight_scale_inv", E8M0, (1, 32), None),
    "typed MXFP4": ("weight", FP4, "weight_scale", E8M0, (1, 32), None),
}
FORMAT_ERRORS = {"block": 0.05, "per_row": 0.05, "per_tensor": 0.05, "mxfp8": 0.05, "mxfp4": 0.14}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def checkpoint(name, exponents=4):
    """A state, and the values that it stands for."""
    weight_name, weight_dtype, scale_name, scale_dtype, block, shape = CHECKPOINTS[name]
    if weight_dtype == E4M3:
        weight = (64 * torch.randn(N, K)).to(E4M3)
        values = weight.float()
    else:
        pairs = torch.randint(256, (N, K // 2), dtype=torch.uint8)
        weight = pairs.view(weight_dtype)
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], -1).long()].view(N, K)
    grid = -(-N // block[0]), -(-K // block[1])
    if scale_dtype.itemsize == 1:
        biased = torch.randint(121 - exponents, 121, grid, dtype=torch.uint8)
        scale, factors = biased.view(scale_dtype), 2 ** (biased - 127.0)
    else:
        factors = scale = ((torch.rand(grid) + 0.1) / 64).to(scale_dtype)
    factors = factors.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    scale = scale if shape is None else scale.view(shape)
    return {weight_name: weight, scale_name: scale}, values * factors[:N, :K]


def contents(state):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).cpu().numpy().tobytes())
        for name, t in state.items()
    }


def assert_multiplies(layer, values, device="cpu"):
    x = torch.randn(5, K, device=device, requires_grad=True)
    y, values = layer(x), values.to(device)
    assert (
        relative_error(
            y.detach(), octile.dequantize(octile.quantize(x.detach()), x.dtype) @ values.T
        )
        < 2e-3
    )
    y.backward(dy := torch.randn_like(y))
    assert relative_error(x.grad, dy @ values) < 0.04


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_is_multiplied_and_saved_as_it_came(name, assign, device):
    state, values = checkpoint(name)
    expected = contents(state)
    layer = Linear(K, N, bias=False, device="meta" if assign else device)
    layer.load_state_dict(state, assign=assign)
    assert_multiplies(layer.to(device, torch.float16), values, device)
    assert contents(layer.state_dict()) == contents(state) == expected
    assert layer.state_dict()._metadata[""]["version"] == (1 if name == "blocks" else 2)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["channels", "MXFP8", "MXFP4"])
def test_shards_replace_any_earlier_format(name, order):
    for earlier in ("blocks", "MXFP8", "int8 MXFP4"):
        layer, (state, values) = Linear(K, N, bias=False), checkpoint(name)
        layer.load_state_dict(checkpoint(earlier)[0])
        for key in list(state)[::order]:
            layer.load_state_dict({key: state[key]}, strict=False)
        assert contents(layer.state_dict()) == contents(state)
        assert_multiplies(layer, values)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", ["channels", "MXFP8", "MXFP4"])
def test_assigned_shards_are_not_overwritten_by_packing(name, order):
    layer, (state, values) = Linear(K, N, bias=False, device="meta"), checkpoint(name)
    expected = contents(state)
    for key in list(state)[::order]:
        layer.load_state_dict({key: state[key]}, strict=False, assign=True)
    assert contents(layer.state_dict()) == contents(state) == expected
    assert_multiplies(layer, values)


@pytest.mark.parametrize(("exponents", "packed"), [(4, True), (30, False)])
def test_mxfp8_is_held_once_and_packed_only_if_it_can_be_given_back(exponents, packed, device):
    layer, (state, values) = Linear(K, N, False, device), checkpoint("MXFP8", exponents)
    layer.load_state_dict(state)
    assert (layer.quantized_weight().scale.dtype == torch.float32) == packed
    held = sum(each.nbytes for each in (*layer.parameters(), *layer.buffers()))
    assert held <= 1.05 * sum(each.nbytes for each in state.values())
    assert contents(copy.deepcopy(layer).cpu().state_dict()) == contents(state)
    assert relative_error(octile.dequantize(layer.quantized_weight()), values.to(device)) < 1e-4


@pytest.mark.parametrize(("zero_rows", "packed"), [(1, True), (N, False)])
def test_mxfp4_gives_back_the_scales_that_packing_rounds(zero_rows, packed, device):
    layer, (state, _) = Linear(K, N, False, device), checkpoint("MXFP4")
    state["weight_packed"][:zero_rows, :16], state["weight_scale"][:zero_rows, 0] = 0, 0
    layer.load_state_dict(state)
    assert (layer.quantized_weight().scale.dim() == 3) == packed
    assert contents(copy.deepcopy(layer).cpu().state_dict()) == contents(state)


@pytest.mark.parametrize("name", ["bfloat16 blocks", "MXFP8", "MXFP4"])
def test_reloading_keeps_the_addresses_that_a_graph_captured(name):
    layer = Linear(K, N, bias=False)
    layer.load_state_dict(checkpoint(name)[0])
    addresses = [each.data_ptr() for each in layer.parameters()]
    state, values = checkpoint(name)
    layer.load_state_dict(state)
    assert [each.data_ptr() for each in layer.parameters()] == addresses
    assert_multiplies(layer, values)


def test_a_static_input_scale_is_kept_for_saving():
    layer, (state, values) = Linear(K, N, bias=False), checkpoint("one value")
    state["input_scale"] = torch.tensor([0.3])
    layer.load_state_dict(state)
    assert contents(layer.bfloat16().state_dict()) == contents(state)
    assert_multiplies(layer, values)


def test_scales_written_in_place_are_saved_whole():
    layer = Linear(K, N, bias=False)
    layer.load_state_dict(checkpoint("bfloat16 blocks")[0])
    layer.weight_scale.uniform_()
    assert torch.equal(layer.state_dict()["weight_scale"], layer.weight_scale)


def test_a_write_that_could_not_reach_the_layer_is_refused():
    layer = Linear.from_linear(nn.Linear(K, N))
    with pytest.raises(octile.UnsupportedError, match="copy_"):
        layer.weight_scale_inv.data = layer.weight_scale_inv * 2
    before = layer.dequantize()
    layer.weight_scale_inv.data.mul_(2)
    assert torch.equal(layer.dequantize(), before * 2)
    packed = Linear.from_linear(nn.Linear(K, N), format="mxfp4")
    with pytest.raises(ValueError, match="read-only"):
        packed.state_dict()["weight_packed"].numpy()[0] = 0


@pytest.mark.parametrize("format", FORMAT_ERRORS)
def test_convert_quantizes_to_a_format_that_loads_again(format, device, tmp_path):
    model, x = nn.Sequential(nn.Linear(K, N)).to(device), torch.randn(7, K, device=device)
    expected = model(x).detach()
    y = convert(model, format=format)(x)
    assert FORMAT_ERRORS[format] / 5 < relative_error(y, expected) < FORMAT_ERRORS[format]
    empty = Linear(K, N, device="meta", format=format).state_dict(prefix="0.")
    save_file(state := model.state_dict(), tmp_path / "model.safetensors")
    assert [(n, t.dtype, t.shape) for n, t in empty.items()] == [
        (n, t.dtype, t.shape) for n, t in state.items()
    ]
    loaded = convert(nn.Sequential(nn.Linear(K, N))).to(device)
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(loaded(x), y)


@pytest.mark.parametrize("format", ["per_row", "mxfp8", "mxfp4"])
def test_a_layer_compiles_and_exports_with_its_gradient(format):
    layer, x = convert(nn.Linear(K, N), format=format), torch.randn(7, K, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for traced in (compiled, torch.export.export(layer, (x,)).module()):
        assert torch.equal(traced(x), layer(x))
        assert torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (traced, layer)))
