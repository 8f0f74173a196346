"""Inputs that broke other libraries' casts, with results worked out without the reference."""

import math

import pytest
import torch
from support.casts import BLOCKS, DTYPES, E4M3, E5M2, assert_same_cast, assert_same_values, scalings
from support.tensors import POISON, Guarded, bits

import octile
from octile.scaled import scale_shape

E8M0 = torch.float8_e8m0fnu
BFLOAT16_MAX = torch.finfo(torch.bfloat16).max


@pytest.mark.parametrize("shape", [(384, 128), (32, 32), (160, 96)], ids=str)
@pytest.mark.parametrize("scaling", scalings((32, 1)))
def test_mx_dim1_does_not_overhang(device, shape, scaling):
    rows, columns = shape
    exponents = (torch.arange(rows // 32)[:, None] + torch.arange(columns)).to(device) % 8
    x = exponents.exp2().bfloat16().repeat_interleave(32, dim=0)
    data = Guarded(shape, E4M3, device, strides=(1, rows))
    scale = Guarded(exponents.shape, E8M0, device, strides=(1, rows // 32))
    octile.quantize(x, (32, 1), scaling=scaling, out=(data.tensor, scale.tensor))
    assert torch.equal(bits(scale.tensor).long(), 119 + exponents)
    assert (bits(data.tensor) == 0x78).all()
    data.assert_intact()
    scale.assert_intact()


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_zero_block_has_zero_data_and_a_finite_scale(device, block):
    x = torch.randn(256, 256, device=device)
    x[: block[0], : block[1]] = x[200] = 0
    for scaling in scalings(block):
        q = octile.quantize(x, block, scaling=scaling)
        assert (bits(q.data)[x == 0] == 0).all()
        assert q.scale.float().isfinite().all()
        assert (octile.dequantize(q)[x == 0] == 0).all()


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_a_zero_row_multiplies_to_zero(device, block):
    a, b = torch.randn(2, 128, 256, device=device)
    a[3] = 0
    product = octile.gemm(octile.quantize(a, block), octile.quantize(b, (128, 128)))
    assert (product[3] == 0).all() and (product[4] != 0).any()


@pytest.mark.parametrize("block", [(1, 32), (32, 1)], ids=str)
@pytest.mark.parametrize(
    ("value", "scaling", "byte", "data"),
    [
        *[(0.0, scaling, 0, 0x00) for scaling in scalings((1, 32))],
        *[(2.0**-126, scaling, 0, 0x40) for scaling in scalings((1, 32))],
        (448.0, "floor", 127, 0x7E),
        (448.0, "rceil", 127, 0x7E),
        (448.0, "even", 127, 0x7E),
        (448.0, "ceil", 128, 0x76),
        (480.0, "floor", 127, 0x7E),
        (480.0, "rceil", 128, 0x77),
        (496.0, "even", 128, 0x78),
        (BFLOAT16_MAX, "floor", 246, 0x7E),
        (BFLOAT16_MAX, "rceil", 247, 0x78),
        (BFLOAT16_MAX, "even", 247, 0x78),
    ],
)
def test_mx_corner_blocks(device, block, value, scaling, byte, data):
    x = torch.full((32, 32), value, dtype=torch.bfloat16, device=device)
    q = octile.quantize(x, block, scaling=scaling)
    assert bits(q.scale).unique().tolist() == [byte]
    assert bits(q.data).unique().tolist() == [data]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_or_infinity_spoils_its_own_block_only(device, block, fp8, value):
    x = torch.ones(256, 256, dtype=torch.bfloat16, device=device)
    x[block[0] - 1, block[1] - 1] = value
    spoiled = torch.zeros_like(x, dtype=torch.bool)
    spoiled[: block[0], : block[1]] = True
    for scaling in scalings(block):
        q = octile.quantize(x, block, dtype=fp8, scaling=scaling)
        assert torch.equal(q.data.float().isnan(), spoiled)
        assert q.scale.float().isnan().nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_partial_block_has_its_own_scale(device, block):
    x = torch.ones(130, 131, device=device)
    x[128:, 128:] = 1024
    q = octile.quantize(x, block, scaling=scalings(block)[1])
    assert q.scale.float()[0, 0] == 2**-8 and q.scale.float()[-1, -1] == 4
    assert torch.equal(octile.dequantize(q, torch.float32), x)


@pytest.mark.parametrize("shape", [(0, 256), (256, 0), (0, 4, 32), (2, 0, 3, 0, 32)], ids=str)
def test_nothing_to_do(device, shape):
    x = torch.empty(shape, device=device)
    for block in BLOCKS:
        for q in octile.quantize(x, block), octile.quantize_both(x, block)[0]:
            assert q.scale.shape == scale_shape(shape, block)
            assert octile.dequantize(q).shape == shape
    assert octile.silu_mul_quantize(x).data.shape == (*shape[:-1], shape[-1] // 2)
    assert octile.scale_dim0(x)[0].shape == octile.scale_dim1(x)[0].shape == shape


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_scale_dim_is_eager_pytorch(device, dtype, size):
    x = torch.randn(256, 384, dtype=dtype, device=device)
    x[:128, 5] = x[9, :128] = 0
    for (data, maxima), source in (
        (octile.scale_dim0(x, size), x),
        (octile.scale_dim1(x, size), x.T),
    ):
        blocks = source.reshape(-1, size)
        amax = blocks.abs().amax(1, keepdim=True)
        assert_same_values(maxima, amax)
        assert_same_values((data if source is x else data.T).view(-1, size), blocks / amax)
        assert data.isnan().sum() == 128


def test_masked_silu_touches_valid_rows_only(device):
    x = torch.randn(5, 24, 512, dtype=torch.bfloat16, device=device)
    counts = torch.tensor([24, 0, 7, -3, 99], dtype=torch.int32, device=device)
    valid = torch.arange(24, device=device) < counts[:, None]
    expected = octile.silu_mul_quantize(x)
    x[~valid] = math.nan
    out = [Guarded(part.shape, part.dtype, device, part.stride()) for part in expected]
    octile.silu_mul_quantize(x, counts=counts, out=[buffer.tensor for buffer in out])
    for buffer, wanted in zip(out, expected, strict=True):
        assert torch.equal(bits(buffer.tensor)[valid], bits(wanted)[valid])
        assert (bits(buffer.tensor)[~valid].view(torch.uint8) == POISON).all()
        buffer.assert_intact()


def test_an_output_over_the_input_is_refused_untouched(device):
    x = torch.ones(4, 128, device=device)
    out = x.view(E4M3)[:, :128], torch.empty(4, 1, device=device)
    with pytest.raises(octile.ArgumentError, match="overlaps x"):
        octile.quantize(x, out=out)
    assert (x == 1).all()


def test_outputs_may_interleave_but_not_overlap(device):
    x = torch.randn(8, 256, device=device)
    rows = torch.zeros(8, 272, dtype=torch.uint8, device=device)
    scale = rows[:, 256:264].view(torch.float32)
    with pytest.raises(octile.ArgumentError, match="overlaps"):
        octile.quantize(x, out=(rows.flatten()[:2048].view(8, 256).view(E4M3), scale))
    assert not rows.any()
    out = octile.quantize(x, out=(rows[:, :256].view(E4M3), scale))
    assert_same_cast(out, octile.quantize(x))
    out = octile.quantize(x, (128, 128))
    with pytest.raises(octile.ArgumentError, match="overlaps"):
        octile.quantize_both(x, (128, 128), out=(out, out))


def test_outputs_that_both_have_gaps_are_told_apart_exactly(device):
    x = torch.randn(3, 4, 256, device=device)
    pages = torch.zeros(3, 1088, dtype=torch.uint8, device=device)
    data = pages[:, :1024].unflatten(1, (4, 256)).view(E4M3)

    def scale_at(start):
        return pages[:, start : start + 32].view(torch.float32).unflatten(1, (4, 2))

    with pytest.raises(octile.ArgumentError, match="overlaps"):
        octile.quantize(x, out=(data, scale_at(1020)))
    assert not pages.any()
    assert_same_cast(octile.quantize(x, out=(data, scale_at(1024))), octile.quantize(x))


def test_a_bad_call_is_refused_after_a_good_one_of_the_same_shape(device):
    x = torch.ones(4, 128, device=device)
    out = octile.quantize(x, out=octile.quantize(x))
    with pytest.raises(octile.ArgumentError, match="scaling"):
        octile.quantize(x, scaling="floor", out=out)
    with pytest.raises(octile.ArgumentTypeError, match="out's data"):
        octile.quantize(x, dtype=E5M2, out=out)
    with pytest.raises(octile.ArgumentTypeError, match="must be a pair"):
        octile.quantize(x, out=out.data)
    assert octile.quantize(x, [1, 128], out=list(out)).data is out.data
