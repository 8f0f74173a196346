"""Octile's grouped GEMM at smaller alignments of the groups, against the usual 128."""

import itertools
from collections.abc import Iterator, Sequence

import octile
from benchmarks.contenders import ours
from benchmarks.contest import hold
from benchmarks.report.results import Row, alignment_speedup
from benchmarks.settings import Settings
from benchmarks.suites.gemms import TABLES
from benchmarks.workloads.gemm import BackToBack
from octile.tune import timing
from octile.tune.problems import Problem, group_sizes, group_starts
from octile_gen.shapes import Shape

BASELINE = 128
GROUPS = (4, 8, 16, 32, 128)
ROWS = (16, 32, 64, 128, 192, 512)
N = (3072, 4096, 6144, 7168)
K = (128, 256, 512, 1024, 4096)

# A quick sample that looks like a loss is repeated with longer ones, which replace it.
_SUSPECT_SPEEDUP = 0.99
_LONGER = timing.Method(rounds=5, rest_ms=0.0, warm_ms=0.5, timed_ms=2.0)


def small_groups(settings: Settings) -> Iterator[Row]:
    """The problems of `small-groups` on the `Indices` layout, at alignment 64."""
    for case in TABLES["small-groups"].cases:
        problem = case.workload(settings.device).problem
        row = _point(case.shape, problem.sizes, psum=False, alignment=64)
        yield row | _time(problem, False, (BASELINE, 64), settings.method)


def scan(settings: Settings) -> Iterator[Row]:
    """The recommended alignment at every point, timed wherever it is not the baseline."""
    for shape in _shapes(N, K):
        problem = None
        for psum in (False, True):
            alignment = _recommended(shape, psum)
            row = _point(shape, group_sizes(shape), psum, alignment)
            if alignment != BASELINE:
                problem = problem or Problem(shape, device=settings.device)
                row |= _time(problem, psum, (BASELINE, alignment), timing.QUICK)
                if (alignment_speedup(row) or 1.0) < _SUSPECT_SPEEDUP:
                    row |= _time(problem, psum, (BASELINE, alignment), _LONGER)
            yield row


def survey(settings: Settings) -> Iterator[Row]:
    """Every alignment on a part of the scan: the evidence from which to write the rules."""
    for shape in _shapes((4096,), (128, 512, 4096)):
        problem = Problem(shape, device=settings.device)
        for psum in (False, True):
            row = _point(shape, problem.sizes, psum, _recommended(shape, psum))
            yield row | _time(problem, psum, (BASELINE, 64, 32, 16), timing.QUICK)


def _shapes(n_sizes: Sequence[int], k_sizes: Sequence[int]) -> Iterator[Shape]:
    for groups, rows, n, k in itertools.product(GROUPS, ROWS, n_sizes, k_sizes):
        yield Shape(rows, n, k, layout="offsets", groups=groups)


def _recommended(shape: Shape, psum: bool) -> int:
    return octile.recommended_alignment(shape.groups, shape.m, shape.n, shape.k, psum=psum)


def _point(shape: Shape, sizes: Sequence[int], psum: bool, alignment: int) -> Row:
    return {
        "problem": str(shape),
        "shape": vars(shape),
        "psum": psum,
        "baseline": BASELINE,
        "alignment": alignment,
        "baseline_rows": group_starts(sizes, BASELINE)[-1],
        "rows": group_starts(sizes, alignment)[-1],
        "us": {},
        "failures": {},
    }


def _time(problem: Problem, psum: bool, alignments: Sequence[int], method: timing.Method) -> Row:
    layout = "offsets" if psum else "indices"
    entries = [ours.layout_entry(str(alignment), layout, alignment) for alignment in alignments]
    return hold(BackToBack(problem), entries, method)
