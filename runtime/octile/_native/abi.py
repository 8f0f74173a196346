"""octile.h in ctypes. Nothing here needs PyTorch."""

import functools
import operator
import os
import struct
import warnings
from collections.abc import Sequence
from ctypes import CDLL, Structure, byref, c_char_p, c_int64, sizeof
from enum import IntEnum
from typing import Any, TypeVar

from octile._native.header import read_struct
from octile.errors import ArgumentError, CudaError, LibraryError, UnsupportedError
from octile_gen.catalog import codes as catalog
from octile_gen.catalog.activations import ACTIVATIONS
from octile_gen.catalog.codes import codes

DTYPE_CODES = codes(catalog.DTYPES)
SCALE_TYPE_CODES = codes(catalog.SCALE_TYPES)
SCHEDULE_CODES = codes([None, *catalog.SCHEDULES])
RASTER_CODES: dict[str | None, int] = {None: 0} | codes(catalog.RASTERS)
SCALING_CODES = codes([None, *catalog.SCALINGS])
SCORING_CODES = codes(catalog.SCORINGS)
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


Operand: Any = read_struct("octile_operand")
Format: Any = read_struct("octile_format")
Output: Any = read_struct("octile_output")
Options: Any = read_struct("octile_options")
GemmArgs: Any = read_struct("octile_gemm_args")
Plan: Any = read_struct("octile_plan")
Card: Any = read_struct("octile_card")
PackArgs: Any = read_struct("octile_pack_args")
Activation: Any = read_struct("octile_activation")
CastTensor: Any = read_struct("octile_tensor")
CastArgs: Any = read_struct("octile_cast_args")
RmsNormArgs: Any = read_struct("octile_rms_norm_args")
MoeArgs: Any = read_struct("octile_moe_args")
LayerPlan: Any = read_struct("octile_layer_plan")
SelectExpertsArgs: Any = read_struct("octile_select_experts_args")
RouteArgs: Any = read_struct("octile_route_args")
CombineArgs: Any = read_struct("octile_combine_args")
BothCasts: Any = read_struct("octile_both_casts")
GatherArgs: Any = read_struct("octile_gather_args")
GateUpArgs: Any = read_struct("octile_gate_up_args")
GroupBiasArgs: Any = read_struct("octile_group_bias_args")
DequantizePackedArgs: Any = read_struct("octile_dequantize_packed_args")
TransposeArgs: Any = read_struct("octile_transpose_args")
ActivationGradientArgs: Any = read_struct("octile_activation_gradient_args")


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


def ask(function: str, args: Structure, answer: type[Any]) -> dict[str, Any]:
    """Calls one of the library's planners. Returns the fields of its answer, with text decoded."""
    filled = answer()
    check(getattr(library(), function)(byref(args), byref(filled)))
    fields = {name: getattr(filled, name) for name, _ in answer._fields_[1:]}
    texts = {name: each or b"" for name, each in fields.items() if isinstance(each, bytes | None)}
    return fields | {name: text.decode(errors="replace") for name, text in texts.items()}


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
