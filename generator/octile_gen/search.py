"""Proposes instances beyond the menu for some shapes, and builds a library to time them in."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from octile_gen import space
from octile_gen.build.diagnostics import slow_kernels
from octile_gen.build.ninja import build
from octile_gen.build.render import render_project
from octile_gen.build.toolchain import find_toolchain
from octile_gen.catalog.codes import Pair
from octile_gen.catalog.families.base import UNCAST, GemmInstance, Instance
from octile_gen.catalog.formats import UNCAST_FORMATS
from octile_gen.nominal import NOMINAL
from octile_gen.shapes import AnyShape, ExpertLayer, Shape

MOST_TILES = 48  # over all shapes; each takes some seconds to compile
_WIDEST_TILE = 192  # wider ones are legal, but leave so few registers that they spill
_MOST_SWAPPED_TOKENS = 64
_SPLIT_CYCLES = 3000  # the rough cost of adding the parts of K
_EXPOSED_LOADS = 0.25  # the share of the shorter of loading and multiplying that isn't hidden


def _menu() -> list[Instance]:
    return [each for each in space.legal() if each.family not in ("cast", "collective", "router")]


def _cycles(shape: Shape, instance: GemmInstance, sms: int) -> float:
    """Enough to rank tiles by how evenly they fill the SMs. The timings decide among the best."""
    tile_m, tile_n = instance.tile
    tiles = shape.groups * math.ceil(shape.m / tile_m) * math.ceil(shape.n / tile_n)
    multiply = tile_m * tile_n * 128 / NOMINAL["products_per_cycle"]
    load = (min(tile_m, shape.m) + tile_n) * 128 / NOMINAL["bytes_per_cycle"]
    block = max(multiply, load, NOMINAL["shortest_block_cycles"]) + _EXPOSED_LOADS * min(
        multiply, load
    )
    can_split = shape.layout != "k_grouped" and "split_k" in instance.schedules
    return min(
        math.ceil(tiles * splits / sms)
        * (math.ceil(shape.k / 128 / splits) * block + _SPLIT_CYCLES * (splits > 1))
        for splits in range(1, 9 if can_split else 2)
    )


def _tiles(shape: Shape) -> Iterator[tuple[Pair, tuple[int, ...]]]:
    """Each with the numbers of CTAs on an SM that suit it: small tiles gain from several."""
    for rows, columns in itertools.product((64, 128, 192, 256), range(16, _WIDEST_TILE + 1, 16)):
        yield (rows, columns), (1, 2) if rows == 64 else (1,)
    if shape.format in UNCAST_FORMATS:  # the one width of the mixed kernels that the above lacks
        yield from (((96, columns), (1,)) for columns in (64, 128, 192))
    if shape.m <= _MOST_SWAPPED_TOKENS:
        fitting = dict.fromkeys(8 * math.ceil(shape.m / 8 / parts) for parts in (1, 2))
        for tile in itertools.product(fitting, (64, 128)):
            yield tile, (2, 3)


def _ranked(
    shape: Shape, whole: AnyShape, sms: int, menu: Sequence[Instance]
) -> list[list[GemmInstance]]:
    """The legal instances of each tile that the menu lacks, the most promising tile first.

    `whole` is the shape itself, or the expert layer that it is a GEMM of.
    """
    filters = space.Filters(granularities=[whole.granularity])
    plain = (each for each in menu if isinstance(each, GemmInstance) and not each.only_in_layers)
    alike = (
        each
        for each in plain
        if (each.format.name, each.takes_uncast) == (shape.format, whole.is_uncast)
    )
    taken = {each.tile for each in alike if filters.keeps(each)}
    tiles = []
    for tile, ctas_per_sm in _tiles(shape):
        region: space.Region = {
            "tile": [tile],
            "ctas_per_sm": ctas_per_sm,
            "format": [shape.format],
            **({"a_dtype": [UNCAST]} if whole.is_uncast else {}),
        }
        made = space.construct(region, filters, ())
        legal = [each for each in made if isinstance(each, GemmInstance) and not each.rejection()]
        if legal and tile not in taken:
            tiles.append(legal)
    return sorted(tiles, key=lambda instances: _cycles(shape, instances[0], sms))


def propose(shapes: Sequence[AnyShape], sms: int, per_shape: int) -> list[GemmInstance]:
    """Each GEMM's first choice of tile, then each one's second, and so on up to MOST_TILES."""
    menu = _menu()
    rankings = (
        _ranked(gemm, shape, sms, menu)[:per_shape]
        for shape in shapes
        for gemm in (shape.gemms() if isinstance(shape, ExpertLayer) else [shape])
    )
    ranks = itertools.zip_longest(*rankings)
    tiles = dict.fromkeys(tuple(tile) for rank in ranks for tile in rank if tile)
    return [instance for tile in list(tiles)[:MOST_TILES] for instance in tile]


def build_candidates(
    proposed: Sequence[Instance], folder: Path, uncast: bool = False
) -> tuple[Path, set[str]]:
    """A library of the tuned menu and those of `proposed` that compile well, and their names.

    The menu's instances for uncast input are slow to compile, so it has them only with `uncast`.
    The caller holds the folder's `lock` until it has loaded the library.
    """
    toolchain = find_toolchain()
    menu = [each for each in _menu() if uncast or not each.takes_uncast]
    project = render_project([*menu, *proposed])
    library = build(project, folder, toolchain)
    names = {each.name for each in proposed}
    faults = [fault for fault in slow_kernels(project, folder) if fault.split()[0] in names]
    for fault in faults:
        print(f"Skipping: {fault}", file=sys.stderr)
        names.discard(fault.split()[0])
    if faults:  # links again, so that the dispatcher can't choose them either
        kept = [each for each in proposed if each.name in names]
        build(render_project([*menu, *kept]), folder, toolchain)
    return library, names
