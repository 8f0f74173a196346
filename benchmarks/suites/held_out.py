"""The dispatcher's choice against the tuner's, on shapes that no rule or weight was measured on."""

import functools
import math
import random
from collections.abc import Iterator

from benchmarks.report.results import Row
from benchmarks.settings import Settings
from octile.tune.problems import Problem
from octile.tune.search import search
from octile_gen.shapes import Shape

COUNT = 40
_SEED = 2048
MOST_FLOPS = 5e11  # larger ones take long to tune, and all choose among the same few tiles
_WITHIN = 1.5


def draw_size(draw: random.Random, least: int, most: int, step: int) -> int:
    """A multiple of `step`, evenly spread on a logarithmic scale."""
    value = math.exp(draw.uniform(math.log(least), math.log(most)))
    return step * max(1, round(value / step))


def shapes() -> Iterator[Shape]:
    size = functools.partial(draw_size, random.Random(_SEED))
    found = 0
    while found < COUNT:
        shape = Shape(size(1, 16384, 1), size(512, 32768, 64), size(256, 16384, 128))
        if 2 * shape.m * shape.n * shape.k <= MOST_FLOPS:
            found += 1
            yield shape


def run(settings: Settings) -> Iterator[Row]:
    for shape in shapes():
        outcome = search(Problem(shape, device=settings.device), _WITHIN)
        yield {
            "problem": str(shape),
            "us": {"dispatched": outcome.dispatched_us, "best": outcome.times[outcome.best]},
            "tried": len(outcome.samples),
            "failures": {f"Octile ({choice.kernel})": "wrong result" for choice in outcome.wrong},
        }
