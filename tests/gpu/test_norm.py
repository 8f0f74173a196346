"""The RMS norm and its cast."""

import pytest
import torch
from support.calls import also_emulated
from support.casts import DTYPES, assert_same_cast
from support.gpu import capture
from support.norms import check_norm, check_random_norm
from support.tensors import assert_same_bits, bits

import octile
from octile import reference

device = also_emulated


def normal(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


@pytest.mark.parametrize("length", [5, 128, 2880, 40000])
def test_it_is_the_cast_of_pytorchs_norm(device, length):
    x, weight, residual = (
        normal(device, 7, length),
        normal(device, length),
        normal(device, 7, length),
    )
    summed = residual + x
    actual = octile.rms_norm_quantize(x, weight, 1e-2, residual=residual)
    assert_same_bits(residual, summed)
    exact = torch.nn.functional.rms_norm(summed.double(), (length,), weight.double(), 1e-2)
    expected = reference.quantize(exact.float())
    torch.testing.assert_close(actual.scale, expected.scale, rtol=1e-6, atol=0)
    steps = (bits(actual.data).int() - bits(expected.data).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.01
    assert actual.scale.stride() == expected.scale.stride()


def test_random_problems_give_the_references_bits(device):
    for seed in range(150 if device == "cuda" else 10):
        check_random_norm(seed, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(20000, 128), (5000, 528), (1001, 2880), (301, 16384), (3, 16400), (2, 50001)]
)
def test_many_rows_and_long_ones(shape, dtype):
    for residual_dtype in None, dtype:
        check_norm("cuda", shape, (dtype, dtype, residual_dtype))


def test_leading_dimensions_that_dont_merge(device):
    x, weight = normal(device, 3, 3, 3, 3, 256)[:2, :2, :2], normal(device, 256)
    residual, expected = torch.ones_like(x), torch.ones_like(x)
    for _ in range(2):  # the second call repeats the first one's launch
        actual = octile.rms_norm_quantize(x, weight, residual=residual)
        assert_same_cast(actual, reference.rms_norm_quantize(x, weight, residual=expected))
        assert_same_bits(residual, expected)


def test_a_broken_row_spoils_only_itself(device):
    x, weight = normal(device, 4, 256), normal(device, 256)
    clean = octile.dequantize(octile.rms_norm_quantize(x, weight))
    x[1, 3], x[2] = torch.nan, 0
    values = octile.dequantize(octile.rms_norm_quantize(x, weight))
    assert values[1].isnan().all() and not values[2].any()
    assert_same_bits(values[::3], clean[::3])


def test_no_rows(device):
    assert octile.rms_norm_quantize(normal(device, 0, 256), normal(device, 256)).data.numel() == 0


def test_autograd_hears_of_the_residual(device):
    x, residual = normal(device, 4, 128), normal(device, 4, 128)
    for _ in range(2):
        product = (torch.ones(1, device=device, requires_grad=True) * residual).sum()
        octile.rms_norm_quantize(x, x[0], residual=residual)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize(
    "change, message",
    [
        (
            lambda x: {"weight": x[0, :64]},
            r"weight has shape \(64,\), but must have shape \(128,\)",
        ),
        (lambda x: {"weight": x[0].int()}, "weight is torch.int32"),
        (lambda x: {"eps": -1.0}, "eps is -1.0"),
        (lambda x: {"eps": None}, "eps must be a number"),
        (lambda x: {"scaling": "floor"}, "scaling is 'floor'"),
        (lambda x: {"residual": x}, "residual overlaps x"),
        (lambda x: {"residual": x[:2].clone()}, "residual has shape"),
        (lambda x: {"residual": x[:1].clone().expand(4, -1)}, "not expanded"),
        (lambda x: {"residual": x.clone().requires_grad_()}, "residual requires grad"),
        (lambda x: {"residual": torch.empty_like(x, device="meta")}, "residual is on meta"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(device, change, message):
    x = normal(device, 4, 128)
    before, residual = x.clone(), torch.zeros_like(x)
    with pytest.raises(octile.OctileError, match=message):
        octile.rms_norm_quantize(x, **{"weight": x[0], "residual": residual} | change(x))
    assert torch.equal(x, before) and not residual.any()


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
def test_it_compiles(device, with_residual, with_out):
    x, weight = normal(device, 5, 256), normal(device, 256)
    torch.compiler.reset()
    compiled = torch.compile(octile.rms_norm_quantize, fullgraph=True, backend="aot_eager")
    residuals = [torch.ones_like(x) if with_residual else None for _ in range(2)]
    out = octile.quantize(x) if with_out else None
    actual = compiled(x, weight, residual=residuals[0], out=out)
    assert_same_cast(out or actual, octile.rms_norm_quantize(x, weight, residual=residuals[1]))
    assert not with_residual or torch.equal(*residuals)


@pytest.mark.gpu
def test_a_graph_of_dependent_layers_replays_on_new_values():
    x, weight = normal("cuda", 16, 2048), normal("cuda", 2048)
    b = octile.quantize(normal("cuda", 2048, 2048) / 45, (128, 128))

    def chain(module):
        y, residual = x, torch.zeros_like(x)
        for _ in range(8):
            y = octile.gemm(module.rms_norm_quantize(y, weight, residual=residual), b)
        return y

    results = []
    graph = capture(lambda: results.append(chain(octile)))
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert_same_bits(results[-1], chain(reference))
