"""`torch.func` and forward-mode AD give what plain calls and plain autograd give, or an error."""

import pytest
import torch
from support.calls import CALLS, also_emulated, assert_same_results, inputs, model_of
from support.tensors import assert_same_bits, relative_error
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

import octile

device = also_emulated
both_layers = pytest.mark.parametrize("trainable", [False, True])
pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
    pytest.mark.filterwarnings("error:.*needs a gradient"),
]


def examples(device):
    return torch.stack([inputs(device, seed)[0] for seed in range(3)])


@pytest.mark.parametrize("name", CALLS)
def test_vmap_gives_each_examples_own_bits(device, name):
    xs, w = examples(device), inputs(device)[1]
    results = func.vmap(CALLS[name], (0, None))(xs, w)
    for i, x in enumerate(xs):
        assert_same_results(tree_map(lambda t, i=i: t[i], results), CALLS[name](x, w))


def test_vmap_nests_and_keeps_a_cast_column_major(device):
    def gram(x):
        transposed = octile.quantize(x, (128, 1)).T
        return octile.gemm(transposed, transposed)

    xs = inputs(device)[1].view(2, 2, 128, 128)
    assert_same_bits(func.vmap(func.vmap(gram))(xs)[1, 0], gram(xs[1, 0]))


def test_vmap_refuses_one_out_for_all_examples_and_no_examples(device):
    xs = examples(device)
    out = octile.quantize(xs[0])
    with pytest.raises(octile.ArgumentError, match="map over out too"):
        func.vmap(lambda x: octile.quantize(x, out=out))(xs)
    with pytest.raises(octile.ArgumentError, match="vmap's dimension is empty"):
        func.vmap(octile.quantize)(xs[:0])


IN_PLACE = ("gemm_out", "add_norm", "add_norm_select")


@pytest.mark.parametrize("name", [name for name in CALLS if name not in IN_PLACE])
def test_functionalize(device, name):
    given = inputs(device)
    assert_same_results(func.functionalize(CALLS[name])(*given), CALLS[name](*given))


def test_functionalize_names_itself_where_pytorch_has_no_rule(device):
    for name in IN_PLACE:
        with pytest.raises(RuntimeError, match=r"(?i)functionaliz"):
            func.functionalize(CALLS[name])(*inputs(device))
    with pytest.raises(RuntimeError, match=r"(?i)functionaliz"):
        func.functionalize(model_of(device, True))(inputs(device)[0])


@both_layers
def test_per_example_gradients_are_autograds(device, trainable):
    model, xs = model_of(device, trainable), examples(device)
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def loss(parameters, x):
        return func.functional_call(model, parameters, x).float().square().sum()

    detached = {name: parameter.detach() for name, parameter in learned.items()}
    batched = func.vmap(func.grad(loss, (0, 1)), (None, 0))(detached, xs)
    for i, x in enumerate(xs):
        alone = func.grad(loss, (0, 1))(detached, x)
        x = x.clone().requires_grad_()
        expected = torch.autograd.grad(loss(learned, x), [*learned.values(), x])
        assert_same_results(alone, expected)
        torch.testing.assert_close(tree_map(lambda t, i=i: t[i], batched), alone)


@both_layers
def test_gradients_pass_through_vmap_and_vjp(device, trainable):
    model, xs = model_of(device, trainable), examples(device).requires_grad_()
    y = func.vmap(model)(xs)
    (expected,) = torch.autograd.grad(model(xs[1]), xs, y[1].detach())
    assert_same_bits(torch.autograd.grad(y, xs, y.detach())[0][1], expected[1])
    assert_same_bits(func.vjp(model, xs[1].detach())[1](y[1].detach())[0].detach(), expected[1])


def test_forward_mode_gives_the_tangent_of_a_trainable_layer(device):
    primals, tangents = (
        (x.float(), w[0].float(), w[1, :, 0].float())
        for x, w in (inputs(device), inputs(device, 1))
    )
    y, dy = func.jvp(octile.linear, primals, tangents)
    assert_same_bits(y, octile.linear(*primals))
    assert relative_error(dy, func.jvp(torch.nn.functional.linear, primals, tangents)[1]) < 0.045


def test_forward_mode_gives_the_tangent_of_a_frozen_layer(device):
    layer, (x, dx, _) = model_of(device, False)[0].float(), examples(device).float()
    with torch.no_grad(), forward_ad.dual_level():
        y, dy = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, dx)))
    assert_same_bits(y, layer(x))
    layer.bias = None
    assert_same_bits(dy, layer(dx))


@both_layers
@pytest.mark.parametrize("outer", ["grad", "jvp"])
@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_second_derivatives_raise(device, trainable, outer, inner):
    def derivative(kind, f):
        if kind == "grad":
            return lambda x: func.grad(f)(x).sum()
        return lambda x: func.jvp(f, (x,), (x,))[1]

    model = model_of(device, trainable)
    second = derivative(outer, derivative(inner, lambda x: model(x).square().sum()))
    with pytest.raises(octile.UnsupportedError, match="differentiate twice"):
        second(inputs(device)[0])


@both_layers
def test_batched_gradients_are_autograds(device, trainable):
    model, x = model_of(device, trainable), inputs(device)[0].requires_grad_()
    y = model(x)
    dys = examples(device)[..., : y.shape[1]].contiguous()
    expected = torch.stack([torch.autograd.grad(y, x, dy, retain_graph=True)[0] for dy in dys])
    mapped = func.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0])(dys)
    assert_same_bits(mapped, expected)
    with pytest.raises(octile.UnsupportedError, match="is_grads_batched"):
        torch.autograd.grad(y, x, dys, is_grads_batched=True)


@pytest.mark.parametrize("transform", ["grad", "jvp", "grad of vmap", "jvp of vmap"])
def test_a_low_level_call_warns_that_it_cuts_the_path(device, transform):
    def f(x):
        return (x * octile.dequantize(octile.quantize(x))).sum()

    g = (lambda xs: func.vmap(f)(xs).sum()) if transform.endswith("vmap") else f
    xs = examples(device)
    with pytest.warns(UserWarning, match="x needs a gradient"):
        func.grad(g)(xs) if transform.startswith("grad") else func.jvp(g, (xs,), (xs,))
