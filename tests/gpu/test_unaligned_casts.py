"""Casts whose lines start at every offset from 16 bytes, which the kernels shift into place."""

import pytest
import torch
from support.calls import assert_same_results
from support.norms import check_norm
from support.tensors import Guarded

import octile
from octile import reference


def guarded_like(cast, offset):
    data, scale = cast
    return Guarded(data.shape, data.dtype, "cuda", data.stride(), offset), torch.empty_like(scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("shape, offset", [((391, 645), 0), ((392, 388), 0), ((256, 384), 3)])
def test_both_casts_and_each_alone(dtype, block, shape, offset):
    x = Guarded(shape, dtype, "cuda", offset=offset).tensor.normal_()
    expected = reference.quantize_both(x, block)
    outs = [guarded_like(each, offset) for each in expected * 2]
    pairs = [(data.tensor, scale) for data, scale in outs]
    octile.quantize_both(x, block, out=pairs[:2])
    octile.quantize(x, block, out=pairs[2])
    octile.quantize(x, block[::-1], out=pairs[3])
    assert_same_results(pairs, expected * 2)
    for data, _ in outs:
        data.assert_intact()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_other_casts(dtype):
    x = Guarded((391, 2 * 643), dtype, "cuda", offset=1).tensor.normal_()
    assert_same_results(octile.silu_mul_quantize(x), reference.silu_mul_quantize(x))
    assert_same_results(octile.scale_dim0(x), reference.scale_dim0(x))
    assert_same_results(octile.scale_dim1(x), reference.scale_dim1(x))
    cast = octile.quantize(x[:, 1:])
    assert_same_results(octile.dequantize(cast, dtype), reference.dequantize(cast, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(33, 1), (33, 7), (70, 131), (2100, 1023), (3, 140001)], ids=str)
@pytest.mark.parametrize("block", [(1, 128), (1, -1), (128, 1)], ids=str)
def test_no_neighbour_of_a_row_is_read_or_written(dtype, shape, block):
    rows, columns = shape
    x = torch.full((rows, columns + 4), torch.nan, dtype=dtype, device="cuda")[:, 1:-3].normal_()
    expected = reference.quantize(x, block)
    data = Guarded(shape, expected.data.dtype, "cuda", (columns + 2, 1), 5)
    actual = octile.quantize(x, block, out=(data.tensor, torch.empty_like(expected.scale)))
    assert_same_results(actual, expected)
    data.assert_intact()
    assert_same_results(octile.dequantize(actual, dtype), reference.dequantize(expected, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(37, 5), (37, 203), (37, 1023), (2500, 1023), (150, 16383)])
def test_the_norm(dtype, shape):
    for residual_dtype in None, dtype:
        check_norm("cuda", shape, (dtype, dtype, residual_dtype))
