"""The tuned GEMM family: one warp-specialized kernel over a menu of tiles."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octile_gen.families.tuned_kernel import Kernel, Memory
from octile_gen.instance import GRANULARITIES, Family, GemmInstance, Pair, Source, spell

_FILES = 4  # compiled side by side
_FEWEST_STAGES = 2


@dataclass(frozen=True)
class Tuned(GemmInstance):
    family = "tuned"

    kernel: Kernel
    resident: int  # CTAs that share an SM's memory

    @property
    def name(self) -> str:
        return (
            f"tuned_{spell(self.tile)}_{self.kernel.form}_{self.a_dtype}"
            f"_c{spell(self.cluster)}_r{self.resident}"
        )

    @property
    def kernel_signature(self) -> str:
        return self.kernel.config

    @cached_property
    def memory(self) -> Memory:
        return self.kernel.memory(self.resident, split=False)

    @cached_property
    def split_memory(self) -> Memory:
        return self.kernel.memory(self.resident, split=True)

    @property
    def granularities(self) -> tuple[Pair, ...]:
        b_rows = {"block": (128,), "column": (1,), "swapped": (1, 128)}[self.kernel.form]
        return tuple(each for each in GRANULARITIES if each[1] in b_rows)

    @property
    def schedules(self) -> tuple[str, ...]:
        # Split-K takes the cluster for itself.
        splits = self.cluster == (1, 1) and self.kernel.can_split
        if splits and self.split_memory.stages >= _FEWEST_STAGES:
            return "data_parallel", "split_k", "stream_k"
        return "data_parallel", "stream_k"

    def serves_alignment(self, elements: int) -> bool:
        """All run at any alignment, but groups padded to 16 or more want tiles that fit them."""
        return elements < 16 or elements % min(self.tile[0], 64) == 0

    def rejection(self) -> str | None:
        if reason := self.kernel.rejection():
            return reason
        if self.memory.stages < _FEWEST_STAGES:
            return f"fewer than {_FEWEST_STAGES} stages fit in shared memory"
        if self.tile[0] % (8 * self.cluster[1]) or self.tile[1] % (8 * self.cluster[0]):
            return "a CTA's share of a multicast tile must be a multiple of 8 rows"
        return None

    def manifest(self) -> dict[str, Any]:
        own = {"form": self.kernel.form, "resident": self.resident, "stages": self.memory.stages}
        return super().manifest() | own


@dataclass(frozen=True)
class Offer:
    """A kernel, and the ways to launch it: without a cluster at each of `residents`, and in each of
    `clusters` with an SM to each CTA."""

    form: str
    tile: Pair
    residents: tuple[int, ...] = (1,)
    clusters: tuple[Pair, ...] = ()
    a_dtype: str = "e4m3"

    def instances(self) -> Iterator[Tuned]:
        kernel = Kernel(self.tile, self.form, self.a_dtype, max(self.residents, default=1))
        launches = [((1, 1), resident) for resident in self.residents]
        launches += [(cluster, 1) for cluster in self.clusters]
        for cluster, resident in launches:
            yield Tuned(self.tile, cluster, self.a_dtype, kernel, resident)


_SHARE_A, _SHARE_B, _SHARE_EITHER = ((1, 2),), ((2, 1),), ((1, 2), (2, 1))

# Each instance here, but for the e5m2 twins, was the fastest on some measured shape. A tile stands
# twice where a kernel with an SM to itself has the registers to overlap its products.
MENU = (
    Offer("block", (256, 128), clusters=_SHARE_A),
    Offer("block", (192, 128), clusters=_SHARE_EITHER),
    Offer("block", (192, 96), clusters=_SHARE_A),
    Offer("block", (192, 80)),
    Offer("block", (128, 192), clusters=_SHARE_EITHER),
    Offer("block", (128, 160), clusters=_SHARE_B),
    Offer("block", (128, 128), clusters=_SHARE_EITHER),
    Offer("block", (128, 96), clusters=_SHARE_A),
    Offer("block", (128, 80), clusters=_SHARE_A),
    Offer("block", (128, 64), clusters=_SHARE_EITHER),
    Offer("block", (128, 48), (1, 2)),
    Offer("block", (128, 32), (1, 2), _SHARE_A),
    Offer("block", (64, 128), (1, 2), _SHARE_B),
    Offer("block", (64, 112), (2,)),
    Offer("block", (64, 96), (1, 2), _SHARE_B),
    Offer("block", (64, 80), clusters=_SHARE_B),
    Offer("block", (64, 64), (2, 3)),
    Offer("block", (64, 64), clusters=_SHARE_B),
    Offer("block", (64, 48), (2, 3)),
    Offer("block", (64, 32), (1, 2, 3)),
    Offer("block", (64, 16), (2, 3)),
    Offer("column", (192, 128), clusters=_SHARE_A),
    Offer("column", (128, 128), clusters=_SHARE_A),
    Offer("column", (128, 64)),
    Offer("column", (64, 128), (2,)),
    Offer("column", (64, 64), (2,)),
    Offer("swapped", (8, 64), (2, 3, 4)),
    Offer("swapped", (16, 64), (2, 3, 4)),
    Offer("swapped", (32, 64), (2, 3)),
    Offer("block", (192, 128), (), _SHARE_A, "e5m2"),
    Offer("block", (128, 128), a_dtype="e5m2"),
    Offer("block", (64, 64), (2,), a_dtype="e5m2"),
    Offer("column", (192, 128), (), _SHARE_A, "e5m2"),
    Offer("column", (128, 128), a_dtype="e5m2"),
    Offer("swapped", (16, 64), (3,), a_dtype="e5m2"),
)

# Between them they run every problem, so a build for some shapes keeps them for all others.
FALLBACKS = tuple(
    f"tuned_128x128_{form}_{dtype}_c1x1_r1"
    for form in ("block", "column")
    for dtype in ("e4m3", "e5m2")
)


def _full_menu() -> Iterator[Offer]:
    """The default menu, and a grid of further tiles in every cluster."""
    yield from MENU
    taken = {(offer.form, offer.tile) for offer in MENU}
    tiles = itertools.product((64, 128, 192, 256), range(32, 257, 32))
    for tile, form in itertools.product(tiles, ("block", "column")):
        if (form, tile) not in taken:
            yield Offer(form, tile, clusters=_SHARE_EITHER)


def candidates(profile: str) -> Iterator[Tuned]:
    for offer in _full_menu() if profile == "full" else MENU:
        yield from offer.instances()


def sources(chosen: Sequence[Tuned]) -> Iterator[Source]:
    kernels = list(dict.fromkeys(each.kernel for each in chosen))
    flags = ("-Xptxas=--register-usage-level=10",)
    for part in range(min(_FILES, len(kernels))):
        instances = [each for each in chosen if each.kernel in kernels[part::_FILES]]
        yield Source(f"tuned_{part}.cu", "tuned.cu.j2", instances, nvcc_flags=flags)


FAMILY = Family("tuned", candidates, sources)
