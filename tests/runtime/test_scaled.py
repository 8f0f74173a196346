import pytest
import torch

import octile
from octile.scaled import as_scaled, infer_block, scale_shape


def scaled(shape, block, dtype):
    data = torch.zeros(shape, dtype=torch.float8_e4m3fn)
    return as_scaled("q", (data, torch.ones(scale_shape(shape, block)).to(dtype)))


@pytest.mark.parametrize("block", [(1, 128), (128, 1), (128, 128), (1, 32), (32, 1)], ids=str)
def test_the_block_follows_from_the_shapes_and_transposes_with_them(block):
    q = scaled((3, 130, 257), block, torch.float8_e8m0fnu if 32 in block else torch.float32)
    assert infer_block("q", q) == block
    assert infer_block("q", q.T) == block[::-1]
    assert [t.data_ptr() for t in q.T] == [t.data_ptr() for t in q]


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
