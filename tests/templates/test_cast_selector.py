"""Which instance the library picks for a cast, and what it refuses. None of this needs a GPU."""

import ctypes
import operator
import shutil

import pytest
import torch
from support.casts import BLOCKS, DTYPES, E4M3, FP4, MX_BLOCKS, PER_ROW
from support.installed import need

import octile
from octile._native import abi
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.launch import cast_args, leading_dimensions, named_outputs
from octile_gen import space
from octile_gen.cli import main

UNSUPPORTED = 2


def args_of(spec):
    return cast_args(spec, named_outputs(spec))[0]


def quantize_args(x, block=(1, 128), column_major=None):
    return args_of(cast_spec.quantize(x, None, block, E4M3, None, column_major))


def selected(args):
    name = ctypes.c_char_p()
    ask = "rms_norm_kernel" if isinstance(args, abi.RmsNormArgs) else "cast_kernel"
    abi.check(getattr(abi.library(), f"octile_{ask}")(ctypes.byref(args), ctypes.byref(name)))
    return name.value.decode()


def norm_args_of(x):
    return args_of(cast_spec.rms_norm_quantize(x, None, 1e-6, None, x[0], None))


def matrix(*shape, dtype=torch.bfloat16):
    return torch.empty(shape or (256, 512), dtype=dtype, device="meta")


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("column_major", [False, True])
def test_a_cast_streams_if_input_block_and_output_lie_the_same_way(block, transposed, column_major):
    x = matrix().T if transposed else matrix()
    streams = transposed == column_major and block[transposed] == 1
    name = selected(quantize_args(x, block, column_major))
    assert name == f"cast_{'stream' if streams else 'tiled'}_quantize_bfloat16"


@pytest.mark.parametrize("offset", [0, 4, 256 * 512 - 4, -4])
def test_scales_inside_the_data_are_refused(offset):
    args = quantize_args(matrix())
    args.x.data, args.data.data, args.scale.data = 2**30, 2**31, 2**31 + offset
    with pytest.raises(octile.ArgumentError, match="scale overlaps data"):
        abi.check(abi.library().octile_cast(ctypes.byref(args)))


def test_every_instance_is_reachable():
    names = set()
    for dtype in DTYPES:
        x = matrix(dtype=dtype)
        specs = [
            cast_spec.quantize(x, None, (1, 128), E4M3, None, None),
            cast_spec.quantize_both(x, None, (1, 128), E4M3, None),
            cast_spec.silu_mul_quantize(x, None, None, None, None),
            cast_spec.quantize(x, None, PER_ROW, E4M3, None, None),
            *(cast_spec.quantize(x, None, block, FP4, None, None) for block in MX_BLOCKS),
            *(cast_spec.normalize(x, None, 32, dim) for dim in (0, 1)),
        ]
        names |= {selected(args_of(spec)) for spec in specs}
        large = matrix(8192, 8192, dtype=dtype)
        names.add(selected(args_of(cast_spec.normalize(large, None, 32, 1))))
        names |= {selected(norm_args_of(each)) for each in (x, x.T, large)}
        names |= {selected(norm_args_of(each[:, 1:])) for each in (x, large)}
        data, scale = specs[0].outputs()
        pairs = [(data, scale.to(scale_dtype)) for scale_dtype in DTYPES]
        for q in *pairs, octile.quantize(x, (1, 32), dtype=FP4):
            names.add(selected(args_of(cast_spec.dequantize(q, dtype))))
    assert names == {kernel.name for kernel in octile.kernels() if kernel.family == "cast"}


@pytest.mark.parametrize(("length", "kind"), [(20, "stream"), (128, "stream"), (129, "rows")])
def test_a_short_row_is_cast_as_one_block(length, kind):
    args = quantize_args(matrix(256, length), PER_ROW)
    assert selected(args) == f"cast_{kind}_quantize_bfloat16"


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("cols", 511, "cols is 511.*even"),
        ("block_cols", 128, "1x32 or 32x1, as"),
        ("op", 1, "only"),
    ],
)
def test_what_mxfp4_cannot_hold_is_named(field, value, message):
    args = args_of(cast_spec.quantize(matrix(), None, (1, 32), FP4, None, None))
    setattr(args, field, value)
    with pytest.raises(octile.ArgumentError, match=message):
        selected(args)


def test_an_empty_cast_has_no_instance_and_needs_no_device():
    args = quantize_args(matrix(0, 128))
    assert selected(args) == ""
    abi.check(abi.library().octile_cast(ctypes.byref(args)))


def test_a_build_without_casts_links_and_names_what_it_lacks(tmp_path, build):
    need("nvcc")
    shutil.copytree(
        build, tmp_path / "build", symlinks=True
    )  # so the host code is compiled already
    first_tuned = next(each.name for each in space.legal() if each.family == "tuned")
    assert main(["--out", str(tmp_path), "--only", first_tuned]) == 0
    library = ctypes.CDLL(str(tmp_path / "build/liboctile.so"))
    library.octile_last_error.restype = ctypes.c_char_p
    args, name = quantize_args(matrix()), ctypes.c_char_p()
    assert library.octile_cast_kernel(ctypes.byref(args), ctypes.byref(name)) == UNSUPPORTED
    assert b"lacks the instance cast_stream_quantize_bfloat16" in library.octile_last_error()


def test_more_tiles_than_a_grid_holds_are_unsupported():
    with pytest.raises(octile.UnsupportedError, match="split it"):
        selected(quantize_args(matrix(2**25, 2**25)))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("size", 8, "sizeof"),
        ("op", 9, "op is 9"),
        ("rows", -1, "rows is -1"),
        ("outer", 2**62, "outer is"),
        ("block_cols", 64, "1x128, 128x1, 128x128, 1x32 or 32x1"),
        ("scaling", 4, "OCTILE_AMAX or OCTILE_POW2"),
        ("counts", 16, "only OCTILE_SILU_MUL_QUANTIZE"),
        ("x.dtype", 3, "x.dtype is 3"),
        ("x.data", 1, "x.data is not aligned"),
        ("x.row_stride", -512, "negative"),
        ("x.row_stride", 2**60, "past 2"),
        ("data.dtype", 0, "OCTILE_E4M3 or OCTILE_E5M2"),
        ("data.col_stride", 0, "share memory"),
        ("data.row_stride", 511, "share memory"),
        ("scale.dtype", 5, "needs OCTILE_FLOAT32"),
        ("scale.reserved", 1, "leave it 0"),
    ],
)
def test_bad_fields_are_named(field, value, message):
    args = quantize_args(matrix())
    owner, _, name = field.rpartition(".")
    setattr(operator.attrgetter(owner)(args) if owner else args, name, value)
    with pytest.raises(octile.ArgumentError, match=message):
        selected(args)


def test_a_launch_needs_pointers():
    with pytest.raises(octile.ArgumentError, match=r"x\.data is NULL"):
        abi.check(abi.library().octile_cast(ctypes.byref(quantize_args(matrix()))))


def test_leading_dimensions_merge_where_all_tensors_allow():
    dense = matrix(2, 3, 1, 4, 8, 8)
    sliced = matrix(2, 5, 1, 4, 8, 8)[:, :3]
    assert leading_dimensions([dense, dense]) == [(1, [0, 0]), (24, [64, 64])]
    assert leading_dimensions([sliced, dense]) == [(2, [1280, 768]), (12, [64, 64])]
