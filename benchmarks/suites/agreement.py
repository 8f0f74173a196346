"""Times one call against itself, which shows how small a difference the method can see."""

from collections.abc import Iterator

from benchmarks.contenders import ours
from benchmarks.contest import hold
from benchmarks.report.results import Row
from benchmarks.settings import Settings
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

SHAPES = (Shape(16, 576, 7168), Shape(128, 4096, 7168), Shape(4096, 4096, 7168))


def run(settings: Settings) -> Iterator[Row]:
    entries = [ours.entry("first"), ours.entry("second")]
    for shape in SHAPES:
        yield hold(Problem(shape, device=settings.device), entries, settings.method)
