"""Octile's grouped GEMM at the recommended alignment of the groups, against the usual 128."""

import itertools
from collections.abc import Iterator

import octile
from benchmarks.contenders import ours
from benchmarks.contest import Settings, hold
from benchmarks.report.results import Row, alignment_speedup
from benchmarks.workloads.gemm import PADDED_LAYOUTS, GemmCase
from octile.tune import timing
from octile_gen.shapes import Shape

BASELINE = 128
GROUPS = (4, 8, 16, 32, 128)
ROWS = (16, 32, 64, 128, 192, 512)
N = (3072, 4096, 6144, 7168)
K = (128, 256, 512, 1024, 4096)

# A quick sample that looks like a loss is repeated with longer ones, which replace it.
_SUSPECT_SPEEDUP = 0.99
_LONGER = timing.Method(rounds=5, rest_ms=0.0, warm_ms=0.5, timed_ms=2.0)


def scan(settings: Settings) -> Iterator[Row]:
    """The recommended alignment at every point, timed wherever it is not the baseline."""
    for groups, rows, n, k, name in itertools.product(GROUPS, ROWS, N, K, PADDED_LAYOUTS):
        shape, layout = Shape(rows, n, k, layout="offsets", groups=groups), PADDED_LAYOUTS[name]
        alignment = octile.recommended_alignment(groups, rows, n, k, psum=name == "psum")
        row: Row = {"problem": str(shape), "us": {}, "failures": {}}
        row |= {"layout": name, "baseline": BASELINE, "alignment": alignment}
        if alignment != BASELINE:
            workload = GemmCase(shape).workload(settings.device)
            entries = [ours.layout_entry(str(each), layout, each) for each in (BASELINE, alignment)]
            row |= hold(workload, entries, timing.QUICK)
            if (alignment_speedup(row) or 1.0) < _SUSPECT_SPEEDUP:
                row |= hold(workload, entries, _LONGER)
        yield row
