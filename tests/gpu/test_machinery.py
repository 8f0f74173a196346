"""Under each of PyTorch's tracers, modes, subclasses and lazy flags: eager's bits, or an error."""

import contextlib
import io
import warnings

import pytest
import torch
from support.calls import CALLS, LOW_LEVEL, also_emulated, assert_same_results, inputs, model_of
from support.tensors import assert_same_bits
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import octile

device = also_emulated
every_call = pytest.mark.parametrize("name", CALLS)
both_layers = pytest.mark.parametrize("trainable", [False, True])
pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
    pytest.mark.filterwarnings("error:.*needs a gradient"),
]


class Seen:
    """A mode that notes what it is shown."""

    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def note(self, function, types, args=(), kwargs=None):
        self.namespaces.add(str(function).partition(".")[0])
        return function(*args, **(kwargs or {}))


class DispatchMode(Seen, TorchDispatchMode):
    __torch_dispatch__ = Seen.note


class FunctionMode(Seen, TorchFunctionMode):
    __torch_function__ = Seen.note


class Marked(torch.Tensor):
    pass


def plain(tensor):
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.trigger_wait()
    return tensor.as_subclass(torch.Tensor)


TRACERS = {
    "make_fx": lambda call, *given: make_fx(call)(*given),
    "pre_dispatch": lambda call, *given: make_fx(call, pre_dispatch=True)(*given),
    "jit": lambda call, *given: torch.jit.trace(
        lambda *each: tuple(tree_leaves(call(*each))), given, check_trace=False
    ),
}


@pytest.mark.parametrize("tracer", TRACERS)
@every_call
def test_a_traced_graph_gives_the_eager_bits_on_new_inputs(device, name, tracer):
    CALLS[name](*inputs(device))  # so that a launch is remembered
    graph = TRACERS[tracer](CALLS[name], *inputs(device))
    fresh = inputs(device, seed=1)
    assert_same_results(graph(*fresh), CALLS[name](*fresh))


@both_layers
def test_make_fx_records_a_converted_model(device, trainable):
    model, x, fresh = model_of(device, trainable), inputs(device)[0], inputs(device, seed=1)[0]
    graph = make_fx(model)(x)
    with torch.no_grad():
        assert_same_bits(graph(fresh), model(fresh))


@both_layers
def test_make_fx_records_the_backward_pass(device, trainable):
    model = model_of(device, trainable)

    def gradient(x):
        return torch.autograd.grad(model(x).square().sum(), x)[0]

    x, fresh = (inputs(device, seed)[0].requires_grad_() for seed in (0, 1))
    graph = make_fx(gradient)(x)
    with torch.no_grad():
        actual = graph(fresh)
    assert_same_bits(actual, gradient(fresh))


@both_layers
def test_a_jit_trace_is_saved_and_keeps_its_gradients(device, trainable):
    model, file = model_of(device, trainable), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, inputs(device)[0], check_trace=False), file)
    file.seek(0)
    x = inputs(device, seed=1)[0].requires_grad_()
    results = [each(x) for each in (torch.jit.load(file), model)]
    assert_same_results(*[(y.detach(), torch.autograd.grad(y.sum(), x)) for y in results])


def test_symbolic_trace_is_refused_by_name(device):
    with pytest.raises(octile.ArgumentTypeError, match="not Proxy"):
        torch.fx.symbolic_trace(model_of(device, False))


@pytest.mark.parametrize("mode", [DispatchMode, FunctionMode])
@every_call
def test_a_mode_sees_the_operator(device, name, mode):
    given = inputs(device)
    expected = CALLS[name](*given)
    with mode() as seen:
        actual = CALLS[name](*given)
    assert "octile" in seen.namespaces
    assert_same_results(actual, expected)


@every_call
def test_fake_tensors_give_the_shapes_even_outside_their_mode(device, name):
    given, mode = inputs(device), FakeTensorMode(allow_non_fake_inputs=True)
    expected = [(t.shape, t.dtype, t.device) for t in tree_leaves(CALLS[name](*given))]
    for context in (mode, contextlib.nullcontext()):
        with context:
            results = tree_leaves(CALLS[name](*map(mode.from_tensor, given)))
        assert [(t.shape, t.dtype, t.device) for t in results] == expected


@pytest.mark.parametrize("setting", ["inference", "autocast", "default device"])
@every_call
def test_other_settings_keep_the_fast_path_and_the_bits(device, name, setting, monkeypatch):
    given = inputs(device)
    expected = CALLS[name](*given)
    context = {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast(device, torch.bfloat16),
        "default device": torch.device(device),
    }[setting]
    with monkeypatch.context() as patch, context:
        patch.setattr(torch.ops, "octile", None)
        actual = CALLS[name](*given)
    assert_same_results(actual, expected)


WRAPPERS = {
    "collective": AsyncCollectiveTensor,
    "subclass": lambda tensor: tensor.as_subclass(Marked),
    "negated": lambda tensor: torch._neg_view(-tensor),
}


@pytest.mark.parametrize("kind", WRAPPERS)
@every_call
def test_a_tensor_that_is_more_than_its_pointer(device, name, kind):
    given = inputs(device)
    expected = CALLS[name](*given)
    for position in range(len(given)):
        wrapped = [WRAPPERS[kind](t) if i == position else t for i, t in enumerate(given)]
        assert_same_results(tree_map(plain, CALLS[name](*wrapped)), expected)
    assert_same_results(CALLS[name](*given), expected)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_so_may_a_scale_and_a_bias_be(device, kind):
    x, w = inputs(device)
    (a, scale), b, bias = octile.quantize(x), octile.quantize(w[0]), w[0, :, 0].contiguous()
    expected, wrap = octile.gemm((a, scale), b, bias=bias), WRAPPERS[kind]
    assert_same_bits(plain(octile.gemm((a, wrap(scale)), b, bias=bias)), expected)
    assert_same_bits(plain(octile.gemm((a, scale), b, bias=wrap(bias))), expected)


@both_layers
@pytest.mark.parametrize("kind", WRAPPERS)
def test_so_may_a_layers_input_and_gradient_be(device, trainable, kind):
    model, (x, _) = model_of(device, trainable), inputs(device)

    def step(wrap):
        leaf = wrap(x.clone()).requires_grad_()
        y = model(leaf)
        (dx,) = torch.autograd.grad(y, leaf, wrap(x[:, : y.shape[1]].contiguous()))
        return plain(y.detach()), plain(dx)

    expected = step(lambda tensor: tensor)
    assert_same_results(step(WRAPPERS[kind]), expected)


def test_a_wrapper_subclass_runs_the_call_on_each_of_its_parts(device):
    (first, w), second = inputs(device), inputs(device, seed=1)[0]
    both = CALLS["gemm"](TwoTensor(first, second), w)
    assert_same_results((both.a, both.b), [CALLS["gemm"](x, w) for x in (first, second)])


def test_the_imaginary_part_of_a_conjugate_is_negated(device):
    z = torch.randn(8, 128, dtype=torch.complex64, device=device)
    octile.quantize(z.imag)
    assert_same_results(octile.quantize(z.conj().imag), octile.quantize(-z.imag))
    with pytest.raises(octile.ArgumentTypeError, match="complex64"):
        octile.quantize(z.conj())


@pytest.mark.parametrize("name", ["quantize", "gemm", "moe", "frozen", "linear"])
def test_a_zero_tensor_has_no_memory_but_is_zeros(device, name):
    x, w = inputs(device)
    expected = CALLS[name](torch.zeros_like(x), w)
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype, device=device)
    assert_same_results(CALLS[name](zeros, w), expected)


def test_a_negated_out_is_written_rightly_or_refused(device):
    a, b = (octile.quantize(t) for t in (inputs(device)[0], inputs(device)[1][0]))
    expected = octile.gemm(a, b, out=octile.gemm(a, b))
    out = torch._neg_view(torch.empty_like(expected))
    if out.is_cuda:
        with pytest.raises(octile.ArgumentError, match="out is a negated view"):
            octile.gemm(a, b, out=out)
    else:
        assert torch.equal(octile.gemm(a, b, out=out), expected)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
@pytest.mark.parametrize("kind", ["nested", "jagged", "sparse_coo", "sparse_csr"])
def test_nested_and_sparse_tensors_are_refused_by_name(device, kind):
    x = inputs(device)[0].float()
    unusual = {
        "nested": lambda: torch.nested.nested_tensor([x, x[:3]]),
        "jagged": lambda: torch.nested.nested_tensor([x, x[:3]], layout=torch.jagged),
        "sparse_coo": x.to_sparse,
        "sparse_csr": x.to_sparse_csr,
    }[kind]()
    for call in (octile.quantize, model_of(device, False), model_of(device, True)):
        with pytest.raises((TypeError, RuntimeError), match=f"(?i){kind}|nested"):
            call(unusual)


@both_layers
@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_keeps_the_gradients(device, trainable, selective):
    model, x = model_of(device, trainable), inputs(device)[0].requires_grad_()
    kept = [torch.ops.octile.gemm.default, torch.ops.octile.frozen_linear.default]
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(kept)}
    y = checkpoint(model, x, use_reentrant=False, **(options if selective else {}))
    assert_same_results(*[torch.autograd.grad(each.square().sum(), x) for each in (y, model(x))])


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, DispatchMode])
def test_autograd_hears_of_a_write_to_a_layers_weight(device, watcher):
    x, w = inputs(device)
    layer = octile.nn.Linear(w.shape[2], w.shape[1], device=device)
    for _ in range(3):  # a new launch, and then a remembered one
        y = layer(x.requires_grad_())
        with watcher():
            octile.quantize(w[0], (128, 128), out=layer.quantized_weight())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_autograd_hears_of_a_write_to_a_wrapper(device):
    x, w = inputs(device)
    out = AsyncCollectiveTensor(x.new_zeros(len(x), w.shape[1]))
    loss = (torch.ones_like(out.elem, requires_grad=True) * out).sum()
    octile.gemm(octile.quantize(x), octile.quantize(w[0]), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments)
    return [each for each in caught if "needs a gradient" in str(each.message)]


@pytest.mark.parametrize("name", LOW_LEVEL)
def test_a_call_that_cuts_a_gradients_path_warns_once(device, name):
    x, w = inputs(device)
    with torch.no_grad():
        assert not warnings_of(CALLS[name], x.requires_grad_(), w)
    for _ in range(2):
        (warning,) = warnings_of(CALLS[name], x, w)
        assert str(warning.message).startswith("x needs") and warning.filename.endswith("calls.py")


def test_the_warning_names_whichever_argument_needs_the_gradient(device):
    x, w = inputs(device)
    a, b = octile.quantize(x), octile.quantize(w[0])
    bias, scale = x.new_ones(w.shape[1]).requires_grad_(), b.scale.clone().requires_grad_()
    calls = (lambda: octile.gemm(a, b, bias=bias), lambda: octile.gemm(a, (b.data, scale)))
    assert [str(warnings_of(call)[0].message).split()[0] for call in calls] == ["bias", "b"]


def test_an_expert_layer_built_from_steps_warns_once_that_x_loses_its_share(device):
    x, w = inputs(device)
    gate_up, down = octile.quantize(w, (128, 128)), octile.quantize(w[:, :128].mT, (128, 128))

    def layer(x):
        weights, ids = x[:, : len(w)].softmax(-1).topk(2)  # the router
        routing = octile.route(ids, len(w))
        h = octile.grouped_gemm(octile.quantize(x[routing.tokens]), gate_up, routing.groups)
        h = octile.grouped_gemm(octile.silu_mul_quantize(h), down, routing.groups)
        routing.combine(h, weights).sum().backward()

    (warning,) = warnings_of(layer, x.requires_grad_())
    assert warning.filename == __file__ and x.grad[:, : len(w)].any()
