"""The streaming family: a few rows of uncast input, whose 4-bit weights go straight into registers.

Its instances are GEMMs, for linears and sorted experts, or whole expert layers. Both kinds
 launch the same compiled kernels.
"""

import itertools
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
_LAYER_TOKENS = 8  # a layer's tiles hold one token, so it takes the narrowest kernels


class Kernel(NamedTuple):
    """The constants of a compiled kernel, as `gemm/streaming/kernel.cuh` takes them."""

    tokens: int
    strips: int
    depth: int  # the chunks of K that a warp has in flight
    warps: int  # those whose registers fit an SM


KERNELS = {
    (each.tokens, each.strips * _STRIP_ROWS): each
    for each in (Kernel(8, 1, 2, 24), Kernel(8, 2, 2, 16), Kernel(16, 2, 1, 16))
}

# A tile's tokens and rows of the weight, and the most warps that share it.
MENU = tuple(itertools.product(KERNELS, (2, 4, 8, 16)))
LAYER_MENU = tuple(itertools.product((16, 32), (4, 8, 16)))


@dataclass(frozen=True)
class Streaming(GemmInstance):
    family = "streaming"
    takes_uncast = True

    warps: int  # the most that share K; a run-time value

    @property
    def name(self) -> str:
        return f"streaming_{spell(self.tile)}_w{self.warps}{self.format.suffix}"

    @property
    def kernel(self) -> Kernel:
        return KERNELS[self.tile]

    @property
    def spec(self) -> str:
        """The template of its kernels' constants, which takes a decoder and an operand's type."""
        return f"streaming_{spell(self.tile)}"

    @property
    def kernel_signature(self) -> str:
        return f"{self.spec}<"

    def rejection(self) -> str | None:
        if not self.format.runs_uncast:
            return f"the streaming kernel does not decode {self.format.name}"
        if self.tile not in KERNELS:
            return f"a streaming tile is one of {', '.join(map(spell, KERNELS))}"
        if self.warps > self.kernel.warps:
            return f"the registers of more than {self.kernel.warps} such warps don't fit an SM"
        return None

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {"warps": self.warps, "format": self.format.name}


@dataclass(frozen=True)
class StreamingLayer(LayerInstance):
    family = "streaming"
    variant_type = "LayerVariant"
    takes_uncast = True

    linear: Streaming  # each of its two launches has this one's tile and warps

    @property
    def format(self) -> Format:
        return self.linear.format

    @property
    def name(self) -> str:
        return f"streaming_moe_n{self.linear.tile[1]}_w{self.linear.warps}{self.format.suffix}"

    @property
    def kernel_signature(self) -> str:
        return self.linear.kernel_signature

    def rejection(self) -> str | None:
        return self.linear.rejection()

    def manifest(self) -> dict[str, Any]:
        own = {"rows": self.linear.tile[1], "warps": self.linear.warps, "format": self.format.name}
        return super().manifest() | own


AnyStreaming = Streaming | StreamingLayer


def _instance_at(tile: Pair, warps: int, format: str) -> Streaming:
    return Streaming(tile, (1, 1), UNCAST, warps, format=FORMATS[format])


def _layer_at(rows: int, warps: int, format: str) -> StreamingLayer:
    return StreamingLayer(_instance_at((_LAYER_TOKENS, rows), warps, format))


def candidates(profile: str) -> Iterator[AnyStreaming]:
    for format in UNCAST_FORMATS:
        yield from (_instance_at(tile, warps, format) for tile, warps in MENU)
        yield from (_layer_at(rows, warps, format) for rows, warps in LAYER_MENU)


def construct(point: Point, granularity: Pair) -> Iterator[Streaming]:
    if asks_for_uncast(point) and point.get("a_dtype", UNCAST) == UNCAST:
        for warps in (point["warps"],) if "warps" in point else (4, 8, 16):
            yield _instance_at(point["tile"], warps, point.get("format", FP8.name))


def from_name(name: str) -> AnyStreaming | None:
    pattern = f"streaming_(?:moe_n|{NUMBER}x){NUMBER}_w{NUMBER}_({'|'.join(FORMATS)})"
    if not (match := re.fullmatch(pattern, name)):
        return None
    tokens, rows, warps, format = match.groups()
    if tokens is None:
        return _layer_at(int(rows), int(warps), format)
    return _instance_at((int(tokens), int(rows)), int(warps), format)


def sources(instances: Sequence[AnyStreaming]) -> Iterator[Source]:
    for index, format in enumerate(FORMATS.values()):
        if own := [each for each in instances if each.format == format]:
            linears = [each if isinstance(each, Streaming) else each.linear for each in own]
            context = {"linears": linears, "format": format, "format_index": index}
            yield Source(f"streaming_{format.name}.cu", "streaming.cu.j2", own, context)


AXES = (A_DTYPE_AXIS, WARPS_AXIS, FORMAT_AXIS)
FAMILY: Family[AnyStreaming] = Family(
    "streaming", candidates, sources, axes=AXES, construct=construct, from_name=from_name
)
