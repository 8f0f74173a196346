"""The casts and the first product that train experts, against the steps that they fuse."""

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.tensors import assert_same_bits, relative_error
from support.trained_experts import ACTIVATIONS, UNGATED, assert_near, layer_of

import octile
from octile.nn.experts import _casts
from octile.nn.experts._sorted import activated_product, gathered_product, sort_choices
from octile.ops.cast.activation_reference import activate, activation_slopes

device = also_emulated
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_the_slopes_are_autograds(activation):
    gate, up = (3 * torch.randn(2, 500, dtype=torch.float64)).requires_grad_().unbind()
    value = activate(activation, gate, up)
    expected = value, *torch.autograd.grad(value.sum(), (gate, up))
    torch.testing.assert_close(activation_slopes(activation, gate, up), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [16, 256, 400])
def test_the_gathering_cast_has_the_bits_of_the_steps(device, dtype, columns):
    x, _, _, ids, _ = layer_of(device, 300, hidden=columns, dtype=dtype)
    x[0, 3], x[1] = torch.inf, 0
    ends, _, choices = sort_choices(ids, 5)
    used = -(-int(ends[-1]) // 128) * 128
    rows = x[choices // 3].masked_fill(choices[:, None] < 0, 0)[:used].cpu()
    plain, transposed = _casts.gather_cast(x, choices, 3, True, True)
    for actual, matrix in (
        ((plain.data[:used], plain.scale[:used]), rows),
        ((transposed.data[:, :used], transposed.scale[:, : used // 128]), rows.T.contiguous()),
    ):
        expected = octile.reference.quantize(matrix)
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(
                ours.float().cpu(), theirs.float(), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.gpu
def test_the_gathering_cast_takes_many_tokens_in_bands_of_columns():
    x, _, _, ids, _ = layer_of("cuda", 30_000, hidden=336)
    ends, _, choices = sort_choices(ids, 5)
    used = -(-int(ends[-1]) // 128) * 128
    rows = x[choices // 3].masked_fill(choices[:, None] < 0, 0)[:used]
    plain, transposed = _casts.gather_cast(x, choices, 3, True, True)
    assert_same_results([each[:used] for each in plain], [*octile.quantize(rows)])
    actual = transposed.data[:, :used], transposed.scale[:, : used // 128]
    assert_same_results(actual, (*octile.quantize(rows.T.contiguous()),))


@pytest.mark.parametrize(
    "activation, inner",
    [
        *((each, 256) for each in ACTIVATIONS),
        *((each, n) for each in (ACTIVATIONS[1], UNGATED) for n in (16, 128, 208, 320)),
    ],
    ids=str,
)
def test_every_element_of_the_activations_backward_pass(device, activation, inner):
    *_, ids, weights = layer_of(device, 300)
    ends, rows, choices = sort_choices(ids, 5)
    used, padding = -(-int(ends[-1]) // 128) * 128, choices[:, None] < 0
    gate_up, gradient = (
        (2 * torch.randn(len(choices), n))
        .to(device, torch.bfloat16)
        .masked_fill(padding, torch.nan)
        for n in (activation.parts * inner, inner)
    )
    dweights, (*casts, sums) = _casts.activation_backward(
        gate_up, gradient, choices, weights, activation, True, True, ends
    )
    gate_up = gate_up.double().masked_fill(padding, 0).requires_grad_()
    learned = weights.double().flatten().requires_grad_()
    weighted = activate(activation, *gate_up.split(inner, 1)) * learned[choices, None] * ~padding
    derived, expected = torch.autograd.grad(weighted, (gate_up, learned), gradient.nan_to_num())
    kept = rows.flatten() >= 0
    torch.testing.assert_close(dweights[kept].double(), expected[kept], rtol=1e-4, atol=1e-3)
    groups = derived.tensor_split((-(-ends // 128) * 128).tolist())[:-1]
    assert relative_error(sums, torch.stack([each.sum(0) for each in groups])) < 0.005
    for (data, scale), values in zip(casts, (derived, derived.T, weighted.detach().T), strict=True):
        scale = scale.repeat_interleave(128, 1)[:, : data.shape[1]]
        part = (slice(used),) if values is derived else (slice(None), slice(used))
        error = (data.double() * scale - values).abs()[part]
        # Half a step of e4m3, after one of bfloat16; below the normal numbers, half the last one.
        assert (error <= (values.abs() * 0.067 + scale * 2.0**-10 + 1e-5)[part]).all()


@pytest.mark.parametrize("hidden, inner", [(16, 64), (144, 192), (1040, 256)])
@pytest.mark.parametrize("activation", ACTIVATIONS[:2], ids=str)
def test_the_fused_first_product_has_the_bits_of_the_steps(device, hidden, inner, activation):
    x, gate_up, _, ids, _ = layer_of(device, 700, hidden=hidden, inner=inner)
    ends, _, choices = sort_choices(ids, 5)
    weight, real = octile.quantize(gate_up, (128, 128)), choices >= 0
    product, cast = activated_product(x, ids, choices, ends, weight, None, activation)
    rows, options = octile.quantize(x[choices // 3]), octile.Options(batch_invariant=True)
    expected = octile.grouped_gemm(rows, weight, octile.Offsets(ends, 128), options=options)
    assert_same_bits(product[real], expected[real])
    expected = octile.silu_mul_quantize(expected, activation=activation)
    assert_near([octile.dequantize(cast)[real]], [octile.dequantize(expected)[real]], 0.002)


@pytest.mark.parametrize("hidden, width", [(16, 16), (144, 80), (1040, 192), (144, 208)])
def test_the_gathered_product_has_the_bits_of_the_steps(device, hidden, width):
    x, weight, _, ids, _ = layer_of(device, 700, hidden=hidden, inner=width // 2)
    ends, _, choices = sort_choices(ids, 5)
    weight, real = octile.quantize(weight, (128, 128)), choices >= 0
    rows, options = octile.quantize(x[choices // 3]), octile.Options(batch_invariant=True)
    expected = octile.grouped_gemm(rows, weight, octile.Offsets(ends, 128), options=options)
    assert_same_bits(gathered_product(x, choices, 3, ends, weight)[real], expected[real])


@pytest.mark.gpu
def test_a_narrow_product_runs_on_the_gathering_loader(monkeypatch):
    x, weight, _, ids, _ = layer_of("cuda", 700, inner=64)
    ends, _, choices = sort_choices(ids, 5)
    monkeypatch.setattr("octile.nn.experts._sorted.gather_cast", None)
    product = gathered_product(x, choices, 3, ends, octile.quantize(weight, (128, 128)))
    assert product[choices >= 0].isfinite().all()
