"""The random GEMMs and expert layers that the cost models are fitted to."""

import contextlib
import functools
import random
from collections.abc import Iterator

from benchmarks.suites import held_out
from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import AnyShape, ExpertLayer, Shape, ShapeError

_MOST_WEIGHTS = 6e8
_MOST_LAYER_WEIGHTS, _MOST_LAYER_FLOPS, _MOST_LAYER_OUTPUTS = 3e9, 1.2e12, 3e8


def _gemm(draw: random.Random, format: str) -> Shape | None:
    size = functools.partial(held_out.draw_size, draw)
    m = size(1, 16384, 1) if draw.random() < 0.7 else size(32, 8192, 32)
    n, k = size(256, 32768, draw.choice([8, 64, 64, 128, 512])), size(128, 20000, 128)
    kind = draw.random()
    if kind < 0.84:
        shape = Shape(m, n, k, (1, 128) if kind < 0.75 else (1, 1), format=format)
    elif kind < 0.98:
        sizes = size(2, 4096, 1), size(512, 8192, 128), size(128, 8192, 128)
        shape = Shape(*sizes, layout="offsets", groups=size(2, 128, 1), format=format)
    else:
        sizes = size(512, 8192, 128), size(512, 8192, 128), size(256, 4096, 128)
        shape = Shape(*sizes, (1, 1), "k_grouped", size(2, 16, 1), format)
    weights = shape.groups * shape.n * shape.k
    fits = weights <= _MOST_WEIGHTS and 2 * shape.m * weights <= held_out.MOST_FLOPS
    return shape if fits and shape.as_dispatched() == shape else None


def _layer(draw: random.Random, format: str) -> ExpertLayer | None:
    size = functools.partial(held_out.draw_size, draw)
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
    """Shapes without end, each once. None is among those that the benchmarks hold out."""
    draw = random.Random(f"{kind} {format} {seed}")
    seen: set[AnyShape] = set(held_out.shapes())
    while True:
        with contextlib.suppress(ShapeError):  # such as a layout that the format lacks
            if (shape := KINDS[kind](draw, format)) and shape not in seen:
                seen.add(shape)
                yield shape
