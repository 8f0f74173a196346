"""`grouped_linear` against autograd in float64, and the buffers for weights' gradients."""

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.tensors import assert_same_bits, relative_error

import octile

device = also_emulated
FP8_ERROR = 0.045  # each of a product's two operands errs by 2.7%
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


def layer_of(device, ends=(5, 5, 140, 301), rows=330, n=144, k=208, dtype=torch.bfloat16):
    torch.manual_seed(rows)
    shapes = (rows, k), (len(ends), n, k), (len(ends), n), (rows, n)
    x, weight, bias, dy = (torch.randn(shape).to(device, dtype) for shape in shapes)
    return x, weight / k**0.5, torch.tensor(ends, device=device).int(), bias, dy


def float64_layer(x, weight, ends, bias):
    groups = (torch.arange(len(x), device=x.device)[:, None] >= ends.cummax(0).values).sum(1)
    y = torch.einsum("mk,gnk->mgn", x.double(), weight.double()) + bias.double()
    return (y * (groups[:, None] == torch.arange(len(ends), device=x.device))[..., None]).sum(1)


def step(function, layer, learned=(0, 1, 3)):
    *tensors, dy = [t.detach().requires_grad_(i in learned) for i, t in enumerate(layer)]
    y = function(*tensors)
    return [y.detach(), *torch.autograd.grad(y, [tensors[i] for i in learned], dy.to(y.dtype))]


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"ends": (128, 256, 256, 384), "rows": 384, "n": 256, "k": 128, "dtype": torch.float16},
        {"ends": (60,), "rows": 60, "n": 16, "k": 16, "dtype": torch.float32},
        {"ends": (-4, 70, 30, 900), "rows": 99, "n": 528},
        {"n": 37, "k": 50},
    ],
    ids=str,
)
def test_all_three_gradients(device, sizes):
    layer = layer_of(device, **sizes)
    actual, expected = step(octile.grouped_linear, layer), step(float64_layer, layer)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < FP8_ERROR and errors[-1] < 0.005, errors
    assert [each.dtype for each in actual] == [layer[0].dtype] * 4
    assert_same_results(step(octile.grouped_linear, layer), actual)


@pytest.mark.parametrize("biased", [False, True])
def test_rows_past_the_last_end_add_to_nothing(device, biased):
    def call(x, weight, ends, bias):
        return octile.grouped_linear(x, weight, ends.long(), bias if biased else None)

    layer, learned = layer_of(device), (0, 1, 3)[: 2 + biased]
    expected = step(call, layer, learned)
    layer[0][301:], layer[4][301:] = torch.nan, torch.inf
    y, dx, dweight, *_ = actual = step(call, layer, learned)
    assert_same_results(actual, expected)
    assert not y[301:].any() and not dx[301:].any() and not dweight[1].any()


def test_a_group_shares_no_scale_with_its_neighbours(device):
    layer = layer_of(device)
    expected = step(octile.grouped_linear, layer)[2]
    layer[0][:5] *= 1e4
    layer[4][140:] = torch.nan
    assert_same_bits(step(octile.grouped_linear, layer)[2][2], expected[2])


@pytest.mark.parametrize("rows", [0, 7])
def test_no_rows_give_zeros(device, rows):
    results = step(octile.grouped_linear, layer_of(device, (0, 0), rows))
    assert [each.shape[0] for each in results] == [rows, rows, 2, 2]
    assert not any(each.any() for each in results)


@pytest.mark.parametrize("learned", [0, 1, 3])
def test_a_gradient_does_not_depend_on_which_others_are_asked_for(device, learned):
    layer = layer_of(device)
    whole = dict(zip((0, 1, 3), step(octile.grouped_linear, layer)[1:], strict=True))
    assert_same_bits(step(octile.grouped_linear, layer, [learned])[1], whole[learned])


class Grouped(torch.nn.Module):
    def forward(self, *layer):
        return octile.grouped_linear(*layer)


def test_compiled_and_exported_calls_give_eagers_gradients(device):
    torch.compiler.reset()
    compiled = torch.compile(Grouped(), backend="aot_eager", fullgraph=True, dynamic=True)
    for layer in (layer_of(device, rows=401), layer_of(device)):
        expected = step(octile.grouped_linear, layer)
        assert_same_results(step(compiled, layer), expected)
    assert_same_results(step(torch.export.export(Grouped(), layer[:4]).module(), layer), expected)


@pytest.mark.gpu
def test_one_captured_graph_serves_every_routing():
    layer = layer_of("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(octile.grouped_linear, layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(octile.grouped_linear, layer)
    layer[2].copy_(torch.tensor([0, 200, 201, 260]))
    graph.replay()
    assert_same_results(results, step(octile.grouped_linear, layer))


@pytest.mark.parametrize(
    "index, change, message",
    [
        (0, lambda x: x[None], r"must be \[M, K\] and \[G, N, K\]"),
        (1, lambda weight: weight.mT, r"must be \[M, K\] and \[G, N, K\]"),
        (1, lambda weight: weight.to(torch.float8_e4m3fn), "weight is torch.float8_e4m3fn"),
        (2, lambda ends: ends[1:], "ends has shape"),
        (2, lambda ends: ends.tolist(), "ends must be a torch.Tensor"),
        (3, lambda bias: bias[0], "bias has shape"),
        (3, lambda bias: bias.to("meta"), "bias is on meta"),
    ],
)
def test_a_bad_argument_is_named(index, change, message):
    layer = list(layer_of("cpu")[:4])
    layer[index] = change(layer[index])
    with pytest.raises(octile.OctileError, match=message):
        octile.grouped_linear(*layer)


def buffered(kind, device):
    """An input, a weight, and a call on the two and a buffer."""
    x, weight, ends, _, _ = layer_of(device, n=128, k=128)
    if kind == "linear":
        return x, weight[0].clone(), lambda x, w, to: octile.linear(x, w, weight_grad=to)
    if kind == "grouped":
        return x, weight, lambda x, w, to: octile.grouped_linear(x, w, ends, weight_grad=to)
    both, routing = weight.repeat(1, 2, 1), ((x[:, :2] > 0).long(), x[:, 2:4].clone())
    if kind == "down":
        return x, weight, lambda x, w, to: octile.trainable_moe(x, both, w, *routing, down_grad=to)
    return x, both, lambda x, w, to: octile.trainable_moe(x, w, weight, *routing, gate_up_grad=to)


@pytest.mark.parametrize("kind", ["linear", "grouped", "gate_up", "down"])
def test_a_buffer_gets_the_unrounded_gradient_of_each_step(device, kind):
    x, weight, call = buffered(kind, device)
    wide, buffer = weight.float().requires_grad_(), torch.ones_like(weight, dtype=torch.float32)
    call(x, wide, None).sum().backward()
    first, second = (call(x.requires_grad_(), weight.requires_grad_(), buffer) for _ in range(2))
    torch.autograd.grad(first.sum(), x, retain_graph=True)
    (returned,) = torch.autograd.grad(first.sum(), weight, retain_graph=True)
    assert buffer.eq(1).all() and relative_error(returned, wide.grad) < 0.005
    first.sum().backward()
    second.sum().backward()
    assert weight.grad is None and relative_error(buffer, 1 + 2 * wide.grad) < 1e-6


def test_a_layers_buffer_is_written_from_compiled_code(device):
    layer = octile.nn.TrainableLinear(128, 32, device=device)
    x = torch.randn(3, 20, 128, device=device)
    layer(x).square().sum().backward()
    layer.weight_grad, expected = torch.zeros_like(layer.weight), layer.weight.grad.clone()
    torch.compiler.reset()
    torch.compile(lambda x: layer(x).square().sum(), backend="aot_eager")(x).backward()
    assert_same_bits(layer.weight.grad, expected)
    assert relative_error(layer.weight_grad, expected) < 1e-6
    assert [*layer.state_dict()] == ["weight", "bias"]


@pytest.mark.parametrize(
    "change, message",
    [
        (torch.Tensor.bfloat16, "is torch.bfloat16"),
        (lambda buffer: buffer[1:], "has shape"),
        (lambda buffer: buffer.mT, "has strides"),
        (lambda buffer: buffer.to("meta"), "is on meta"),
        (torch.Tensor.requires_grad_, "requires grad"),
    ],
)
@pytest.mark.parametrize("kind", ["linear", "grouped", "down"])
def test_a_bad_buffer_is_named(kind, change, message):
    x, weight, call = buffered(kind, "cpu")
    with pytest.raises(octile.OctileError, match=f"_grad {message}"):
        call(x, weight, change(weight.float()))
