"""Octile's public calls, with their own dispatch."""

import octile
from benchmarks.contest import Entry, Runner
from benchmarks.report.results import OCTILE
from octile.tune.problems import Problem
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape


def entry(name: str = OCTILE, options: octile.Options | None = None) -> Entry:
    """On the problem as it is, which for grouped ones means unpadded."""
    return Entry(name, lambda problem: (problem, problem.call(options)))


def layout_entry(name: str, layout: str, alignment: int | None = None) -> Entry:
    def prepare(problem: Problem) -> Runner:
        problem = problem.in_layout(layout, alignment)
        return problem, problem.call()

    return Entry(name, prepare)


def padded_entries(shape: Shape) -> list[Entry]:
    if shape.layout not in ROW_GROUPED_LAYOUTS:
        return []
    return [layout_entry(f"{OCTILE}, masked", "masked")] + [
        layout_entry(f"{OCTILE}, {name} {alignment}", layout, alignment)
        for name, layout in (("indices", "indices"), ("psum", "offsets"))
        for alignment in (64, 128)
    ]
