"""The tuned GEMM family: one warp-specialized kernel over a menu of tiles, or any other."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from octile_gen.catalog.codes import GRANULARITIES, Pair, spell
from octile_gen.catalog.epilogues import EPILOGUES, PLAIN
from octile_gen.catalog.families.base import (
    A_DTYPE_AXIS,
    CTAS_AXIS,
    FORMAT_AXIS,
    NUMBER,
    Axis,
    Family,
    GemmInstance,
    Point,
    Source,
)
from octile_gen.catalog.families.tuned_kernel import Kernel, Memory
from octile_gen.catalog.formats import FORMATS, FP8

FORMS = ("block", "column", "swapped")
A_DTYPES = ("e4m3", "e5m2")
LOADERS = ("tma", "gather")
CLUSTERS: tuple[Pair, ...] = ((1, 1), (1, 2), (2, 1), (2, 2))  # only pairs of CTAs share a load

_FILES = 4  # compiled side by side
_FEWEST_STAGES = 2


@dataclass(frozen=True)
class Tuned(GemmInstance):
    family = "tuned"

    form: str
    ctas_per_sm: int  # CTAs that share an SM's memory
    most_ctas_per_sm: int  # those that its kernel was compiled for

    @cached_property
    def kernel(self) -> Kernel:
        """Instances that differ only in how they are launched share it."""
        policies = self.epilogue, self.gathers, self.format
        return Kernel(self.tile, self.form, self.a_dtype, self.most_ctas_per_sm, *policies)

    @property
    def name(self) -> str:
        return (
            f"tuned_{spell(self.tile)}_{self.form}_{self.a_dtype}"
            f"_c{spell(self.cluster)}_r{self.ctas_per_sm}{self.kernel.policy_suffix}"
        )

    @property
    def kernel_signature(self) -> str:
        return f"{self.kernel.symbol}>"

    @property
    def budget(self) -> dict[str, int]:
        """The C++ constants that divide a CTA's shared memory."""
        split = self.split_memory if "split_k" in self.schedules else Memory(0, 0, 0)
        return {
            "kCtasPerSm": self.ctas_per_sm,
            "kStages": self.memory.stages,
            "kStagingBytes": self.memory.staging_bytes,
            "kSharedBytes": self.memory.shared_bytes,
            "kSplitStages": split.stages,
            "kSplitStagingBytes": split.staging_bytes,
            "kSplitSharedBytes": split.shared_bytes,
        }

    @cached_property
    def memory(self) -> Memory:
        return self.kernel.memory(self.ctas_per_sm, split=False)

    @cached_property
    def split_memory(self) -> Memory:
        return self.kernel.memory(self.ctas_per_sm, split=True)

    @property
    def granularities(self) -> tuple[Pair, ...]:
        if self.only_in_layers:
            return ((1, 128),)
        b_rows = {"block": (128,), "column": (1,), "swapped": (1, 128)}[self.form]
        return tuple(each for each in GRANULARITIES if each[1] in b_rows)

    @property
    def schedules(self) -> tuple[str, ...]:
        if self.only_in_layers:
            return ("data_parallel",)
        # Split-K takes the cluster for itself.
        splits = self.cluster == (1, 1) and self.kernel.can_split
        if splits and self.split_memory.stages >= _FEWEST_STAGES:
            return "data_parallel", "split_k", "stream_k"
        return "data_parallel", "stream_k"

    @property
    def recommended_for_layers(self) -> bool:
        return self.name in FOR_LAYERS

    def serves_alignment(self, elements: int) -> bool:
        """All run at any alignment, but groups padded to 16 or more want tiles that fit them."""
        rows = self.tile[0]
        return elements < 16 or elements % (rows if rows % 64 else 64) == 0

    def rejection(self) -> str | None:
        if all(spec.format != self.format.name for spec in MENU):
            return f"the tuned kernel does not decode {self.format.name}"
        if self.a_dtype not in A_DTYPES:
            return "the tuned kernel multiplies only FP8"
        if reason := self.kernel.rejection():
            return reason
        if self.memory.stages < _FEWEST_STAGES:
            return f"fewer than {_FEWEST_STAGES} stages fit in a CTA's shared memory"
        if self.cluster not in CLUSTERS:
            return "a cluster has 1 or 2 CTAs along M, and 1 or 2 along N"
        if self.gathers and self.cluster[1] > 1:
            return "gathered rows can't be multicast, so the cluster must have 1 CTA along N"
        if self.tile[0] % (8 * self.cluster[1]) or self.tile[1] % (8 * self.cluster[0]):
            return "a CTA's share of a multicast tile must be a multiple of 8 rows"
        return None

    def manifest(self) -> dict[str, Any]:
        return super().manifest() | {
            "form": self.form,
            "ctas_per_sm": self.ctas_per_sm,
            "stages": self.memory.stages,
            "epilogue": self.epilogue.name,
            "loader": LOADERS[self.gathers],
            "format": self.format.name,
            "lean": self.kernel.has_lean,
        }


@dataclass(frozen=True)
class TileSpec:
    """A kernel, and the ways to launch it: without a cluster at each of `ctas_per_sm`, and in each
    of `clusters` with an SM to each CTA."""

    form: str
    tile: Pair
    ctas_per_sm: tuple[int, ...] = (1,)
    clusters: tuple[Pair, ...] = ()
    a_dtype: str = "e4m3"
    epilogue: str = PLAIN.name
    loader: str = "tma"
    format: str = FP8.name

    def instance(self, cluster: Pair, ctas_per_sm: int) -> Tuned:
        return Tuned(
            self.tile,
            cluster,
            self.a_dtype,
            self.form,
            ctas_per_sm,
            most_ctas_per_sm=max(self.ctas_per_sm, default=1),
            format=FORMATS[self.format],
            epilogue=EPILOGUES[self.epilogue],
            gathers=self.loader == "gather",
        )


# Clusters whose two CTAs load one tile of a between them, or one of b.
_SHARE_A, _SHARE_B, _SHARE_EITHER = ((1, 2),), ((2, 1),), ((1, 2), (2, 1))

# Each instance here, but for the e5m2 twins, was the fastest on some measured shape. A tile stands
# twice where a kernel with an SM to itself has the registers to overlap its products.
MENU = (
    TileSpec("block", (256, 128), clusters=_SHARE_A),
    TileSpec("block", (192, 128), clusters=_SHARE_EITHER),
    TileSpec("block", (192, 96), clusters=_SHARE_A),
    TileSpec("block", (192, 80)),
    TileSpec("block", (128, 192), clusters=_SHARE_EITHER),
    TileSpec("block", (128, 160), clusters=_SHARE_B),
    TileSpec("block", (128, 128), clusters=_SHARE_EITHER),
    TileSpec("block", (128, 96), clusters=_SHARE_A),
    TileSpec("block", (128, 80), clusters=_SHARE_A),
    TileSpec("block", (128, 64), clusters=_SHARE_EITHER),
    TileSpec("block", (128, 48), (1, 2)),
    TileSpec("block", (128, 32), (1, 2)),
    TileSpec("block", (64, 128), (1, 2), _SHARE_B),
    TileSpec("block", (64, 112), (2,)),
    TileSpec("block", (64, 96), (1, 2), _SHARE_B),
    TileSpec("block", (64, 80), clusters=_SHARE_B),
    TileSpec("block", (64, 64), (2, 3)),
    TileSpec("block", (64, 64), clusters=_SHARE_B),
    TileSpec("block", (64, 48), (2, 3)),
    TileSpec("block", (64, 32), (1, 2, 3)),
    TileSpec("block", (64, 16), (2, 3)),
    TileSpec("column", (192, 128), clusters=_SHARE_A),
    TileSpec("column", (128, 128), clusters=_SHARE_A),
    TileSpec("column", (128, 64)),
    TileSpec("column", (64, 128), (2,)),
    TileSpec("column", (64, 64), (2,)),
    TileSpec("swapped", (8, 64), (2, 3, 4)),
    TileSpec("swapped", (16, 64), (2, 3, 4)),
    TileSpec("swapped", (32, 64), (2, 3)),
    TileSpec("block", (192, 128), (), _SHARE_A, "e5m2"),
    TileSpec("block", (128, 128), a_dtype="e5m2"),
    TileSpec("block", (64, 64), (2,), a_dtype="e5m2"),
    TileSpec("column", (192, 128), (), _SHARE_A, "e5m2"),
    TileSpec("column", (128, 128), a_dtype="e5m2"),
    TileSpec("swapped", (16, 64), (3,), a_dtype="e5m2"),
    TileSpec("block", (128, 256), epilogue="gated"),
    TileSpec("block", (128, 256), clusters=_SHARE_B, epilogue="gated", loader="gather"),
    TileSpec("block", (128, 128), loader="gather"),
    *(
        TileSpec("swapped", tile, ctas_per_sm, a_dtype=a_dtype, format=format)
        for format in ("mxfp4", "mxfp8")
        for tile, ctas_per_sm, a_dtype in (
            ((16, 64), (2, 3), "e4m3"),
            ((32, 64), (2, 3), "e4m3"),
            ((64, 64), (2,), "e4m3"),
            ((64, 64), (2,), "e5m2"),
        )
    ),
    TileSpec("swapped", (128, 128), format="mxfp8"),
    TileSpec("swapped", (8, 64), (2, 3, 4), format="mxfp4"),
    TileSpec("swapped", (128, 64), (2,), format="mxfp4"),
    TileSpec("swapped", (96, 192), format="mxfp4"),
)

# Of the instances timed in expert layers, these few came within about 1% of the fastest.
FOR_LAYERS = (
    "tuned_16x64_swapped_e4m3_c1x1_r2",
    "tuned_128x64_block_e4m3_c1x1_r1",
    "tuned_128x128_block_e4m3_c1x1_r1",
    "tuned_128x192_block_e4m3_c1x1_r1",
    "tuned_192x128_block_e4m3_c1x1_r1",
    "tuned_192x128_block_e4m3_c1x2_r1",
    "tuned_128x128_block_e4m3_c1x1_r1_gather",
    "tuned_128x256_block_e4m3_c1x1_r1_gated",
    "tuned_128x256_block_e4m3_c1x1_r1_gated_gather",
    "tuned_128x256_block_e4m3_c2x1_r1_gated_gather",
)

# Together these run every FP8 problem, so a build for some shapes keeps them for all others.
FALLBACKS = tuple(
    f"tuned_128x128_{form}_{dtype}_c1x1_r1" for form in ("block", "column") for dtype in A_DTYPES
)


def _full_menu() -> Iterator[TileSpec]:
    """The default menu, and a grid of further tiles in every cluster."""
    yield from MENU
    taken = {(spec.form, spec.tile) for spec in MENU if spec.epilogue == PLAIN.name}
    tiles = itertools.product((64, 128, 192, 256), range(32, 257, 32))
    for tile, form in itertools.product(tiles, ("block", "column")):
        if (form, tile) not in taken:
            yield TileSpec(form, tile, clusters=_SHARE_EITHER)


def candidates(profile: str) -> Iterator[Tuned]:
    for spec in _full_menu() if profile == "full" else MENU:
        yield from (spec.instance((1, 1), ctas) for ctas in spec.ctas_per_sm)
        yield from (spec.instance(cluster, 1) for cluster in spec.clusters)


@cache
def _on_menu() -> dict[str, Tuned]:
    return {each.name: each for each in candidates("default")}


def _instance_at(spec: TileSpec, cluster: Pair) -> Tuned:
    """The one instance with this name. On the menu, it may share a kernel built for more CTAs."""
    own = spec.instance(cluster, *spec.ctas_per_sm)
    return _on_menu().get(own.name, own)


_NAME = re.compile(
    f"tuned_{NUMBER}x{NUMBER}_({'|'.join(FORMS)})_({'|'.join(A_DTYPES)})_c{NUMBER}x{NUMBER}"
    f"_r{NUMBER}(?:_({'|'.join(EPILOGUES)}))?(?:_(gather))?(?:_({'|'.join(FORMATS)}))?"
)


def from_name(name: str) -> Tuned | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    m, n, form, a_dtype, cluster_m, cluster_n, ctas, epilogue, loader, format = match.groups()
    policies = epilogue or PLAIN.name, loader or "tma", format or FP8.name
    spec = TileSpec(form, (int(m), int(n)), (int(ctas),), (), a_dtype, *policies)
    return _instance_at(spec, (int(cluster_m), int(cluster_n)))


AXES = (
    Axis("cluster", CLUSTERS, "CTAs along M and N"),
    Axis("form", FORMS, "b's scales, or swapped operands"),
    A_DTYPE_AXIS,
    CTAS_AXIS,
    Axis("epilogue", EPILOGUES, "what becomes of a finished tile"),
    Axis("loader", LOADERS, "how a's rows are loaded"),
    FORMAT_AXIS,
)


def construct(point: Point, granularity: Pair) -> Iterator[Tuned]:
    """The instances at `point`. Axes that it leaves open suit the tile and the granularity."""
    tile, format = point["tile"], FORMATS[point.get("format", FP8.name)]
    only_swapped = (tile[0] % 64 != 0 and tile[1] % 64 == 0) or format.decodes
    usual_form = "swapped" if only_swapped else "column" if granularity[1] == 1 else "block"
    named = {key: point[key] for key in ("a_dtype", "epilogue", "loader", "format") if key in point}
    spec = TileSpec(point.get("form", usual_form), tile, (point.get("ctas_per_sm", 1),), **named)
    # A cluster is a run-time value, so more of them take no longer to compile.
    clusters = ((1, 1),) if spec.form == "swapped" else ((1, 1), *_SHARE_EITHER)
    for cluster in (point["cluster"],) if "cluster" in point else clusters:
        yield _instance_at(spec, cluster)


def sources(chosen: Sequence[Tuned]) -> Iterator[Source]:
    """The menu's kernels share a few files. Any other has its own, and compiles alone."""
    menu = {each.kernel for each in _on_menu().values()}
    kernels = list(dict.fromkeys(each.kernel for each in chosen))
    shared = [kernel for kernel in kernels if kernel in menu]
    files = {f"tuned_{part}": shared[part::_FILES] for part in range(min(_FILES, len(shared)))}
    files |= {f"tuned_{kernel.label}": [kernel] for kernel in kernels if kernel not in menu}
    flags = ("-Xptxas=--register-usage-level=10",)
    for stem, held in files.items():
        instances = [each for each in chosen if each.kernel in held]
        yield Source(f"{stem}.cu", "tuned.cu.j2", instances, nvcc_flags=flags)


FAMILY = Family("tuned", candidates, sources, axes=AXES, construct=construct, from_name=from_name)
