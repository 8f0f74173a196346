"""The random GEMMs and expert layers that the cost models are fitted to, or tested on."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Iterator

from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import AnyShape, ExpertLayer, Shape, ShapeError

_HELD_OUT_COUNT, _HELD_OUT_SEED = 40, 2048
_MOST_WEIGHTS = 6e8
_MOST_FLOPS = 5e11  # larger GEMMs take long to tune, and all choose among the same few tiles
_MOST_LAYER_WEIGHTS, _MOST_LAYER_FLOPS, _MOST_LAYER_OUTPUTS = 3e9, 1.2e12, 3e8


def _size(draw: random.Random, least: int, most: int, step: int) -> int:
    """A multiple of `step`, evenly spread on a logarithmic scale."""
    value = math.exp(draw.uniform(math.log(least), math.log(most)))
    return step * max(1, round(value / step))


def held_out() -> Iterator[Shape]:
    """GEMMs that no rule or constant is measured on."""
    size = functools.partial(_size, random.Random(_HELD_OUT_SEED))
    drawn = (
        Shape(size(1, 16384, 1), size(512, 32768, 64), size(256, 16384, 128))
        for _ in itertools.count()
    )
    small = (shape for shape in drawn if 2 * shape.m * shape.n * shape.k <= _MOST_FLOPS)
    return itertools.islice(small, _HELD_OUT_COUNT)


def _gemm(draw: random.Random, format: str) -> Shape | None:
    size = functools.partial(_size, draw)
    m = size(1, 16384, 1) if draw.random() < 0.7 else size(32, 8192, 32)
    n, k = size(256, 32768, draw.choice([8, 64, 64, 128, 512])), size(128, 20000, 128)
    kind = draw.random() * (0.75 if FORMATS[format].needs_packing else 1)  # those are only dense
    if kind < 0.84:
        shape = Shape(m, n, k, (1, 128) if kind < 0.75 else (1, 1), format=format)
    elif kind < 0.98:
        sizes = size(2, 4096, 1), size(512, 8192, 128), size(128, 8192, 128)
        shape = Shape(*sizes, layout="offsets", groups=size(2, 128, 1), format=format)
    else:
        sizes = size(512, 8192, 128), size(512, 8192, 128), size(256, 4096, 128)
        shape = Shape(*sizes, (1, 1), "k_grouped", size(2, 16, 1), format)
    weights = shape.groups * shape.n * shape.k
    fits = weights <= _MOST_WEIGHTS and 2 * shape.m * weights <= _MOST_FLOPS
    return shape if fits and shape.as_dispatched() == shape else None


def _layer(draw: random.Random, format: str) -> ExpertLayer | None:
    size = functools.partial(_size, draw)
    tokens, experts, top_k = size(1, 8192, 1), size(8, 512, 8), draw.choice([1, 2, 4, 4, 6, 8, 8])
    hidden, inner = size(1024, 8192, draw.choice([64, 256, 512])), size(192, 8192, 64)
    granularity = (1, 1) if not FORMATS[format].decodes and draw.random() < 0.1 else (1, 128)
    fits = (
        3 * experts * hidden * inner <= _MOST_LAYER_WEIGHTS
        and 6 * tokens * top_k * hidden * inner <= _MOST_LAYER_FLOPS
        and tokens * top_k * hidden <= _MOST_LAYER_OUTPUTS
    )
    return ExpertLayer(tokens, experts, top_k, hidden, inner, granularity, format) if fits else None


KINDS = {"gemm": _gemm, "layer": _layer}


def random_shapes(kind: str, format: str, seed: int) -> Iterator[AnyShape]:
    """Shapes without end, each once. None is among the held-out ones."""
    draw = random.Random(f"{kind} {format} {seed}")
    seen: set[AnyShape] = set(held_out())
    while True:
        with contextlib.suppress(ShapeError):  # such as a layout that the format lacks
            if (shape := KINDS[kind](draw, format)) and shape not in seen:
                seen.add(shape)
                yield shape
