"""octile.h in ctypes. Nothing here needs PyTorch."""

import functools
import operator
import os
import struct
import warnings
from collections.abc import Sequence
from ctypes import CDLL, Structure, c_char, c_char_p, c_double, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any, TypeVar

from octile.errors import ArgumentError, CudaError, LibraryError, UnsupportedError

DTYPE_CODES = {
    "bfloat16": 0,
    "float16": 1,
    "float32": 2,
    "float8_e4m3fn": 3,
    "float8_e5m2": 4,
    "float8_e8m0fnu": 5,
}
SCHEDULE_CODES = {None: 0, "data_parallel": 1, "split_k": 2, "stream_k": 3}
RASTER_CODES = {None: 0, "heuristic": 0, "along_m": 1, "along_n": 2}
SWITCH_CODES = {None: 0, True: 1, False: 2}
SCALING_CODES = {None: 0, "amax": 1, "pow2": 2, "rceil": 3, "floor": 4, "ceil": 5, "even": 6}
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
    )


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_code(dtype: object) -> int:
    """The octile_dtype of a torch dtype or its name."""
    return DTYPE_CODES[dtype_name(dtype)]


@functools.cache
def library() -> CDLL:
    """The loaded library, with the results declared that are not a status."""
    from octile._native.library import load  # CPU tensors never need it

    loaded = load()
    loaded.octile_last_error.restype = c_char_p
    loaded.octile_kernel_count.restype = c_int64
    loaded.octile_kernel_manifest.restype = c_char_p
    loaded.octile_rules_warnings.restype = c_char_p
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


def _offset(kind: type, path: str) -> int:
    name, _, rest = path.partition(".")
    inner = _offset(dict(vars(kind)["_fields_"])[name], rest) if rest else 0
    return int(getattr(kind, name).offset) + inner


class Template:
    """A filled struct whose pointers change from call to call.

    `fill` returns new bytes, which ctypes passes as the struct's address, so threads can share a
    template. `pointers` are paths to fields of 8 bytes, such as "a.data", in the order of the
    addresses. Further addresses are ignored.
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
