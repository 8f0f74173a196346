"""How a plain pair is read as a format."""

import itertools
import re

import pytest
import torch

import octile
from octile.formats import by_rows, from_stored, read, read_weight
from octile.scaled import (
    E8M0,
    FLOAT_DTYPES,
    FP4,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Scaled,
    scale_shape,
)


def block_of(pair):
    return read("q", pair).block


def scaled(shape, block, dtype):
    data = torch.zeros(shape, dtype=torch.float8_e4m3fn)
    return Scaled(data, torch.ones(scale_shape(shape, block)).to(dtype))


@pytest.mark.parametrize("block", [(1, 128), (128, 1), (128, 128), (1, 32), (32, 1)], ids=str)
def test_the_block_follows_from_the_shapes_and_transposes_with_them(block):
    q = scaled((3, 130, 257), block, torch.float8_e8m0fnu if 32 in block else torch.float32)
    assert block_of(q) == block
    assert block_of(q.T) == block[::-1]
    assert [t.data_ptr() for t in q.T] == [t.data_ptr() for t in q]


@pytest.mark.parametrize("dtype", (*FLOAT_DTYPES, E8M0), ids=str)
def test_every_scale_type_takes_blocks_of_128_rows_and_tensors(dtype):
    for block in ((1, 128), (128, 128), PER_ROW, PER_COLUMN, PER_TENSOR):
        q = scaled((3, 130, 257), block, dtype)
        assert (block_of(q), block_of(q.T)) == (block, block[::-1])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1), (3,), (3, 1), (3, 1, 1)], ids=str)
def test_one_scale_for_all_experts_or_for_each(shape):
    data = torch.zeros(3, 130, 257, dtype=torch.float8_e4m3fn)
    q = Scaled(data, torch.rand(shape))
    assert block_of(q) == block_of(q.T) == PER_TENSOR
    assert read("q", q).with_scale_grid().scale.shape == (3, 1, 1)
    assert torch.equal(read("q", q).with_scale_grid().scale.flatten(), q.scale.flatten().expand(3))


def test_mxfp4_holds_two_values_a_byte_along_its_blocks():
    q = Scaled(torch.empty(5, 48, dtype=FP4), torch.empty(5, 3, dtype=E8M0))
    assert (block_of(q), block_of(q.T)) == ((1, 32), (32, 1))
    assert (read("q", q).shape, read("q", q.T).shape) == ((5, 96), (96, 5))


def test_shapes_that_fit_several_blocks_mean_the_same():
    def owners(shape, block):
        sides = [size if side < 0 else side for size, side in zip(shape, block, strict=True)]
        return [[i // side for i in range(size)] for size, side in zip(shape, sides, strict=True)]

    blocks = [(1, 128), (128, 1), (128, 128), (1, 32), (32, 1), (32, 32), PER_ROW, PER_TENSOR]
    for shape in itertools.product((1, 2, 32, 33, 128, 129), repeat=2):
        for block in blocks:
            inferred = block_of(scaled(shape, block, E8M0))
            assert owners(shape, inferred) == owners(shape, block)


def test_a_pair_that_fits_nothing_is_told_what_would():
    data = torch.zeros(3, 130, 256, dtype=torch.float8_e4m3fn)
    with pytest.raises(octile.ArgumentError) as refusal:
        block_of(Scaled(data, torch.ones(3, 130)))
    for fitting in ("(3, 2, 2) for 128x128", "(3, 130, 8) for 1x32", "(3, 130, 1)", "(3, 1, 1)"):
        assert fitting in str(refusal.value)


def test_raw_bytes_are_told_which_view_they_need():
    raw = torch.zeros(4, 16, dtype=torch.uint8)
    for pair, dtype in (((raw, raw[:, :1].view(E8M0)), FP4), ((raw.view(FP4), raw[:, :1]), E8M0)):
        with pytest.raises(octile.ArgumentTypeError, match=re.escape(f".view({dtype})")):
            read("q", pair)


def test_one_row_takes_the_block_that_the_call_wants():
    q = scaled((1, 256), (1, 128), torch.float32)
    assert read_weight("q", q).block == (128, 128)
    assert read_weight("q", q, by_rows).block == read("q", q).block == (1, 128)


def test_a_checkpoints_vector_is_one_scale_for_each_row():
    data = torch.zeros(40, 256, dtype=torch.float8_e4m3fn)
    assert from_stored("w", data, torch.ones(40)).name == "per_row"
    assert from_stored("w", data, torch.ones(1)).name == "per_tensor"


def test_a_block_of_32_needs_mx_scales():
    with pytest.raises(octile.ArgumentError, match=r"q's scale has shape \(4, 8\)"):
        block_of(scaled((4, 256), (1, 32), torch.float32))


def test_a_saved_pair_loads(tmp_path):
    q = octile.quantize(torch.randn(5, 256))
    torch.save(q, tmp_path / "q.pt")
    loaded = torch.load(tmp_path / "q.pt")
    assert type(loaded) is octile.Scaled
    assert torch.equal(octile.dequantize(loaded), octile.dequantize(q))
