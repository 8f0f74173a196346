"""The cast kernels against the reference, bit for bit."""

import pytest
import torch
from support.cast_fuzz import check_random_cast
from support.casts import (
    BLOCKS,
    DTYPES,
    E4M3,
    E5M2,
    assert_same_cast,
    assert_same_values,
    every_value,
    scalings,
)
from support.tensors import assert_same_bits

import octile
from octile import reference

GPU = "cuda"
HALVES = (torch.bfloat16, torch.float16)
# Each reaches another path: whole runs, partial tiles, a padded pitch, no alignment, transposes.
VIEWS = {
    "dense": lambda x: x[0, :256, :384].contiguous(),
    "stacked": lambda x: x,
    "padded": lambda x: x[:, :161, :202],
    "unaligned": lambda x: x[1, 1:131, 1:261],
    "transposed": lambda x: x.mT,
    "every other": lambda x: x[0, ::2, ::2],
    "one row": lambda x: x[:, :1],
}


def normal(*shape, dtype=torch.bfloat16):
    generator = torch.Generator(GPU).manual_seed(0)
    return torch.randn(shape, generator=generator, device=GPU).to(dtype)


def views(dtype):
    x = normal(2, 272, 400, dtype=dtype)
    return [view(x) for view in VIEWS.values()]


def strides(*tensors):
    return [tensor.stride() for tensor in tensors]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("column_major", [False, True])
def test_quantize_and_back(dtype, block, column_major):
    for x, fp8 in zip(views(dtype), [E4M3, E5M2] * len(VIEWS), strict=False):
        q = octile.quantize(x, block, dtype=fp8, column_major=column_major)
        expected = reference.quantize(x, block, dtype=fp8, column_major=column_major)
        assert_same_cast(q, expected)
        assert strides(*q) == strides(*expected)
        assert_same_bits(octile.dequantize(q, dtype), reference.dequantize(q, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_quantize_both(dtype, block):
    for x in views(dtype):
        first, second = octile.quantize_both(x, block)
        assert_same_cast(first, reference.quantize(x, block))
        assert_same_cast(second, reference.quantize(x, block[::-1]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
@pytest.mark.parametrize("name", ["scale_dim0", "scale_dim1"])
def test_scale_dim(dtype, block_size, name):
    for x in views(dtype):
        results = getattr(octile, name)(x, block_size), getattr(reference, name)(x, block_size)
        for actual, expected in zip(*results, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scale_dim1_in_tall_tiles_and_several_bands(dtype):
    x = normal(16384 + 300, 8192 + 24, dtype=dtype)
    for block_size in (16, 128):
        results = octile.scale_dim1(x, block_size), reference.scale_dim1(x, block_size)
        for actual, expected in zip(*results, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scaling", ["amax", "pow2"])
def test_silu_mul_quantize(dtype, scaling):
    for x in views(dtype):
        expected = reference.silu_mul_quantize(x, scaling=scaling)
        assert_same_cast(octile.silu_mul_quantize(x, scaling=scaling), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (1, 32)], ids=str)
def test_every_value_as_a_maximum(dtype, fp8, block):
    maxima = every_value(dtype, GPU)[:, None]
    x = (normal(2**16, 32, dtype=torch.float32).clamp(-2, 2) / 2 * maxima).to(dtype)
    x.scatter_(1, torch.arange(2**16, device=GPU)[:, None] % 32, maxima)
    for scaling in scalings(block):
        expected = reference.quantize(x, block, dtype=fp8, scaling=scaling)
        assert_same_cast(octile.quantize(x, block, dtype=fp8, scaling=scaling), expected)
        by_columns = octile.quantize(x.T.contiguous(), block[::-1], dtype=fp8, scaling=scaling)
        assert_same_cast(by_columns.T, expected)


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
def test_every_float32_mantissa_as_a_maximum(fp8):
    """The kernels spell out their division, so each divisor is tried, under changing exponents."""
    mantissas = torch.arange(2**23, dtype=torch.int32, device=GPU)
    exponents = 88 + mantissas % 167
    x = (exponents << 23 | mantissas).view(torch.float32)[:, None, None].expand(-1, 1, 2)
    largest = torch.full_like(x[..., :1], torch.finfo(fp8).max)
    assert_same_bits(octile.quantize(x, dtype=fp8).scale, (largest / x[..., :1]).reciprocal())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_quotient_of_16_bit_values(dtype):
    """Every value up to each maximum. A block's first element is that maximum."""
    magnitudes = torch.arange(2**15, dtype=torch.int16, device=GPU)
    numerators = torch.nn.functional.pad(magnitudes, (0, -(2**15) % 127)).view(-1, 127)
    blocks = torch.nn.functional.pad(numerators, (1, 0), value=2**15 - 1).flatten()
    for maxima in magnitudes[:, None].split(4096):
        x = torch.minimum(blocks, maxima).view(dtype)
        x[:, 1::2].neg_()
        assert_same_values(octile.scale_dim0(x, 128)[0], x / maxima.view(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_gate_has_pytorchs_silu(dtype):
    """In a block of its own, the product's float32 bits show in the scale."""
    gate = normal(2**20, dtype=dtype) * 20 if dtype == torch.float32 else every_value(dtype, GPU)
    x = torch.stack([gate, torch.full_like(gate, 1024)], dim=1)
    for rows in x.split(2**18):
        assert_same_cast(octile.silu_mul_quantize(rows), reference.silu_mul_quantize(rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
def test_dequantize_every_byte_by_every_mx_scale(dtype, fp8):
    byte = torch.arange(256, device=GPU).to(torch.uint8)
    q = byte.repeat(256, 1).view(fp8), byte[:, None].expand(256, 8).view(torch.float8_e8m0fnu)
    assert_same_values(octile.dequantize(q, dtype), reference.dequantize(q, dtype))


def test_masked_silu_walks_a_capacity_larger_than_its_grid():
    x = normal(1, 4096, 256).expand(300, -1, -1)
    counts = torch.zeros(300, dtype=torch.int32, device=GPU)
    counts[7], counts[299] = 4096, 3001
    q, expected = octile.silu_mul_quantize(x, counts=counts), reference.silu_mul_quantize(x[0])
    for part, wanted in zip(q, expected, strict=True):
        assert_same_bits(part[7], wanted)
        assert_same_bits(part[299, :3001], wanted[:3001])


def test_three_leading_dimensions_that_do_not_merge():
    x = normal(3, 4, 3, 40, 64)[::2, ::3, :2].transpose(0, 2)
    assert_same_cast(octile.quantize(x, (32, 1)), reference.quantize(x, (32, 1)))


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_random_problems(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_random_cast(seed, GPU)
