"""The collective family: CUTLASS's stock blockwise GEMM, the baseline and the cross-check."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from octile_gen.catalog.codes import GRANULARITIES, SCHEDULES, Pair, spell
from octile_gen.catalog.families.base import Family, GemmInstance, Source

TILE_K = 128
TMA_OUT_ALIGNMENT = 8
ACCUMULATOR_REGISTERS = 192  # of a thread's 232, leaving room for scales and addresses
INSTANCES_PER_FILE = 2  # they share the cost of the headers; more would pass 3 GB of memory

# The full profile changes the default instance along one axis at a time.
VARIATIONS: tuple[dict[str, Any], ...] = (
    {"tile": (128, 64)},
    {"tile": (256, 128)},
    {"tile": (64, 128)},
    {"tile": (64, 128), "pingpong": True},
    {"cluster": (1, 1)},
    {"cluster": (2, 1)},
    {"out_alignment": 1},
    {"scale_alignment": 1},
)


@dataclass(frozen=True)
class Collective(GemmInstance):
    family = "collective"
    variant_type = "Kernel"

    granularity: Pair
    out_alignment: int  # 8 stores by TMA, 1 straight from registers
    scale_alignment: int  # 4: scales of single rows run along the rows; 1: along K
    pingpong: bool = False

    @property
    def name(self) -> str:
        return (
            f"collective_{spell(self.tile)}x{TILE_K}_c{spell(self.cluster)}"
            f"_g{spell(self.granularity)}_o{self.out_alignment}_s{self.scale_alignment}"
            + ("_pingpong" if self.pingpong else "")
        )

    @property
    def symbol(self) -> str:
        return f"{self.name}_kernel"

    @property
    def granularities(self) -> tuple[Pair, ...]:
        return (self.granularity,)

    @property
    def schedules(self) -> tuple[str, ...]:
        return ("data_parallel",) if self.pingpong else SCHEDULES

    def serves_alignment(self, elements: int) -> bool:
        return elements % self.out_alignment == 0 and elements % self.scale_alignment == 0

    def rejection(self) -> str | None:
        tile_m, tile_n = self.tile
        if tile_m < 128 and not self.pingpong:
            return "the cooperative kernel needs 128 rows, 64 for each math warpgroup"
        if tile_m % self.granularity[0] or tile_n % self.granularity[1]:
            return f"a {spell(self.tile)} tile holds no whole {spell(self.granularity)} scale block"
        registers = 2 * tile_m * tile_n // (128 if self.pingpong else 256)
        if registers > ACCUMULATOR_REGISTERS:
            return f"the accumulator and its unscaled copy need {registers} registers a thread"
        return None

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {
            "out_alignment": self.out_alignment,
            "scale_alignment": self.scale_alignment,
            "pingpong": self.pingpong,
        }


def candidates(profile: str) -> Iterator[Collective]:
    defaults = [
        Collective((128, 128), (1, 2), "e4m3", blocks, TMA_OUT_ALIGNMENT, 4 if 1 in blocks else 1)
        for blocks in GRANULARITIES
    ]
    yield from defaults
    if profile == "full":
        varied = (replace(default, **change) for change in VARIATIONS for default in defaults)
        yield from (instance for instance in varied if instance not in defaults)


def from_name(name: str) -> Collective | None:
    """Any combination of the values that the full profile varies."""
    pattern = (
        f"collective_(64|128|256)x(64|128)x{TILE_K}_c([12])x([12])_g(1|128)x(1|128)"
        "_o([18])_s([14])(_pingpong)?"
    )
    if not (match := re.fullmatch(pattern, name)):
        return None
    m, n, cluster_m, cluster_n, a_rows, b_rows, out, scale = map(int, match.groups()[:-1])
    cluster, granularity = (cluster_m, cluster_n), (a_rows, b_rows)
    return Collective((m, n), cluster, "e4m3", granularity, out, scale, bool(match[9]))


def sources(instances: Sequence[Collective]) -> Iterator[Source]:
    for first in range(0, len(instances), INSTANCES_PER_FILE):
        group = instances[first : first + INSTANCES_PER_FILE]
        yield Source(f"collective_{first // INSTANCES_PER_FILE}.cu", "collective.cu.j2", group)


FAMILY = Family("collective", candidates, sources, must_not_spill=False, from_name=from_name)
