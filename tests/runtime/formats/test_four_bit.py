"""INT4, NVFP4 and the packed layout, against definitions written out element by element."""

import math

import pytest
import torch
from support.four_bit import KINDS, random_weight
from support.tensors import assert_same_bits, relative_error

import octile
from octile import Int4, Nvfp4

E2M1 = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def codes_of(data):
    pairs = data.view(torch.uint8).tolist()
    return torch.tensor([[byte >> shift & 15 for byte in row for shift in (0, 4)] for row in pairs])


def words(codes, nibbles=range(8)):
    """Each eight codes of a row in a word, the i-th in `nibbles[i]`."""
    return sum(codes[..., i::8].long() << 4 * nibble for i, nibble in enumerate(nibbles)).int()


def spread(grid, k):
    return grid.double().repeat_interleave(k // grid.shape[-1], -1)


def nbytes(weight):
    return sum(tensor.nbytes for tensor in weight)


def assert_same_tensors(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_bits(one, other)


@pytest.mark.parametrize("name", KINDS)
def test_values_are_as_defined(name):
    weight = random_weight(name, (5, 256))
    codes = codes_of(weight.data)
    if isinstance(weight, Int4):
        elements = codes - (8 if weight.zero_point is None else spread(weight.zero_point, 256))
    else:
        elements = torch.tensor(E2M1)[codes]
    expected = elements * spread(weight.scale, 256) * getattr(weight, "global_scale", 1)
    assert_same_bits(octile.dequantize(weight, torch.float32), expected.float())


@pytest.mark.parametrize("name", [name for name in KINDS if name != "mxfp4"])
def test_the_packed_layout_is_as_defined(name):
    n, k = 21, KINDS[name].k_near(200)
    weight = random_weight(name, (n, k))
    weight.scale[3, -1], weight.scale[4] = math.nan, 0
    packed = octile.pack(weight)
    codes = torch.nn.functional.pad(codes_of(weight.data), (0, -k % 32))
    order = [8 * (nibble % 4) + 2 * word + nibble // 4 for word in range(4) for nibble in range(8)]
    assert torch.equal(codes_of(packed.data), codes.view(n, -1, 32)[..., order].flatten(1))
    for grid, published in zip(packed.grids(), weight.grids(), strict=True):
        expected = torch.zeros(grid.shape)
        for group in range(published.shape[1]):
            chunk, place = divmod(group, grid.shape[2])
            expected[chunk, :n, place] = published[:, group].float()
        torch.testing.assert_close(grid.float(), expected, rtol=0, atol=0, equal_nan=True)
    largest = weight.elements(torch.float64) * spread(weight.scale, k)
    expected = [math.frexp(each)[1] + 126 for each in largest.float().abs().amax(1).tolist()]
    expected[3:5] = 255, 1
    assert packed.row_exponent.tolist() == expected + [1] * 11


def test_mxfp4s_row_exponents_start_its_last_chunk():
    values = torch.tensor([1.0, 0, 6 * 2.0**20, math.nan])[:, None].repeat(1, 160)
    scale = octile.pack(octile.quantize(values, (1, 32), dtype=torch.float4_e2m1fn_x2)).scale
    assert scale.shape == (3, 16, 4)
    last = scale[-1].view(torch.uint8).flatten().tolist()
    assert last == [127, 1, 149, 255] + [1] * 12 + [0] * 48


@pytest.mark.parametrize("k", [8, 48, 88, 96, 128, 400])
@pytest.mark.parametrize("name", KINDS)
def test_packing_is_lossless_also_after_slicing_and_moving(name, k):
    weight = random_weight(name, (3, 9, KINDS[name].k_near(k)))
    packed = octile.reference.pack(weight)
    assert_same_tensors(list(packed.unpack())[:2], list(weight)[:2])
    tensors = (each.view(torch.uint8)[1:].clone().view(each.dtype) for each in packed)
    assert_same_bits(octile.dequantize(type(packed)(*tensors)), octile.dequantize(weight)[1:])
    if name != "mxfp4":
        assert packed.to("meta").shape == weight.shape
        assert_same_tensors(octile.pack(packed), packed)


@pytest.mark.parametrize("name", KINDS)
def test_packing_adds_little_memory(name):
    weight = random_weight(name, (2, 512, KINDS[name].k_near(2880))).to("meta")
    assert nbytes(octile.pack(weight)) <= 1.05 * nbytes(weight)


@pytest.mark.parametrize("shape", [(0, 128), (8, 0), (0, 8, 128)], ids=str)
@pytest.mark.parametrize("kind", [Int4, Nvfp4])
def test_empty_weights(kind, shape):
    packed = octile.pack(kind.zeros(shape))
    assert octile.dequantize(packed).shape == shape
    if len(shape) == 2:
        y = octile.quantized_linear(torch.ones(2, shape[1]).half(), packed, torch.ones(shape[0]))
        assert y.shape == (2, shape[0]) and (y == 1).all()


@pytest.mark.parametrize("leading", [(), (2,), (0,)], ids=str)
@pytest.mark.parametrize("group", [32, 128, 256])
def test_published_layouts_load_and_save(leading, group):
    codes = torch.randint(16, (*leading, 24, 256))
    zeros = torch.randint(1, 16, (*leading, 24, 256 // group))
    scale = torch.randn(zeros.shape).half()
    expected = ((codes - spread(zeros, 256)) * spread(scale, 256)).float()
    g_idx, awq = (torch.arange(256) // group).int().repeat(*leading, 1), (0, 4, 1, 5, 2, 6, 3, 7)
    gptq = words(codes).mT
    for layout, settings, stored in (
        ("awq", {}, (words(codes.mT, awq), words(zeros.mT, awq), scale.mT)),
        ("gptq", {}, (gptq, words(zeros.mT - 1), scale.mT, g_idx)),
        ("gptq", {"version": 2}, (gptq, words(zeros.mT), scale.mT, g_idx)),
        ("compressed_tensors", {}, (words(codes), scale, words(zeros.mT).mT)),
    ):
        load = getattr(Int4, f"from_{layout}")
        weight = load(*stored, **settings)
        assert_same_bits(octile.dequantize(weight, torch.float32), expected, layout)
        assert_same_tensors(getattr(weight, f"to_{layout}")(**settings), stored)
        assert load(*(each.to("meta") for each in stored), **settings).shape == codes.shape


@pytest.mark.parametrize(
    ("version", "first_two"), [(1, [16, 3]), (2, [15, 2]), ("gptqmodel", [0, 4])]
)
def test_each_version_of_gptq_reads_a_stored_15_as_its_writer_meant(version, first_two):
    qweight, scales = torch.zeros(4, 8, dtype=torch.int32), torch.ones(1, 8).half()
    qzeros = torch.tensor([[0x2222222F]], dtype=torch.int32)
    weight = Int4.from_gptq(qweight, qzeros, scales, version=version)
    assert weight.zero_point[:2, 0].tolist() == first_two
    assert weight.to_gptq(version=version)[1].equal(qzeros)


def test_published_layouts_that_cannot_run_are_named():
    weight = Int4.quantize(torch.randn(16, 128), 32, symmetric=False)
    qweight, qzeros, scales, g_idx = weight.to_gptq(version=2)
    with pytest.raises(octile.UnsupportedError, match=r"g_idx reorders .* desc_act=False"):
        Int4.from_gptq(qweight, qzeros, scales, g_idx.flip(0))
    with pytest.raises(octile.ArgumentError, match=r"scales has shape \(4, 16\), but must"):
        Int4.from_awq(qweight, qzeros, scales)
    with pytest.raises(octile.ArgumentError, match=r"8 groups for K = 128, but .* 32, 64 or 128"):
        Int4.from_gptq(qweight, qzeros.repeat(2, 1), scales.repeat(2, 1))
    with pytest.raises(octile.ArgumentError, match="zero points from 1 to 16"):
        weight.replace(zero_point=weight.zero_point * 0).to_gptq()


def test_bad_tensors_are_told_what_would_run():
    data, scale = Int4.quantize(torch.randn(16, 256))
    fp4, fp8, unit = Nvfp4.quantize(torch.randn(16, 64))
    packed = octile.pack(Int4.quantize(torch.randn(32, 256)))

    def linear(weight, **keywords):
        x = torch.randn(2, 64 if next(iter(weight)) is fp4 else 256)
        return octile.quantized_linear(x, weight, **keywords)

    for weight, message in (
        ((data, scale), r"pass octile\.Int4"),
        ((fp4, fp8), r"pass octile\.Nvfp4"),
        (Int4(data, scale.repeat(1, 8)), r"needs \(16, 2\) for 1x128 .* \(16, 1\) for one scale a"),
        (Int4(data[:, :20], scale), "needs K padded to a multiple of 128"),
        (Int4(data.long(), scale), r"data is torch\.int64, but must be torch\.int32"),
        (Int4(data, scale, scale), r"zero_point is torch\.bfloat16"),
        (Int4(data, scale, scale.byte().T), r"zero_point has shape \(2, 16\)"),
        (Nvfp4(fp4.view(torch.uint8), fp8, unit), r"\.view\(torch\.float4_e2m1fn_x2\)"),
        (Nvfp4(fp4, fp8, None), r"global_scale must be a torch\.Tensor"),
        (Nvfp4(fp4, fp8, unit.repeat(16)), r"must broadcast to \(16, 1\)"),
        (Nvfp4(fp4[:, :28], fp8, unit), "K = 56, which must be a multiple of 16"),
        (Int4(data, None), r"scale must be a torch\.Tensor"),
        (packed.replace(row_exponent=packed.row_exponent[:16]), "only by expert"),
    ):
        for call in (octile.pack, octile.dequantize, linear):
            with pytest.raises(octile.OctileError, match=message):
                call(weight)
    with pytest.raises(octile.ArgumentTypeError, match="options must be"):
        linear(Int4(data, scale), options={"cast_input": True})
    with pytest.raises(octile.ArgumentTypeError, match="group must be an int"):
        Int4.quantize(torch.randn(8, 96), 32.0)
    with pytest.raises(octile.ArgumentError, match="group is 64, but for K = 96 it must be 32 or"):
        Int4.quantize(torch.randn(8, 96), 64)


def test_a_zero_point_serves_values_far_from_zero():
    values = torch.rand(16, 256)
    errors = [
        relative_error(Int4.quantize(values, 64, symmetric=each).values(), values)
        for each in (False, True)
    ]
    assert errors[0] < 0.04 < errors[1] < 0.08  # steps of 1/15 and 2/15 err by 3.3% and 6.7%


@pytest.mark.parametrize("kind", [Int4, Nvfp4])
def test_quantizing_keeps_zeros_and_marks_what_is_not_finite(kind):
    values = torch.randn(4, 256)
    values[0], values[1, 0], values[2, 0] = 0, math.nan, math.inf
    restored = kind.quantize(values).values()
    assert not restored[0].any() and restored[1:3, 0].isnan().all()
    assert relative_error(restored[1:, 128:], values[1:, 128:]) < 0.13
    assert not kind.quantize(values[:1]).values().any()
