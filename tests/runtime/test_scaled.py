import itertools
import re

import pytest
import torch

import octile
from octile.scaled import (
    E8M0,
    FP4,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    SCALE_DTYPES,
    as_scaled,
    infer_block,
    scale_grid,
    scale_shape,
    value_shape,
)


def scaled(shape, block, dtype):
    data = torch.zeros(shape, dtype=torch.float8_e4m3fn)
    return as_scaled("q", (data, torch.ones(scale_shape(shape, block)).to(dtype)))


@pytest.mark.parametrize("block", [(1, 128), (128, 1), (128, 128), (1, 32), (32, 1)], ids=str)
def test_the_block_follows_from_the_shapes_and_transposes_with_them(block):
    q = scaled((3, 130, 257), block, torch.float8_e8m0fnu if 32 in block else torch.float32)
    assert infer_block("q", q) == block
    assert infer_block("q", q.T) == block[::-1]
    assert [t.data_ptr() for t in q.T] == [t.data_ptr() for t in q]


@pytest.mark.parametrize("dtype", SCALE_DTYPES, ids=str)
def test_every_scale_type_takes_blocks_of_128_rows_and_tensors(dtype):
    for block in ((1, 128), (128, 128), PER_ROW, PER_COLUMN, PER_TENSOR):
        q = scaled((3, 130, 257), block, dtype)
        assert (infer_block("q", q), infer_block("q", q.T)) == (block, block[::-1])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1), (3,), (3, 1), (3, 1, 1)], ids=str)
def test_one_scale_for_all_experts_or_for_each(shape):
    data = torch.zeros(3, 130, 257, dtype=torch.float8_e4m3fn)
    q = as_scaled("q", (data, torch.rand(shape)))
    assert infer_block("q", q) == infer_block("q", q.T) == PER_TENSOR
    assert scale_grid(q, PER_TENSOR).shape == (3, 1, 1)
    assert torch.equal(scale_grid(q, PER_TENSOR).flatten(), q.scale.flatten().expand(3))


def test_mxfp4_holds_two_values_a_byte_along_its_blocks():
    q = as_scaled("q", (torch.empty(5, 48, dtype=FP4), torch.empty(5, 3, dtype=E8M0)))
    assert (infer_block("q", q), infer_block("q", q.T)) == ((1, 32), (32, 1))
    assert (value_shape(q.data), value_shape(q.T.data, (32, 1))) == ((5, 96), (96, 5))


def test_shapes_that_fit_several_blocks_mean_the_same():
    def owners(shape, block):
        sides = [size if side < 0 else side for size, side in zip(shape, block, strict=True)]
        return [[i // side for i in range(size)] for size, side in zip(shape, sides, strict=True)]

    blocks = [(1, 128), (128, 1), (128, 128), (1, 32), (32, 1), (32, 32), PER_ROW, PER_TENSOR]
    for shape in itertools.product((1, 2, 32, 33, 128, 129), repeat=2):
        for block in blocks:
            inferred = infer_block("q", scaled(shape, block, E8M0))
            assert owners(shape, inferred) == owners(shape, block)


def test_a_pair_that_fits_nothing_is_told_what_would():
    data = torch.zeros(3, 130, 256, dtype=torch.float8_e4m3fn)
    with pytest.raises(octile.ArgumentError) as refusal:
        infer_block("q", as_scaled("q", (data, torch.ones(3, 130))))
    for fitting in ("(3, 2, 2) for 128x128", "(3, 130, 8) for 1x32", "(3, 130, 1)", "(3, 1, 1)"):
        assert fitting in str(refusal.value)


def test_raw_bytes_are_told_which_view_they_need():
    raw = torch.zeros(4, 16, dtype=torch.uint8)
    for pair, dtype in (((raw, raw[:, :1].view(E8M0)), FP4), ((raw.view(FP4), raw[:, :1]), E8M0)):
        with pytest.raises(octile.ArgumentTypeError, match=re.escape(f".view({dtype})")):
            as_scaled("q", pair)


def test_one_row_takes_the_first_block_offered():
    q = scaled((1, 256), (1, 128), torch.float32)
    assert infer_block("q", q, [(128, 128), (1, 128)]) == (128, 128)


def test_a_block_of_32_needs_mx_scales():
    with pytest.raises(octile.ArgumentError, match=r"q's scale has shape \(4, 8\)"):
        infer_block("q", scaled((4, 256), (1, 32), torch.float32))


def test_a_saved_pair_loads(tmp_path):
    q = octile.quantize(torch.randn(5, 256))
    torch.save(q, tmp_path / "q.pt")
    loaded = torch.load(tmp_path / "q.pt")
    assert type(loaded) is octile.Scaled
    assert torch.equal(octile.dequantize(loaded), octile.dequantize(q))
