"""The mixed family: WGMMA on 4-bit weights that are decoded in registers, for any number of rows.

An instance serves linears and both GEMMs of an expert layer. Its tile is a run-time value, so the
instances of a format and an operand type share a few compiled kernels.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octile_gen.catalog.codes import Pair, spell
from octile_gen.catalog.families.base import (
    A_DTYPE_AXIS,
    CTAS_AXIS,
    FORMAT_AXIS,
    NUMBER,
    UNCAST,
    Family,
    GemmInstance,
    Point,
    Source,
    asks_for_uncast,
)
from octile_gen.catalog.formats import FORMATS, FP8, UNCAST_FORMATS

_STRIP_ROWS = 64
_SM_REGISTERS = 65536
# The C++ types of the kernels that an instance runs on bfloat16 and on float16 input.
_OPERANDS = {UNCAST: ("__nv_bfloat16", "__half"), "e4m3": ("__nv_fp8_e4m3", "__nv_fp8_e4m3")}


class Kernel(NamedTuple):
    """The constants of a compiled kernel, as `gemm/mixed/kernel.cuh` takes them."""

    warpgroups: int  # the most that multiply
    strips: int  # of 64 rows of the weight, in each of those
    tokens: int  # the widest product
    first_width: int  # the narrowest
    width_step: int  # widths double until they reach this, and then grow by it
    mma_tokens: int  # the widest that mma.sync multiplies; WGMMA takes the others
    loader_warps: int
    registers: int  # of a thread at the launch; then the loaders hand some to the math warps
    math_registers: int
    loader_registers: int
    batch: int  # WGMMAs that are issued together
    pending: int  # batches that may still run while the next is decoded
    carry_registers: int = 0  # for e4m3: those that hold the sums of earlier runs of K

    @property
    def widths(self) -> list[int]:
        widths = [self.first_width]
        while widths[-1] < self.tokens:
            widths.append(widths[-1] + min(widths[-1], self.width_step))
        return widths

    def reach(self) -> str:
        rows = self.strips * _STRIP_ROWS
        return f"an M in {self.widths} and an N of up to {self.warpgroups} times {rows}"

    def runs(self, tile: Pair, ctas_per_sm: int) -> bool:
        warpgroups, rest = divmod(tile[1], self.strips * _STRIP_ROWS)
        threads = 128 * warpgroups + 32 * self.loader_warps
        return (
            not rest
            and warpgroups <= self.warpgroups
            and tile[0] in self.widths
            and -(-ctas_per_sm * threads // 128) * 128 * self.registers <= _SM_REGISTERS
        )


_FOUR_WARPGROUPS = Kernel(4, 1, 128, 64, 32, 0, 4, 96, 112, 32, 4, 0)
# By what they multiply. An instance takes the first that can run it.
KERNELS = {
    UNCAST: (
        Kernel(2, 2, 16, 8, 16, 16, 2, 96, 96, 96, 8, 0),
        Kernel(4, 1, 32, 8, 16, 8, 2, 80, 80, 80, 8, 0),
        Kernel(3, 1, 128, 64, 32, 0, 4, 128, 152, 56, 2, 1),
        _FOUR_WARPGROUPS,
    ),
    "e4m3": (Kernel(2, 1, 256, 128, 64, 0, 4, 168, 232, 40, 4, 1, 32), _FOUR_WARPGROUPS),
}

# A tile's tokens and rows of the weight, and the CTAs that share an SM.
MENU = {
    UNCAST: (
        ((16, 64), 4),
        ((16, 128), 3),
        *(((tokens, 256), 2) for tokens in (8, 16)),
        ((16, 192), 1),
        ((32, 64), 3),
        ((32, 128), 2),
        ((32, 192), 1),
        ((32, 256), 1),
        *((tile, 1) for tile in itertools.product((64, 128), (64, 128, 192, 256))),
        ((96, 256), 1),
    ),
    "e4m3": (
        *((tile, 1) for tile in itertools.product((64, 128), (128, 192))),
        ((128, 256), 1),
        ((192, 128), 1),
        ((256, 128), 1),
    ),
}


@dataclass(frozen=True)
class Mixed(GemmInstance):
    family = "mixed"
    takes_uncast = True

    ctas_per_sm: int

    @property
    def name(self) -> str:
        return f"mixed_{spell(self.tile)}_{self.a_dtype}_r{self.ctas_per_sm}{self.format.suffix}"

    @property
    def kernel(self) -> Kernel:
        return next(
            each for each in KERNELS[self.a_dtype] if each.runs(self.tile, self.ctas_per_sm)
        )

    @property
    def spec(self) -> str:
        """The template of its kernels' constants, which takes a decoder and an operand's type."""
        return f"mixed_{self.a_dtype}_{KERNELS[self.a_dtype].index(self.kernel)}"

    @property
    def operands(self) -> tuple[str, str]:
        return _OPERANDS[self.a_dtype]

    @property
    def kernel_signature(self) -> str:
        return f"{self.spec}<"

    @property
    def schedules(self) -> tuple[str, ...]:
        return "data_parallel", "split_k"

    def rejection(self) -> str | None:
        if not self.format.runs_uncast:
            return f"the mixed kernel does not decode {self.format.name}"
        if self.a_dtype not in _OPERANDS:
            return "the mixed kernel multiplies uncast input, or casts it to e4m3"
        kernels = KERNELS[self.a_dtype]
        if not any(each.runs(self.tile, 1) for each in kernels):
            return f"a mixed tile has {'; or '.join(each.reach() for each in kernels)}"
        if not any(each.runs(self.tile, self.ctas_per_sm) for each in kernels):
            return f"the registers of {self.ctas_per_sm} such CTAs don't fit an SM"
        return None

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"ctas_per_sm": self.ctas_per_sm, "format": self.format.name}


def _instance_at(tile: Pair, a_dtype: str, ctas_per_sm: int, format: str) -> Mixed:
    return Mixed(tile, (1, 1), a_dtype, ctas_per_sm, format=FORMATS[format])


def candidates(profile: str) -> Iterator[Mixed]:
    for format, (a_dtype, menu) in itertools.product(UNCAST_FORMATS, MENU.items()):
        yield from (_instance_at(tile, a_dtype, ctas, format) for tile, ctas in menu)


def construct(point: Point, granularity: Pair) -> Iterator[Mixed]:
    if asks_for_uncast(point):
        format, ctas = point.get("format", FP8.name), point.get("ctas_per_sm", 1)
        for a_dtype in (point["a_dtype"],) if "a_dtype" in point else _OPERANDS:
            yield _instance_at(point["tile"], a_dtype, ctas, format)


def from_name(name: str) -> Mixed | None:
    pattern = f"mixed_{NUMBER}x{NUMBER}_({'|'.join(_OPERANDS)})_r{NUMBER}_({'|'.join(FORMATS)})"
    if not (match := re.fullmatch(pattern, name)):
        return None
    return _instance_at((int(match[1]), int(match[2])), match[3], int(match[4]), match[5])


def sources(instances: Sequence[Mixed]) -> Iterator[Source]:
    for format in UNCAST_FORMATS:
        for a_dtype in _OPERANDS:
            if own := [i for i in instances if (i.format.name, i.a_dtype) == (format, a_dtype)]:
                yield Source(f"mixed_{format}_{a_dtype}.cu", "mixed.cu.j2", own)


AXES = (A_DTYPE_AXIS, CTAS_AXIS, FORMAT_AXIS)
FAMILY = Family("mixed", candidates, sources, axes=AXES, construct=construct, from_name=from_name)
