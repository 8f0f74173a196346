"""The enums and limits of octile.h. A member's code is its position in its table."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

Pair = tuple[int, int]
_Name = TypeVar("_Name")


class DType(NamedTuple):
    constant: str  # in octile.h
    bits: int
    # Only for the types that casts round to.
    largest: float = 0
    mantissa_bits: int = 0


# By PyTorch's names.
DTYPES = {
    "bfloat16": DType("OCTILE_BFLOAT16", 16),
    "float16": DType("OCTILE_FLOAT16", 16),
    "float32": DType("OCTILE_FLOAT32", 32),
    "float8_e4m3fn": DType("OCTILE_E4M3", 8, 448, 3),
    "float8_e5m2": DType("OCTILE_E5M2", 8, 57344, 2),
    "float8_e8m0fnu": DType("OCTILE_E8M0", 8),
    "int32": DType("OCTILE_INT32", 32),
    "int64": DType("OCTILE_INT64", 64),
    "float4_e2m1fn_x2": DType("OCTILE_E2M1", 4, 6, 1),
    "uint4": DType("OCTILE_UINT4", 4),
}
FLOAT_DTYPES = ("bfloat16", "float16", "float32")  # of uncast inputs and of outputs
SCALE_TYPES = ("float32", "bfloat16", "float16", "float8_e8m0fnu", "float8_e4m3fn")
LAYOUTS = ("dense", "offsets", "indices", "masked", "k_grouped")
RASTERS = ("heuristic", "along_m", "along_n")
CAST_OPS = ("quantize", "quantize_both", "silu_mul_quantize", "dequantize", "normalize")
SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
# These two start at 1, since 0 leaves the choice to the library.
SCHEDULES = ("data_parallel", "split_k", "stream_k")
SCALINGS = ("amax", "pow2", "rceil", "floor", "ceil", "even")

# The rows of a and of b that share a scale.
GRANULARITIES: tuple[Pair, ...] = ((1, 1), (1, 128), (128, 1), (128, 128))

MOST_EXPERTS = 16384
MOST_TOP_K = 1024
MOE_CHUNK_TOKENS = 16384  # an expert layer runs on this many tokens at a time


def codes(names: Iterable[_Name]) -> dict[_Name, int]:
    """Each name's position."""
    return {name: code for code, name in enumerate(names)}


def spell(pair: Pair) -> str:
    """A tile, cluster or granularity as names and flags write it: 128x64."""
    return f"{pair[0]}x{pair[1]}"
