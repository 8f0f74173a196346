"""octile.h in ctypes. Nothing here needs PyTorch."""

import functools
import operator
import os
import struct
import warnings
from collections.abc import Sequence
from ctypes import (
    CDLL,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_void_p,
    sizeof,
)
from enum import IntEnum
from typing import Any, TypeVar

from octile.errors import ArgumentError, CudaError, LibraryError, UnsupportedError
from octile_gen.catalog import codes as catalog
from octile_gen.catalog.activations import ACTIVATIONS
from octile_gen.catalog.codes import codes

DTYPE_CODES = codes(catalog.DTYPES)
SCALE_TYPE_CODES = codes(catalog.SCALE_TYPES)
SCHEDULE_CODES = codes([None, *catalog.SCHEDULES])
RASTER_CODES: dict[str | None, int] = {None: 0} | codes(catalog.RASTERS)
SCALING_CODES = codes([None, *catalog.SCALINGS])
SWITCH_CODES = codes([None, True, False])
ACTIVATION_CODES = codes(ACTIVATIONS)
MOST_EXPERTS = catalog.MOST_EXPERTS
MOE_CHUNK_TOKENS = catalog.MOE_CHUNK_TOKENS
_Args = TypeVar("_Args", bound=Structure)
INVALID = 1
_ERRORS = {INVALID: ArgumentError, 2: UnsupportedError, 3: CudaError}


class Layout(IntEnum):
    DENSE = 0
    OFFSETS = 1
    INDICES = 2
    MASKED = 3
    K_GROUPED = 4


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """Struct fields of one type."""
    return [(name, kind) for name in names.split()]


class Operand(Structure):
    _fields_ = (
        *fields(c_void_p, "data scale"),
        *fields(c_int64, "row_stride batch_stride"),
        *fields(c_int64, "scale_row_stride scale_k_stride scale_batch_stride"),
        *fields(c_int32, "dtype block_rows"),
    )


class Format(Structure):
    _fields_ = (*fields(c_int32, "scale_type block_cols"), ("scale_block_stride", c_int64))


class Output(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "row_stride batch_stride"),
        *fields(c_int32, "dtype accumulate"),
    )


class Options(Structure):
    _fields_ = (
        ("kernel", c_char_p),
        *fields(c_int32, "schedule splits raster swizzle sm_limit pdl constant_b batch_invariant"),
    )


class GemmArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size m n k batch"),
        *fields(Operand, "a b"),
        ("out", Output),
        ("bias", c_void_p),
        *fields(c_int32, "bias_dtype layout"),
        ("groups", c_void_p),
        *fields(c_int64, "alignment expected_m"),
        ("options", Options),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("stream", c_void_p),
        *fields(Format, "a_format b_format"),
    )


class PackArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size rows k batch"),
        ("weight", Operand),
        ("format", Format),
        *fields(c_int32, "keep_blocks reserved"),
        *fields(c_void_p, "data scale worst_error stream"),
    )


class Card(Structure):
    _fields_ = (
        ("size", c_int64),
        *fields(c_int32, "sm_count max_cluster"),
        ("memory_bytes_per_us", c_double),
        ("name", c_char * 256),
    )


class Plan(Structure):
    _fields_ = (
        ("size", c_int64),
        ("kernel", c_char_p),
        *fields(c_int32, "schedule splits raster swizzle"),
        ("workspace_bytes", c_int64),
        ("estimated_us", c_double),
        ("rule", c_char * 64),
        ("reason", c_char * 256),
    )


class Activation(Structure):
    _fields_ = (
        ("kind", c_int32),
        *fields(c_float, "alpha limit up_offset gate_soft_limit up_soft_limit"),
        ("reserved", c_int32 * 2),
    )


class CastTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "row_stride col_stride batch_stride outer_stride"),
        *fields(c_int32, "dtype reserved"),
    )


class CastArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size rows cols batch outer"),
        *fields(c_int32, "op scaling block_rows block_cols"),
        *fields(CastTensor, "x data scale second_data second_scale"),
        *fields(c_void_p, "counts stream"),
        ("activation", Activation),
    )


class RmsNormArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size rows cols batch outer"),
        ("scaling", c_int32),
        ("eps", c_float),
        *fields(CastTensor, "x weight residual data scale"),
        ("stream", c_void_p),
    )


class MoeArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size tokens top_k experts hidden inner"),
        *fields(Operand, "x gate_up down"),
        *fields(c_void_p, "expert_ids weights"),
        *fields(c_int32, "ids_dtype weights_dtype"),
        ("expert_map", c_void_p),
        ("all_experts", c_int64),
        *fields(c_void_p, "gate_up_bias down_bias"),
        *fields(c_int32, "gate_up_bias_dtype down_bias_dtype"),
        ("activation", Activation),
        ("out", Output),
        ("options", Options),
        ("down_kernel", c_char_p),
        *fields(c_int32, "down_splits weights_on_input"),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("stream", c_void_p),
        *fields(Format, "gate_up_format down_format"),
    )


class LayerPlan(Structure):
    _fields_ = (
        ("size", c_int64),
        *fields(c_char_p, "kernel down_kernel"),
        *fields(c_int32, "splits down_splits fuses_activation gathers"),
        *fields(c_int64, "chunk_tokens launches workspace_bytes"),
        ("estimated_us", c_double),
        ("rule", c_char * 64),
        ("reason", c_char * 256),
    )


class RouteArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size tokens top_k experts"),
        ("expert_ids", c_void_p),
        *fields(c_int32, "ids_dtype layout"),
        *fields(c_int64, "alignment capacity"),
        *fields(c_void_p, "groups rows row_tokens stream"),
    )


class CombineArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size tokens top_k cols"),
        ("y", c_void_p),
        *fields(c_int64, "y_rows y_row_stride"),
        *fields(c_void_p, "rows weights"),
        *fields(c_int32, "y_dtype weights_dtype"),
        ("out", Output),
        ("stream", c_void_p),
    )


class BothCasts(Structure):
    _fields_ = (*fields(c_void_p, "data scale transposed_data transposed_scale"),)


class GatherArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size rows cols tokens top_k"),
        *fields(c_void_p, "row_choices x"),
        ("x_row_stride", c_int64),
        *fields(c_int32, "x_dtype reserved"),
        ("out", BothCasts),
        ("stream", c_void_p),
    )


class ActivationGradientArgs(Structure):
    _fields_ = (
        *fields(c_int64, "size rows inner choices"),
        *fields(c_void_p, "row_choices gate_up gradient weights"),
        *fields(c_int32, "weights_dtype reserved"),
        ("activation", Activation),
        *fields(BothCasts, "gate_up_gradient weighted"),
        *fields(c_void_p, "weight_gradients stream"),
    )


def encode_name(kernel: str | None) -> bytes | None:
    return kernel.encode(errors="replace") if kernel else None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_code(dtype: object) -> int:
    """The octile_dtype of a torch dtype or its name."""
    return DTYPE_CODES[dtype_name(dtype)]


@functools.cache
def library() -> CDLL:
    """The loaded library, with the results declared that are not a status."""
    from octile._native import card
    from octile._native.library import load  # CPU tensors never need it

    loaded = load()
    loaded.octile_last_error.restype = c_char_p
    loaded.octile_kernel_count.restype = c_int64
    loaded.octile_kernel_manifest.restype = c_char_p
    loaded.octile_rules_warnings.restype = c_char_p
    if card.cuda_awaits_start():
        described = card.describe_elsewhere(loaded._name, sizeof(Card))
        check(loaded.octile_assume_card(described), loaded)
    if path := os.environ.get("OCTILE_RULES"):  # the library read it too, but could not raise
        check(loaded.octile_load_rules(os.fsencode(path)), loaded, "OCTILE_RULES: ")
    warn_of_ignored_rules(loaded)
    return loaded


def check(status: int, loaded: CDLL | None = None, prefix: str = "") -> None:
    """Raises this thread's last error, unless `status` is success."""
    if status:
        message = (loaded or library()).octile_last_error().decode(errors="replace")
        raise _ERRORS.get(status, LibraryError)(prefix + message)


def warn_of_ignored_rules(loaded: CDLL) -> None:
    for line in loaded.octile_rules_warnings().decode(errors="replace").splitlines():
        warnings.warn(line, RuntimeWarning, stacklevel=3)


def on_stream(args: _Args, stream: int) -> _Args:
    """A copy, since threads may share `args`. It borrows the strings of `args`."""
    copy = type(args).from_buffer_copy(args)
    copy.stream = stream
    return copy


@functools.cache
def _offset(kind: type, path: str) -> int:
    name, _, rest = path.partition(".")
    inner = _offset(dict(vars(kind)["_fields_"])[name], rest) if rest else 0
    return int(getattr(kind, name).offset) + inner


class Template:
    """A filled struct whose pointers change from call to call.

    `fill` returns new bytes, which ctypes passes as the struct's address, so threads can share a
    template. `pointers` are field paths such as "a.data", in the order of the addresses.
    """

    def __init__(self, args: Structure, pointers: Sequence[str]) -> None:
        self._args = args  # owns the strings that the bytes point to
        packed, start, layout = bytes(args), 0, "="
        offsets = sorted((_offset(type(args), path), i) for i, path in enumerate(pointers))
        self.gaps: list[Any] = []  # the bytes around and between the pointers
        order = []
        for offset, i in offsets:
            layout += f"{offset - start}sQ"
            order += [len(self.gaps), len(pointers) + 1 + i]
            self.gaps.append(packed[start:offset])
            start = offset + 8
        self.gaps.append(packed[start:])
        self.arrange = operator.itemgetter(*order, len(pointers))
        self.pack = struct.Struct(f"{layout}{len(packed) - start}s").pack

    def fill(self, addresses: list[int]) -> bytes:
        return self.pack(*self.arrange(self.gaps + addresses))
