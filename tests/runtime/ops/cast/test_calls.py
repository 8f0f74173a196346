"""The casts' layouts and errors, which are the same on every device."""

import pytest
import torch
from support.cast_fuzz import CHECKS, check_random_cast
from support.casts import E4M3, E5M2, FP4, PER_ROW, assert_same_cast
from support.tensors import assert_same_bits

import octile

X = torch.ones(6, 256)
DATA, SCALE = octile.reference.quantize(X)
COUNTS = torch.ones(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("block", "data", "scale"),
    [
        ((1, 128), (129 * 261, 261, 1), (129, 1, 260)),
        ((128, 1), (144 * 261, 1, 144), (2 * 264, 264, 1)),
        ((128, 128), (129 * 261, 261, 1), (6, 3, 1)),
        ((1, 32), (129 * 261, 261, 1), (129 * 9, 9, 1)),
        (PER_ROW, (129 * 261, 261, 1), (129, 1, 1)),
        ((32, 1), (144 * 261, 1, 144), (5 * 261, 1, 5)),
    ],
    ids=str,
)
def test_default_strides(block, data, scale):
    q = octile.quantize(torch.ones(2, 129, 261), block)
    assert (q.data.stride(), q.scale.stride()) == (data, scale)


def test_mxfp4_by_columns_is_the_transpose_of_mxfp4_by_rows():
    x = torch.randn(2, 96, 10)
    turned, by_rows = (
        octile.quantize(x, (32, 1), dtype=FP4).T,
        octile.quantize(x.mT, (1, 32), dtype=FP4),
    )
    assert_same_cast(turned, by_rows)
    assert turned.data.shape == (2, 10, 48)
    assert turned.data.is_contiguous() and turned.scale.is_contiguous()


@pytest.mark.parametrize(
    ("block", "dtype"), [((1, 32), FP4), ((32, 1), FP4), (PER_ROW, E4M3)], ids=str
)
def test_mxfp4_and_row_scales_trace(block, dtype):
    def there_and_back(x):
        q = octile.quantize(x, block, dtype=dtype)
        return q, octile.dequantize(q)

    torch.compiler.reset()
    traced = torch.compile(there_and_back, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in torch.randn(66, 200), torch.randn(130, 96):
        (q, values), expected = traced(x), there_and_back(x)
        assert_same_cast(q, expected[0])
        assert_same_bits(values, expected[1])


def test_both_casts_have_fixed_orientations():
    first, second = octile.quantize_both(torch.ones(256, 384), (128, 1), dtype=E5M2)
    assert (first.data.stride(), first.scale.shape) == ((384, 1), (2, 384))
    assert (second.data.stride(), second.scale.shape) == ((1, 256), (256, 3))
    assert first.data.dtype == second.data.dtype == E5M2


def test_dequantize_keeps_the_orientation():
    for column_major, strides in (False, (256, 1)), (True, (1, 6)):
        assert octile.dequantize(octile.quantize(X, column_major=column_major)).stride() == strides


def test_maxima_count_partial_blocks_and_keep_leading_dimensions():
    x = torch.arange(2.0 * 17 * 3).view(2, 17, 3)
    data, maxima = octile.scale_dim1(x, 16)
    assert data.stride() == (51, 1, 17)
    assert maxima.shape == (2, 6, 1)
    assert maxima[0].flatten().tolist() == [45, 48, 46, 49, 47, 50]


def test_results_record_no_gradient():
    x = X.clone().requires_grad_()
    with pytest.warns(UserWarning, match="x needs a gradient"):
        results = (*octile.quantize(x), *octile.silu_mul_quantize(x), *octile.scale_dim1(x))
    assert not any(result.requires_grad for result in results)


def test_the_reference_gives_the_same_bits_in_any_layout():
    names = {check_random_cast(seed, "cpu") for seed in range(60)}
    assert names == {check.__name__ for check in CHECKS}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: octile.quantize(X, (1, 64)),
            r"block is \(1, 64\).*\(128, 128\), \(1, 32\), \(32, 1\) or",
        ),
        (lambda: octile.quantize(X, dtype=FP4), r"takes \(1, 32\) or \(32, 1\)"),
        (lambda: octile.quantize(X[:, :33], (1, 32), dtype=FP4), "33 columns.*pad x"),
        (lambda: octile.quantize(X[:5], (32, 1), dtype=FP4), "5 rows.*pad x"),
        (lambda: octile.quantize(X[:, :0], PER_ROW), "a row needs a value"),
        (lambda: octile.quantize(X, PER_ROW, scaling="floor"), "takes 'amax' or 'pow2'"),
        (lambda: octile.quantize_both(X, PER_ROW), r"block is \(1, -1\)"),
        (lambda: octile.quantize(X, 128), "block is 128"),
        (lambda: octile.quantize(X, scaling="floor"), "takes 'amax' or 'pow2'"),
        (lambda: octile.quantize_both(X, (1, 32), scaling="amax"), "'floor', 'ceil' or 'even'"),
        (lambda: octile.quantize(X[0]), r"pass x\[None\]"),
        (lambda: octile.quantize(X, out=(DATA[:5], SCALE)), r"data has shape \(5, 256\)"),
        (lambda: octile.quantize(X, out=(DATA, SCALE.T)), r"must have \(6, 2\)"),
        (lambda: octile.quantize(X, out=(DATA, SCALE[:1].expand(6, 2))), "share memory"),
        (lambda: octile.quantize(X, out=(DATA.to("meta"), SCALE.to("meta"))), "x's device"),
        (lambda: octile.quantize(X, column_major=True, out=(DATA, SCALE)), "leave column_major"),
        (lambda: octile.silu_mul_quantize(X[:, :255]), "even number"),
        (lambda: octile.silu_mul_quantize(X, counts=COUNTS), r"\[G\] and \[G, M, 2H\]"),
        (lambda: octile.silu_mul_quantize(X.view(2, 3, -1), counts=COUNTS.to("meta")), "device"),
        (lambda: octile.silu_mul_quantize(X.view(2, 3, -1), counts=COUNTS[0].expand(2)), "stride"),
        (lambda: octile.dequantize((DATA, SCALE[:3])), "for 1x128 blocks"),
        (lambda: octile.scale_dim1(X, 48), "16, 32, 64 or 128"),
        (lambda: octile.scale_dim0(X, 32.0), "block_size is 32.0"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(octile.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: octile.quantize(X.double()), "bfloat16 or torch.float16 or torch.float32"),
        (lambda: octile.quantize(X.tolist()), "x must be a torch.Tensor"),
        (lambda: octile.quantize(X, dtype=torch.int8), "float8_e4m3fn or torch.float8_e5m2"),
        (lambda: octile.quantize_both(X, (1, 32), dtype=FP4), "float8_e5m2$"),
        (lambda: octile.quantize(X, column_major="yes"), "True, False or None"),
        (lambda: octile.quantize(X, out=DATA), "must be a pair"),
        (lambda: octile.quantize(X, (1, 32), out=(DATA, SCALE)), "float8_e8m0fnu"),
        (lambda: octile.quantize_both(X, out=(DATA, SCALE)), r"out\[0\] must be a pair"),
        (lambda: octile.quantize_both(X, out=[(DATA, SCALE)]), "two pairs"),
        (lambda: octile.silu_mul_quantize(X.view(2, 3, -1), counts=COUNTS.short()), "int32"),
        (lambda: octile.dequantize(DATA), "must be a pair"),
        (lambda: octile.dequantize((DATA, SCALE), E4M3), "bfloat16"),
    ],
)
def test_bad_types(call, message):
    with pytest.raises(octile.ArgumentTypeError, match=message):
        call()
