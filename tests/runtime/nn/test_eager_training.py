"""The kept launches of an eager linear's two passes, against the steps that tracers see."""

import pytest
import torch
from support.calls import assert_same_results
from support.emulated_library import emulate
from support.four_bit import KINDS, random_weight
from support.tensors import assert_same_bits, bits
from torch.utils.flop_counter import FlopCounterMode

import octile
from octile._native import abi
from octile.formats import read_weight
from octile.ops.cast.weights import empty_transpose, prepare_transpose


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    emulate(monkeypatch)
    return "cpu"


def watched():
    return FlopCounterMode(display=False)


def step(function, tensors, dy, learned):
    tensors = [t.detach().requires_grad_(i in learned) for i, t in enumerate(tensors)]
    y = function(*tensors)
    return [y.detach(), *torch.autograd.grad(y, [tensors[i] for i in learned], dy)]


def random(device, *shapes):
    return [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes]


@pytest.mark.parametrize("learned", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
@pytest.mark.parametrize(
    "tokens, n, k", [((256,), 128, 144), ((3, 45), 50, 37), ((), 16, 16)], ids=str
)
def test_kept_launches_give_the_bits_of_the_steps(device, tokens, n, k, learned):
    for _ in range(2):
        *tensors, dy = random(device, (*tokens, k), (n, k), (n,), (*tokens, n))
        actual = step(octile.linear, tensors, dy, learned)
        with watched():
            assert_same_results(actual, step(octile.linear, tensors, dy, learned))


def test_any_layout_and_one_tensor_in_two_places(device):
    x, weight, bias, dy = random(device, (32, 32), (32, 32), (64,), (32, 32))
    cases = [(x, x, dy), (x, weight, dy), (x.T, weight.T, dy[:1].expand(32, 32))]
    cases += [(x.view(4, 8, 32).transpose(0, 1), weight, dy.view(4, 8, 32).transpose(0, 1))]
    for x, weight, dy in cases * 2:
        actual = step(octile.linear, (x, weight, bias[::2]), dy, (0, 1))
        plain = [each.contiguous() for each in (x, weight, bias[::2])]
        with watched():
            assert_same_results(actual, step(octile.linear, plain, dy.contiguous(), (0, 1)))


@pytest.mark.parametrize("settings", [{"trainable": True}, {}, {"format": "mxfp4"}], ids=str)
def test_a_mode_may_start_after_the_forward_pass(device, settings):
    layer = octile.nn.convert(torch.nn.Linear(160, 200).to(device, torch.bfloat16), **settings)
    x, dy = random(device, (2, 9, 160), (2, 9, 200))
    y = layer(x.requires_grad_()).mul_(2)
    expected = [torch.autograd.grad(y, x, dy, retain_graph=True) for _ in range(2)]
    with watched():
        assert_same_results([torch.autograd.grad(y, x, dy)] * 2, expected)


def test_a_second_derivative_is_refused(device):
    x, weight, dy = (each.requires_grad_() for each in random(device, *[(32, 32)] * 3))
    (dx,) = torch.autograd.grad(octile.linear(x, weight), x, dy, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()


@pytest.mark.parametrize("format", ["per_row", "per_tensor", "mxfp8", "int4", "nvfp4"])
def test_a_dequantized_weights_gradient_follows_its_values(device, format):
    x, dy = random(device, (2, 9, 256), (2, 9, 144))
    for _ in range(3):
        plain = torch.nn.Linear(256, 144).to(device, torch.bfloat16)
        layer = octile.nn.convert(plain, format=format)
        assert_same_bits(step(layer, [x], dy, [0])[1], dy @ layer.dequantize().bfloat16())


def test_a_tensor_that_outlived_a_transform_passes_its_gradient_on(device):
    x, weight, dy = random(device, *[(32, 32)] * 3)
    escaped = []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x.requires_grad_())
    (dx,) = torch.autograd.grad(octile.linear(escaped[0], weight), x, dy)
    assert_same_bits(dx, step(octile.linear, (x, weight), dy, [0])[1])


def test_a_chain_names_the_error_of_a_later_call(monkeypatch):
    emulate(monkeypatch)
    x, weight = random("cpu", (32, 48), (16, 48))
    library, statuses = abi.library(), [0, 0, abi.INVALID, abi.INVALID]
    monkeypatch.setattr(library, "octile_gemm", lambda args: statuses.pop(0))
    for _ in range(2):
        octile.linear(x, weight)
    with pytest.raises(octile.ArgumentError):
        octile.linear(x, weight)
    assert not statuses


def test_a_repeated_step_is_its_launches_and_no_checks(monkeypatch):
    launches = emulate(monkeypatch)
    *tensors, dy = random("cpu", (32, 48), (16, 48), (32, 16))
    frozen = octile.quantize(tensors[1], (128, 128))
    for _ in range(2):
        launches.clear()
        step(octile.linear, tensors, dy, (0, 1))
        step(lambda x: octile.quantized_linear(x, frozen), tensors[:1], dy, (0,))
        monkeypatch.setattr("octile._native.launch.Launch.first", None)
    assert len(launches) == 6 + 4


@pytest.mark.parametrize("shape", [(1, 16), (200, 144), (3, 129, 272), (1030, 2064)], ids=str)
def test_the_transpose_moves_every_byte_and_pads_with_zeros(device, shape):
    *leading, rows, cols = shape
    data = torch.randint(256, (*leading, rows + 1, cols + 16), dtype=torch.uint8, device=device)
    data = data[..., 1:, 16:].view(torch.float8_e4m3fn)
    out = empty_transpose(data)
    bits(out).fill_(1)
    prepare_transpose(data, out).first(None)
    assert torch.equal(bits(out), torch.nn.functional.pad(bits(data).mT, (0, -rows % 16)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_packed_weight_is_widened_to_its_values(device, kind, dtype):
    for *leading, k in ((1, 128), (37, 208), (3, 24, 1168)):
        weight = random_weight(kind, (*leading, KINDS[kind].k_near(k, 8)), device)
        packed = octile.pack(weight)
        expected = read_weight("weight", packed).values().to(dtype)
        for _ in range(2):
            assert_same_bits(octile.dequantize(packed, dtype), expected)
