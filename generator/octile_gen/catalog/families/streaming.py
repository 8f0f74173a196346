"""The streaming family: a few rows of uncast input, whose 4-bit weights go straight into registers.

Its instances are linears, or whole expert layers of two launches.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octile_gen.catalog.codes import Pair, spell
from octile_gen.catalog.families.base import (
    A_DTYPE_AXIS,
    FORMAT_AXIS,
    NUMBER,
    UNCAST,
    WARPS_AXIS,
    Family,
    GemmInstance,
    LayerInstance,
    Point,
    Source,
    asks_for_uncast,
)
from octile_gen.catalog.formats import FORMATS, FP8, UNCAST_FORMATS, Format

_STRIP_ROWS = 16
_TOKENS = 8  # of a linear's tile
_STEPS = "dense", "gate_up", "down", "dense_gate_up"  # as `streaming::Step`
_DENSE, _GATE_UP, _DOWN, _DENSE_GATE_UP = range(len(_STEPS))


class Kernel(NamedTuple):
    """The constants of a compiled kernel, as `gemm/streaming/kernel.cuh` takes them."""

    step: int
    strips: int
    depth: int  # the chunks of K that a warp has in flight
    warps: int  # those whose registers fit an SM


# By a tile's rows of the weight and the depth: in a linear, and in a layer.
_RESIDENT_WARPS = {(16, 2): (20, 24), (32, 1): (20, 24), (32, 2): (16, 16)}


class Launch(NamedTuple):
    """A kernel, and the most warps that share one of its tiles, which is a run-time value."""

    step: int
    rows: int
    depth: int
    warps: int

    @property
    def kernel(self) -> Kernel:
        resident = _RESIDENT_WARPS[self.rows, self.depth][self.step in (_GATE_UP, _DOWN)]
        return Kernel(self.step, self.rows // _STRIP_ROWS, self.depth, resident)

    @property
    def spec(self) -> str:
        """The template of its kernels' constants, which takes a decoder and an operand's type."""
        return f"streaming_{_STEPS[self.step]}_{self.rows}_d{self.depth}"

    @property
    def operands(self) -> tuple[str, str]:
        """A layer's activations are bfloat16, whatever its input is."""
        return "__nv_bfloat16", "__nv_bfloat16" if self.step == _DOWN else "__half"

    def rejection(self, format: Format) -> str | None:
        if not format.runs_uncast:
            return f"the streaming kernel does not decode {format.name}"
        if (self.rows, self.depth) not in _RESIDENT_WARPS:
            known = ", ".join(f"{rows} rows at depth {depth}" for rows, depth in _RESIDENT_WARPS)
            return f"a streaming tile has {_TOKENS} tokens, and {known}"
        if self.warps > self.kernel.warps:
            return f"the registers of more than {self.kernel.warps} such warps don't fit an SM"
        return None


# A tile's rows of the weight, the depth, and the most warps that share it.
MENU = (
    *((16, 2, warps) for warps in (2, 4, 6, 8, 12, 16)),
    *((32, 1, warps) for warps in (3, 4, 10)),
    *((32, 2, warps) for warps in (8, 16)),
)
# The rows and the warps of a layer's first launch, and those of its possible second launches.
LAYER_MENU = {
    (16, 4): ((16, 12), (16, 24), (32, 8)),
    (16, 12): ((16, 12), (16, 24), (32, 8), (32, 16)),
    (32, 2): ((16, 12), (16, 24), (32, 8)),
    (32, 4): ((16, 12), (16, 24), (32, 8), (32, 16)),
    (32, 8): ((16, 24), (32, 8)),
}


@dataclass(frozen=True)
class Streaming(GemmInstance):
    family = "streaming"
    variant_type = "LinearVariant"
    takes_uncast = True

    depth: int
    warps: int

    @property
    def name(self) -> str:
        return f"streaming_{spell(self.tile)}_d{self.depth}_w{self.warps}{self.format.suffix}"

    @property
    def launches(self) -> tuple[Launch, ...]:
        """It runs the second in place of the first if the call has an activation."""
        rows = self.tile[1] if self.tile[0] == _TOKENS else 0
        return tuple(Launch(s, rows, self.depth, self.warps) for s in (_DENSE, _DENSE_GATE_UP))

    @property
    def kernel_signature(self) -> str:
        return f"{self.launches[0].spec}<"

    def rejection(self) -> str | None:
        return self.launches[0].rejection(self.format)

    def manifest(self) -> dict[str, Any]:
        own = {"depth": self.depth, "warps": self.warps, "format": self.format.name}
        return super().manifest() | own


@dataclass(frozen=True)
class StreamingLayer(LayerInstance):
    family = "streaming"
    variant_type = "LayerVariant"
    takes_uncast = True

    gate_up: Pair  # a tile's rows of the weight, and the most warps that share it
    down: Pair
    format: Format

    @property
    def name(self) -> str:
        steps = (f"n{rows}_w{warps}" for rows, warps in (self.gate_up, self.down))
        return f"streaming_moe_{'_'.join(steps)}{self.format.suffix}"

    @property
    def launches(self) -> tuple[Launch, Launch]:
        """The first has long rows, and more warps on an SM serve it better than more depth."""
        rows, warps = self.gate_up
        first = Launch(_GATE_UP, rows, 2 if rows == _STRIP_ROWS else 1, warps)
        return first, Launch(_DOWN, self.down[0], 2, self.down[1])

    @property
    def kernel_signature(self) -> str:
        return f"{self.launches[0].spec}<"

    def rejection(self) -> str | None:
        return next(filter(None, (each.rejection(self.format) for each in self.launches)), None)

    def manifest(self) -> dict[str, Any]:
        own = {"gate_up": self.gate_up, "down": self.down, "format": self.format.name}
        return super().manifest() | own


AnyStreaming = Streaming | StreamingLayer


def _instance_at(tile: Pair, depth: int, warps: int, format: str) -> Streaming:
    return Streaming(tile, (1, 1), UNCAST, depth, warps, format=FORMATS[format])


def candidates(profile: str) -> Iterator[AnyStreaming]:
    for format in UNCAST_FORMATS:
        for rows, depth, warps in MENU:
            yield _instance_at((_TOKENS, rows), depth, warps, format)
        for first, seconds in LAYER_MENU.items():
            yield from (StreamingLayer(first, second, FORMATS[format]) for second in seconds)


def construct(point: Point, granularity: Pair) -> Iterator[Streaming]:
    if asks_for_uncast(point) and point.get("a_dtype", UNCAST) == UNCAST:
        for warps in (point["warps"],) if "warps" in point else (4, 8, 16):
            yield _instance_at(point["tile"], 2, warps, point.get("format", FP8.name))


def from_name(name: str) -> AnyStreaming | None:
    linear, layer = f"{NUMBER}x{NUMBER}_d{NUMBER}_w{NUMBER}", f"moe{f'_n{NUMBER}_w{NUMBER}' * 2}"
    if not (match := re.fullmatch(f"streaming_(?:{linear}|{layer})_({'|'.join(FORMATS)})", name)):
        return None
    *numbers, format = match.groups()
    a, b, c, d = map(int, filter(None, numbers))
    if match[1]:
        return _instance_at((a, b), c, d, format)
    return StreamingLayer((a, b), (c, d), FORMATS[format])


def sources(instances: Sequence[AnyStreaming]) -> Iterator[Source]:
    for index, format in enumerate(FORMATS.values()):
        if own := [each for each in instances if each.format == format]:
            context = {"format": format, "format_index": index}
            yield Source(f"streaming_{format.name}.cu", "streaming.cu.j2", own, context)


AXES = (A_DTYPE_AXIS, WARPS_AXIS, FORMAT_AXIS)
FAMILY: Family[AnyStreaming] = Family(
    "streaming", candidates, sources, axes=AXES, construct=construct, from_name=from_name
)
