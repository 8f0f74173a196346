"""The gemv family: dense GEMMs of a few rows, whose weights go straight into registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from octile_gen.catalog.codes import GRANULARITIES, Pair, spell
from octile_gen.catalog.families.base import Family, GemmInstance, Source


@dataclass(frozen=True)
class Gemv(GemmInstance):
    family = "gemv"

    batch_blocks: int  # K blocks that a warp loads at once
    warps: int  # the most that share K; a run-time value
    format: str

    @property
    def name(self) -> str:
        suffix = "" if self.format == "fp8" else f"_{self.format}"
        return f"gemv_{spell(self.tile)}_b{self.batch_blocks}_w{self.warps}{suffix}"

    @property
    def spec(self) -> str:
        """The struct of its kernel's constants."""
        return f"gemv_{spell(self.tile)}_b{self.batch_blocks}_{self.format}"

    @property
    def kernel_signature(self) -> str:
        return f"{self.spec}>"

    @property
    def constants(self) -> dict[str, int]:
        return {
            "kTokens": self.tile[0],
            "kRows": self.tile[1],
            "kBatchBlocks": self.batch_blocks,
            "kElementBits": 4 if self.format == "mxfp4" else 8,
        }

    @property
    def granularities(self) -> tuple[Pair, ...]:
        return GRANULARITIES

    @property
    def schedules(self) -> tuple[str, ...]:
        return ("data_parallel",)

    def serves_alignment(self, elements: int) -> bool:
        return True

    def manifest(self) -> dict[str, Any]:
        own = {"batch_blocks": self.batch_blocks, "warps": self.warps, "format": self.format}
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


def candidates(profile: str) -> Iterator[Gemv]:
    for tile, batch_blocks, warps, format in MENU:
        yield Gemv(tile, (1, 1), "e4m3", batch_blocks, warps, format)


def sources(instances: Sequence[Gemv]) -> list[Source]:
    return [Source("gemv.cu", "gemv.cu.j2", instances)]


FAMILY = Family("gemv", candidates, sources)
