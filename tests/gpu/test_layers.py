"""What the inference and training layers compute."""

import threading

import pytest
import torch
from support.tensors import assert_same_bits, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import octile

# Rounding to e4m3 errs by 2.6% of a normal value, so by 3.7% of a product of two.
FP8_ERROR = 0.045
GEMM_ERROR = 1e-3


def leaves(device, *shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]


def rounded(x, block):
    return octile.dequantize(octile.quantize(x.detach(), block), torch.float32).double()


def frozen_layer(in_features, out_features, device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return octile.nn.convert(torch.nn.Linear(in_features, out_features, device=device, dtype=dtype))


@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(256, 384, 256), (1, 128, 128), (1001, 130, 200), (17, 1, 7)]
)
def test_all_three_products_use_their_own_casts(device, tokens, n, k):
    x, weight, bias, dy = leaves(device, (tokens, k), (n, k), (n,), (tokens, n))
    torch.full((1 << 20,), 0xFF, dtype=torch.uint8, device=device)  # NaN for padding to reuse
    y = octile.linear(x, weight, bias)
    y.backward(dy)
    w = rounded(weight, (128, 128))
    assert relative_error(y.detach(), rounded(x, (1, 128)) @ w.T + bias.detach()) < GEMM_ERROR
    assert relative_error(x.grad, rounded(dy, (1, 128)) @ w) < GEMM_ERROR
    assert relative_error(weight.grad, rounded(dy, (128, 1)).T @ rounded(x, (128, 1))) < GEMM_ERROR
    torch.testing.assert_close(bias.grad, dy.sum(0))


@pytest.mark.parametrize("needs_grad", [(True, False), (False, True), (True, True)])
def test_training_is_close_to_high_precision(device, needs_grad):
    x, weight, dy = leaves(device, (3, 50, 256), (192, 256), (3, 50, 192), dtype=torch.bfloat16)
    wanted = [
        t
        for t, need in zip((x, weight), needs_grad, strict=True)
        if t.requires_grad_(need).requires_grad
    ]
    results = []
    for linear in (octile.linear, functional.linear):
        y = linear(x, weight)
        results.append([y.detach(), *torch.autograd.grad(y, wanted, dy)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert relative_error(ours, theirs) < FP8_ERROR


def test_no_tokens_give_zero_gradients(device):
    x, weight, bias = leaves(device, (2, 0, 128), (64, 128), (64,))
    y = octile.linear(x, weight, bias)
    y.sum().backward()
    assert y.shape == (2, 0, 64) and x.grad.shape == x.shape
    assert not weight.grad.any() and not bias.grad.any()


def test_second_derivatives_raise(device):
    x, weight = leaves(device, (4, 128), (64, 128))
    (dx,) = torch.autograd.grad(octile.linear(x, weight).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()


def test_autocast_sets_the_result_type_and_gradients_keep_their_own(device):
    x, weight = leaves(device, (40, 128), (64, 128))
    with torch.autocast(device, torch.bfloat16):
        y = octile.linear(x, weight).relu_()
        assert frozen_layer(128, 64, device, torch.float32)(x).dtype == y.dtype == torch.bfloat16
    y.sum().backward()
    assert x.grad.dtype == weight.grad.dtype == torch.float32


@pytest.mark.parametrize("shape", [(576,), (0, 576), (1, 576), (2, 67, 576)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_frozen_layer_is_a_cast_and_a_gemm(device, shape, dtype):
    layer = frozen_layer(576, 200, device, dtype)
    x = torch.randn(shape, dtype=dtype, device=device)
    a, b = octile.quantize(x.view(-1, 576)), layer.quantized_weight()
    options = octile.Options(constant_b=True)
    expected = octile.gemm(a, b, bias=layer.bias, out_dtype=dtype, options=options)
    assert_same_bits(layer(x), expected.view(*shape[:-1], 200))


def test_the_frozen_layer_passes_gradients_through(device):
    layer = frozen_layer(256, 200, device, torch.float32)
    x, dy = leaves(device, (33, 256), (33, 200))
    layer.bias.requires_grad_()
    layer(x).backward(dy)
    weight = octile.dequantize(layer.quantized_weight(), torch.float32).double()
    assert relative_error(x.grad, rounded(dy, (1, 128)) @ weight) < GEMM_ERROR
    torch.testing.assert_close(layer.bias.grad, dy.sum(0))


@pytest.mark.parametrize("trainable", [False, True])
def test_one_compiled_graph_trains_at_any_token_count(device, trainable):
    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(256, 400), torch.nn.Linear(400, 200, bias=False))
    octile.nn.convert(model.to(device), trainable=trainable)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    weights = [layer.weight for layer in model if trainable]
    for tokens in (5, 128, 160, 1001):
        x, dy = leaves(device, (tokens, 256), (tokens, 200))
        ours, eager = compiled(x), model(x)
        assert_same_bits(ours.detach(), eager.detach())
        gradients = [torch.autograd.grad(y, [x, *weights], dy) for y in (ours, eager)]
        for actual, expected in zip(*gradients, strict=True):
            assert_same_bits(actual, expected)
    assert counter.frame_count == 1


def test_a_weight_written_just_before_the_call_is_seen():
    layer = frozen_layer(4096, 4096, "cuda")
    x = torch.randn(1, 4096, dtype=torch.bfloat16, device="cuda")
    weights, results = torch.randn(2, 4096, 4096, device="cuda"), []

    def load_and_run(weight):
        octile.quantize(weight, (128, 128), out=layer.quantized_weight())
        return layer(x)

    expected = []
    for weight in weights:
        load_and_run(weight)
        torch.cuda.synchronize()
        expected.append(layer(x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [load_and_run(weights[i % 2]) for i in range(100)]
    graph.replay()
    assert_same_bits(torch.stack(results), torch.stack(expected * 50))


def test_a_training_step_replays_in_a_cuda_graph():
    x, weight, dy = leaves("cuda", (1001, 256), (384, 256), (1001, 384))

    def step():
        y = octile.linear(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), dy)

    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        captured = step()
    x.detach().normal_()
    graph.replay()
    for actual, expected in zip(captured, step(), strict=True):
        assert_same_bits(actual, expected)


def test_a_compiled_layer_runs_in_cuda_graphs_and_on_other_threads_streams():
    torch.compiler.reset()
    layer = frozen_layer(512, 384, "cuda")
    xs = torch.randn(4, 16, 512, dtype=torch.bfloat16, device="cuda")
    expected = torch.stack([layer(x) for x in xs])
    graphed = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    assert_same_bits(torch.stack([graphed(x).clone() for x in xs]), expected)

    compiled, results = torch.compile(layer, fullgraph=True), torch.zeros_like(expected)
    compiled(xs[0])
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                results[index] = compiled(xs[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(xs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_same_bits(results, expected)
