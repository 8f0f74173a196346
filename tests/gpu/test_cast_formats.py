"""The kernels for MXFP4, row scales and published scales against the reference, bit for bit."""

import math

import pytest
import torch
from support.casts import (
    DTYPES,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    MX_BLOCKS,
    PER_ROW,
    assert_same_cast,
    assert_same_values,
    every_value,
    scalings,
    under_maxima,
)

import octile
from octile import reference

GPU = "cuda"
# Whole runs, partial tiles, a padded pitch, no alignment, a transpose and no unit stride.
VIEWS = (
    lambda x: x[0, :256, :384].contiguous(),
    lambda x: x,
    lambda x: x[:, :162, :202],
    lambda x: x[1, 1:131, 1:261],
    lambda x: x.mT,
    lambda x: x[0, ::2, ::2],
    lambda x: x[:, :2, :2],
)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator(GPU).manual_seed(0), device=GPU).to(dtype)


def views(dtype):
    x = normal(2, 272, 400, dtype=dtype)
    x[0, 5, 40], x[0, 70, 7], x[1, 9, 390] = math.nan, math.inf, -math.inf
    x[:, 96:128], x[:, 128:160, 64:96] = 0.0, -0.0
    return [view(x) for view in VIEWS]


def check_cast(x, block, **recipe):
    q, expected = octile.quantize(x, block, **recipe), reference.quantize(x, block, **recipe)
    assert_same_cast(q, expected)
    assert [part.stride() for part in q] == [part.stride() for part in expected]
    return q


def check_dequantize(q, dtype):
    assert_same_values(octile.dequantize(q, dtype), reference.dequantize(q, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("block", "element"), [*((block, FP4) for block in MX_BLOCKS), (PER_ROW, E4M3)], ids=str
)
def test_quantize_and_back(dtype, block, element):
    for x in views(dtype):
        for column_major in (False, True):
            check_dequantize(check_cast(x, block, dtype=element, column_major=column_major), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scaling", scalings((1, 32)))
def test_mxfp4_of_every_16_bit_value(dtype, scaling):
    """Each as a block's maximum, and under the largest, the smallest and ordinary scales."""
    values = every_value(torch.float16 if dtype == torch.float16 else torch.bfloat16, GPU).to(dtype)
    if dtype == torch.float32:  # and the neighbours of each tie
        values = torch.cat([(values.view(torch.int32) + step).view(dtype) for step in (-1, 0, 1)])
    limits = torch.finfo(dtype)
    rows = under_maxima(values, [limits.max, 7.97, 6, limits.tiny * 3, limits.tiny / 2])
    x = torch.cat([rows, rows.flip(1), values[:, None].expand(-1, 32)])
    q = check_cast(x, (1, 32), dtype=FP4, scaling=scaling)
    assert_same_cast(octile.quantize(x.T.contiguous(), (32, 1), dtype=FP4, scaling=scaling).T, q)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_every_mxfp4_byte_by_every_scale(dtype):
    byte = torch.arange(256, device=GPU).to(torch.uint8)
    q = octile.Scaled(byte.repeat(256, 1).view(FP4), byte[:, None].expand(256, 16).view(E8M0))
    check_dequantize(q, dtype)
    check_dequantize(q.T, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "length", [20, 64, 144, 1000, 2048, 7168, 16400, 40000, 131072, 300_001, 400_000]
)
def test_a_row_finds_its_maximum_anywhere(dtype, length):
    """Few rows get more threads each than many rows do."""
    for rows in (5, max(16, 3_000_000 // length)):
        x, index = normal(rows, length, dtype=dtype), torch.arange(rows, device=GPU)
        x[index, index * (length - 1) // (rows - 1)] = -100
        x[1], x[2, length // 2], x[3, -1] = 0, math.nan, math.inf
        check_cast(x, PER_ROW)
        check_cast(x, PER_ROW, dtype=E5M2, scaling="pow2")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale_dtype", [*DTYPES, E8M0], ids=str)
def test_dequantize_published_scales(dtype, scale_dtype):
    data = normal(2, 272, 400).to(E4M3)
    shapes = [(2, 272, 4), (2, 3, 4), (2, 3, 400), (2, 272, 1), (2, 1, 400), (2, 1, 1), (2,), ()]
    for shape in shapes + [(2, 9, 13)] * (scale_dtype == E8M0):
        scale = normal(math.prod(shape), dtype=torch.float32).exp().view(shape)
        scale = scale.cpu().to(scale_dtype).to(GPU)
        for q in octile.Scaled(data, scale), octile.Scaled(data, scale).T:
            check_dequantize(q, dtype)


def test_dequantize_reads_packed_mxfp4():
    q = octile.quantize(normal(2, 37, 416), (1, 32), dtype=FP4)
    packed = octile.pack(q)
    for _ in range(2):  # the second call repeats a remembered launch
        assert_same_values(octile.dequantize(packed), reference.dequantize(q))
