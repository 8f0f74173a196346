"""The gemv family: dense GEMMs of a few rows, whose weights go straight into registers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from octile_gen.catalog.codes import Pair, spell
from octile_gen.catalog.families.base import (
    FORMAT_AXIS,
    NUMBER,
    WARPS_AXIS,
    Axis,
    Family,
    GemmInstance,
    Point,
    Source,
)
from octile_gen.catalog.formats import FORMATS, FP8

_MOST_WARPS = 16
_MOST_BATCH_BLOCKS = 4
_DATA_REGISTERS = 104  # of a thread's 128, which leaves some for decoding


@dataclass(frozen=True)
class Gemv(GemmInstance):
    family = "gemv"

    batch_blocks: int  # K blocks that a warp loads at once
    warps: int  # the most that share K; a run-time value

    @property
    def name(self) -> str:
        return f"gemv_{spell(self.tile)}_b{self.batch_blocks}_w{self.warps}{self.format.suffix}"

    @property
    def spec(self) -> str:
        """The struct of its kernel's constants."""
        return f"gemv_{spell(self.tile)}_b{self.batch_blocks}_{self.format.name}"

    @property
    def kernel_signature(self) -> str:
        return f"{self.spec}>"

    @property
    def constants(self) -> dict[str, int]:
        return {"kTokens": self.tile[0], "kRows": self.tile[1], "kBatchBlocks": self.batch_blocks}

    def rejection(self) -> str | None:
        if all(format != self.format.name for *_, format in MENU):
            return f"the gemv kernel does not decode {self.format.name}"
        if self.tile[0] not in (8, 16, 24, 32) or self.tile[1] not in (16, 32):
            return "a gemv tile has an M of 8, 16, 24 or 32, and an N of 16 or 32"
        if self.warps > _MOST_WARPS or self.batch_blocks > _MOST_BATCH_BLOCKS:
            return f"at most {_MOST_WARPS} warps each load at most {_MOST_BATCH_BLOCKS} K blocks"
        if self._registers > _DATA_REGISTERS:
            return f"a thread's batch takes {self._registers} registers, of {_DATA_REGISTERS}"
        return None

    @property
    def _registers(self) -> int:
        """Those that hold a batch with its scales, the accumulators, and the addresses."""
        groups, rows = self.tile[0] // 8, self.tile[1] // 8
        block = rows * (self.format.element_bits + 1) + groups * 10
        return self.batch_blocks * block + 2 * rows * groups + 4 * rows + 6 * groups

    def manifest(self) -> dict[str, Any]:
        own = {"batch_blocks": self.batch_blocks, "warps": self.warps, "format": self.format.name}
        return super().manifest() | own


# The tile, the blocks of a batch, the warps and b's format. With over 8 rows of FP8 the
# tuned instances won almost everywhere.
MENU = (
    ((8, 16), 1, 4, "fp8"),
    ((8, 16), 1, 8, "fp8"),
    ((8, 16), 2, 16, "fp8"),
    ((8, 16), 1, 4, "mxfp4"),
    ((8, 16), 1, 8, "mxfp4"),
    ((8, 16), 1, 16, "mxfp4"),
    ((8, 16), 2, 16, "mxfp4"),
    ((16, 16), 1, 4, "mxfp4"),
    ((16, 16), 1, 16, "mxfp4"),
)


AXES = (
    Axis("batch_blocks", range(1, _MOST_BATCH_BLOCKS + 1), "K blocks that a gemv warp loads"),
    WARPS_AXIS,
    FORMAT_AXIS,
)


def _instance_at(tile: Pair, batch_blocks: int, warps: int, format: str) -> Gemv:
    return Gemv(tile, (1, 1), "e4m3", batch_blocks, warps, format=FORMATS[format])


def candidates(profile: str) -> Iterator[Gemv]:
    return (_instance_at(*line) for line in MENU)


def construct(point: Point, granularity: Pair) -> Iterator[Gemv]:
    format = point.get("format", FP8.name)
    # The warps are a run-time value, so more choices of them take no longer to compile.
    for warps in (point["warps"],) if "warps" in point else (4, 8, 16):
        yield _instance_at(point["tile"], point.get("batch_blocks", 1), warps, format)


def from_name(name: str) -> Gemv | None:
    pattern = f"gemv_{NUMBER}x{NUMBER}_b{NUMBER}_w{NUMBER}(?:_({'|'.join(FORMATS)}))?"
    if not (match := re.fullmatch(pattern, name)):
        return None
    m, n, batch_blocks, warps = map(int, match.groups()[:4])
    return _instance_at((m, n), batch_blocks, warps, match[5] or FP8.name)


def sources(instances: Sequence[Gemv]) -> list[Source]:
    return [Source("gemv.cu", "gemv.cu.j2", instances)]


FAMILY = Family("gemv", candidates, sources, axes=AXES, construct=construct, from_name=from_name)
