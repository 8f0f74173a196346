"""The reference casts against the rules in plain arithmetic, and against torchao."""

import math

import pytest
import torch
from support.casts import E4M3, E5M2, E8M0, FP4, PER_ROW, every_value, scalings, under_maxima
from support.tensors import assert_same_bits, bits, relative_error

from octile import reference

FORMATS = {E4M3: (448.0, 8, 3), E5M2: (57344.0, 15, 2)}


def finite_maxima():
    values = every_value(torch.bfloat16, "cpu")[: 2**15]
    return values[values.isfinite()][:, None]


def ordinary(dtype):
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(256, 1, generator=generator).mul(4).exp2()
    return (torch.randn(256, 384, generator=generator) * spread).to(dtype)


def to_float32(values):
    return values.float().double()


@pytest.mark.parametrize("fp8", FORMATS, ids=str)
@pytest.mark.parametrize("scaling", scalings((1, 32)))
def test_mx_scale_of_every_bfloat16(fp8, scaling):
    largest, largest_exponent, mantissa_bits = FORMATS[fp8]
    amax = finite_maxima().double()
    exponent = amax.log2().floor()
    rounded = (amax / exponent.exp2() + 2.0 ** -(mantissa_bits + 1) >= 2).double()
    expected = {
        "floor": exponent - largest_exponent,
        "ceil": amax.log2().ceil() - largest_exponent,
        "even": exponent + rounded - largest_exponent,
        "rceil": to_float32(amax * to_float32(torch.tensor(1 / largest))).log2().ceil(),
    }[scaling].clamp_min(-127)
    q = reference.quantize(amax.bfloat16(), (1, 32), dtype=fp8, scaling=scaling)
    assert torch.equal(bits(q.scale).double(), expected + 127)
    assert_same_bits(q.data, (amax / expected.exp2()).clamp_max(largest).to(fp8))


@pytest.mark.parametrize("fp8", FORMATS, ids=str)
@pytest.mark.parametrize("scaling", ["amax", "pow2"])
def test_float32_scale_of_every_bfloat16(fp8, scaling):
    amax = finite_maxima()
    ratio = to_float32(FORMATS[fp8][0] / amax.float().clamp_min(1e-12).double())
    if scaling == "pow2":
        ratio = ratio.log2().floor().exp2()
    q = reference.quantize(amax, dtype=fp8, scaling=scaling)
    assert_same_bits(q.scale, (1 / ratio).float())
    assert_same_bits(q.data, (amax * ratio).float().clamp_max(FORMATS[fp8][0]).to(fp8))


def test_silu_mul_takes_the_gate_first():
    x = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    gate, up = x.double().chunk(2, dim=1)
    values = reference.dequantize(reference.silu_mul_quantize(x), torch.float32)
    assert relative_error(values, gate / (1 + torch.exp(-gate)) * up) < 0.04


def test_dequantize_reads_both_ends_of_the_mx_range():
    scale = torch.tensor([[0], [127], [254], [255]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    values = reference.dequantize((torch.ones(4, 1).to(E4M3), scale), torch.float32).flatten()
    assert values[:3].tolist() == [2.0**-127, 1, 2.0**127] and math.isnan(values[3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("element", [*FORMATS, FP4], ids=str)
@pytest.mark.parametrize("scaling", scalings((1, 32)))
def test_mx_agrees_with_torchao(dtype, element, scaling):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = ordinary(dtype)
    for block, turn in ((1, 32), lambda t: t), ((32, 1), lambda t: t.T):
        mode = mx.ScaleCalculationMode[scaling.upper()]
        scale, data = mx.to_mx(turn(x).contiguous(), element, 32, mode)
        q = reference.quantize(x, block, dtype=element, scaling=scaling)
        assert_same_bits(turn(q.scale), scale)
        assert_same_bits(bits(turn(q.data)), bits(data))
        values = mx.to_dtype(data, scale, element, 32, torch.float32)
        assert_same_bits(turn(reference.dequantize(q, torch.float32)), values)


@pytest.mark.parametrize("scaling", scalings((1, 32)))
def test_mxfp4_of_every_bfloat16_agrees_with_torchao(scaling):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    maxima = finite_maxima()
    maxima = maxima[(maxima > 2.0**-120) & (maxima < 2.0**127)][:, None].expand(-1, 32)
    x = torch.cat([maxima, under_maxima(every_value(torch.bfloat16, "cpu"), [7.97, 6, 1e-30])])
    scale, data = mx.to_mx(x, FP4, 32, mx.ScaleCalculationMode[scaling.upper()])
    q = reference.quantize(x, (1, 32), dtype=FP4, scaling=scaling)
    assert_same_bits(q.scale, scale)
    assert_same_bits(bits(q.data), data)


def test_mxfp4_rounds_ties_to_even_saturates_and_marks_broken_blocks_by_their_scale():
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 7.5, -0.1, 0]]).repeat(3, 1)
    x[1, 0], x[2, 0] = math.nan, -math.inf
    q = reference.quantize(x, (1, 32), dtype=FP4, scaling="floor")
    assert bits(q.data).tolist() == [[0x20, 0x42, 0x64, 0x7E, 0x08], [0] * 5, [0] * 5]
    assert bits(q.scale).tolist() == [[127], [255], [255]]
    assert reference.dequantize(q)[0].tolist() == [0, 1, 1, 2, 2, 4, -4, 6, 0, 0]


def test_a_row_scale_spans_the_row():
    x = ordinary(torch.float32)
    ratio = to_float32(448 / x.abs().amax(1, keepdim=True).double()).float()
    q = reference.quantize(x, PER_ROW)
    assert_same_bits(q.scale, 1 / ratio)
    assert_same_bits(q.data, (x * ratio).to(E4M3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, E8M0], ids=str)
@pytest.mark.parametrize(
    ("shape", "block"),
    [((2, 2, 3), (128, 128)), ((2, 256, 1), (1, 384)), ((2, 1, 384), (256, 1)), ((2,), (256, 384))],
    ids=str,
)
def test_dequantize_takes_each_scale_as_its_float32(dtype, shape, block):
    data, scale = torch.randn(2, 256, 384).to(E4M3), torch.randn(shape).exp().to(dtype)
    grid = scale.float().view(2, 256 // block[0], 384 // block[1])
    expected = data.float() * grid.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    assert_same_bits(reference.dequantize((data, scale), torch.float32), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("block", "name"),
    [((1, 128), "act_quant_lhs"), ((128, 1), "act_quant_rhs"), ((128, 128), "weight_quant")],
)
def test_blockwise_agrees_with_torchao(dtype, block, name):
    pytest.importorskip("triton")  # torchao's module imports it
    kernels = pytest.importorskip("torchao.prototype.blockwise_fp8_training.kernels")
    x = ordinary(dtype)
    data, scale = getattr(kernels, f"torch_blockwise_scale_{name}")(x)
    q = reference.quantize(x, block)
    assert_same_bits(q.scale, scale)
    assert_same_bits(q.data, data)
