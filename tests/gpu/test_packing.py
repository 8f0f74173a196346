"""`octile.pack`, and the same step in C."""

import math
from ctypes import byref, c_int64

import pytest
import torch
from support.formats import FORMAT_BLOCKS, SCALE_DTYPES, exact_values
from support.four_bit import KINDS, make_extreme, random_weight
from support.gpu import capture
from support.operands import Buffers
from support.tensors import GUARD_BYTES, Guarded, assert_same_bits, bits

import octile
from octile._native import abi
from octile.ops.pack import check_weight, pack_args
from octile.scaled import E8M0, FP4, ceil_div, round_up

FORMATS = [*FORMAT_BLOCKS, 1, 128]  # a number is the rows of a block of 128


def weight(name, shape, device, scales="row_major", scale_dtype="float32", **drawing):
    block_rows, name = (name, None) if isinstance(name, int) else (1, name)
    buffers = Buffers(device, GUARD_BYTES, 0, sliced=scales == "strided", **drawing)
    return buffers._operand(shape, "float8_e4m3fn", block_rows, scales, name, scale_dtype)


def assert_promises(original, packed):
    exact = exact_values(original)
    change, size = (exact_values(packed) - exact).norm(dim=-1), exact.norm(dim=-1)
    assert torch.equal(change.isnan(), size.isnan())
    over = change > 1e-4 * size
    assert not over.any(), (
        f"rows {over.nonzero()[:8].tolist()} change by {(change / size)[over][:8]}"
    )
    held = [
        new.nbytes if new.data_ptr() == old.data_ptr() else new.untyped_storage().nbytes()
        for old, new in zip(original, packed, strict=True)
    ]
    if original.data.dtype == FP4:  # always packed: a word for each 128 columns, and one more
        *experts, rows, pairs = original.data.shape
        words = math.prod(experts) * round_up(rows, 16) * (ceil_div(pairs, 64) + 1)
        assert held == [original.data.nbytes, 4 * words]
    else:
        assert sum(held) <= 1.05 * sum(tensor.nbytes for tensor in original)


@pytest.mark.parametrize("name", FORMATS)
def test_no_row_changes_and_memory_hardly_grows(device, name):
    shapes = [(130, 416), (3, 37, 2880), (1, 32), (5, 64), (2, 1, 160), (1100, 128)]
    for index, shape in enumerate(shapes):
        for drawing in ({}, {"extreme": True}, {"spread": 40}):
            dtype = SCALE_DTYPES[index % 2 if drawing else index % 4]
            original = weight(
                name, shape, device, ("row_major", "strided")[index % 2], dtype, **drawing
            )
            packed = octile.pack(original)
            assert type(packed) is octile.Packed
            assert_promises(original, packed)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantize_reads_it_and_packing_again_changes_nothing(device, name):
    packed = octile.pack(weight(name, (3, 70, 416), device))
    for each in (packed, packed.unpack(), octile.pack(packed)):
        assert torch.equal(octile.dequantize(each, torch.float32), exact_values(packed).float())


def test_mxfp8_gets_one_scale_a_row_unless_its_blocks_lie_far_apart(device):
    original = weight("mxfp8", (2, 40, 4096), device)
    assert octile.pack(original).scale.shape == (2, 40, 1)
    # One large value over many small ones, which a single scale would flush to zero.
    bits(original.data)[1, 7] = 0x7E
    bits(original.data)[1, 7, 1:128] = 0
    bits(original.scale)[1, 7], bits(original.scale)[1, 7, :4] = 100, 119
    packed = octile.pack(original)
    assert packed.scale.shape == (2, 40, 32)
    assert_promises(original, packed)


@pytest.mark.parametrize(("name", "block_bytes"), [("mxfp8", 32), ("mxfp4", 16)])
def test_a_block_of_zeros_may_have_any_scale(device, name, block_bytes):
    original = weight(name, (8, 256), device)
    bits(original.data)[:, block_bytes : 2 * block_bytes], bits(original.scale)[:, 1] = 0, 200
    bits(original.data)[3], bits(original.scale)[5] = 0, 0
    assert_promises(original, octile.pack(original))


def test_data_that_is_not_contiguous_along_k_is_copied(device):
    data, scale = weight(128, (256, 384), device)
    packed = octile.pack(octile.Scaled(data, scale).T)
    assert packed.data.is_contiguous()
    assert torch.equal(exact_values(packed), exact_values((data, scale)).T)


@pytest.mark.parametrize("name", FORMATS)
def test_it_compiles(device, name):
    original = weight(name, (3, 70, 416), device, "strided")
    torch.compiler.reset()
    packed = torch.compile(octile.pack, fullgraph=True, backend="aot_eager")(original)
    assert_promises(original, packed)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_32x32", "mxfp4"])
def test_the_kernel_folds_as_the_reference_does(name):
    for drawing in ({}, {"extreme": True}):
        original = weight(name, (3, 70, 2880), "cuda", "strided", **drawing)
        packs = [pack(original) for pack in (octile.pack, octile.reference.pack)]
        torch.testing.assert_close(*map(exact_values, packs), rtol=0, atol=0, equal_nan=True)


def test_the_kernel_lays_out_any_mxfp4_bytes_as_the_reference_does():
    original = weight("mxfp4", (3, 70, 2880), "cuda", "strided")
    for tensor in original:
        bits(tensor).copy_(torch.randint(256, tensor.shape))
    bits(original.data)[:, ::2, 32:64] &= 0x88  # blocks of zeros, with their signs
    packed = octile.pack(original)
    assert packed.scale.dim() == 4
    for ours, expected in zip(packed, octile.reference.pack(original), strict=True):
        assert torch.equal(bits(ours), bits(expected))


@pytest.mark.parametrize("name", KINDS)
def test_the_kernel_packs_4_bits_as_the_reference_does(name):
    for index, (*rows, k) in enumerate(
        [(3, 70, 2880), (1, 8), (37, 400), (2, 16, 80), (130, 4104)]
    ):
        original = random_weight(name, (*rows, KINDS[name].k_near(k)), "cuda", index)
        if index % 2 == 0:
            make_extreme(original, 30)
            bits(original.scale)[..., 1::5, :].random_()  # subnormals, infinities and NaN too
        # Slices of wider rows are read in place, and columns are copied.
        wide = original.map(lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]] if t.dim() else t)
        columns = original.map(lambda t: t.mT.contiguous().mT if t.dim() else t)
        expected = octile.reference.pack(original.to("cpu"))
        for given in (original, wide, columns):
            packed = octile.pack(given)
            for part, (ours, theirs) in enumerate(zip(packed, expected, strict=True)):
                assert_same_bits(bits(ours), bits(theirs), f"tensor {part} of {given}")


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4_32_zeros"])
def test_packing_4_bits_needs_one_experts_memory_at_most(name, layout):
    original = random_weight(name, (8, 512, 2048), "cuda")
    if layout == "columns":
        original = original.map(lambda t: t.mT.contiguous().mT if t.dim() else t)
    size = sum(tensor.nbytes for tensor in original)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed = octile.pack(original)
    after = torch.cuda.memory_allocated()
    assert sum(tensor.nbytes for tensor in packed) <= 1.05 * size and after > before
    assert torch.cuda.max_memory_allocated() - after <= size / 8 + 4096  # allocations are rounded


def test_a_graph_captures_it():
    original, results = weight("mxfp8", (72, 416), "cuda"), []
    graph = capture(lambda: results.append(octile.pack(original)))
    bits(original.scale).add_(3)
    graph.replay()
    assert_promises(original, results[0])


def test_faults_are_named(device):
    data, scale = weight("mxfp8", (2, 8, 64), device)
    for bad, message in (
        (data, "weight must be a pair"),
        ((data.view(torch.float8_e5m2), scale), "weight's data is torch.float8_e5m2"),
        ((data[None], scale[None]), r"must be \[N, K\] or \[E, N, K\]"),
        ((data[..., :40], scale), "K = 40"),
        ((data, scale[:, :3]), "for one scale a row"),
    ):
        with pytest.raises(octile.OctileError, match=message):
            octile.pack(bad)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "per_row", 1, 128])
def test_c_packs_into_the_same_layout(name):
    original = weight(name, (3, 130, 416), "cuda", "strided", "bfloat16")
    expected, args = octile.pack(original), pack_args(check_weight(original))
    sizes = c_int64(), c_int64()
    abi.check(abi.library().octile_pack_bytes(byref(args), *map(byref, sizes)))
    data, scale = (Guarded((size.value,), torch.uint8, "cuda") for size in sizes)
    args.data, args.scale = data.tensor.data_ptr(), scale.tensor.data_ptr()
    error = torch.zeros((), device="cuda")
    args.worst_error, args.stream = error.data_ptr(), torch.cuda.current_stream().cuda_stream
    packed, described = abi.Operand(), abi.Format()
    abi.check(abi.library().octile_pack(byref(args), byref(packed), byref(described)))
    assert packed.data == (args.data if name in ("mxfp4", "mxfp8") else original.data.data_ptr())
    assert packed.scale_batch_stride == expected.scale.stride(0)
    assert described.scale_block_stride == (expected.scale.stride(1) if name == "mxfp4" else 0)
    written = scale.tensor.view(E8M0 if name == "mxfp4" else torch.float32)
    assert_same_bits(
        written.as_strided(expected.scale.shape, expected.scale.stride()), expected.scale
    )
    data.assert_intact()
    scale.assert_intact()
