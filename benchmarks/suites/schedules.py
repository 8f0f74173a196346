"""Both families under each granularity and schedule: the table of CUTLASS PR 2095."""

from collections.abc import Iterator

import octile
from benchmarks.contenders import cutlass, ours
from benchmarks.contest import hold, noting_failure
from benchmarks.report.results import OCTILE, Row
from benchmarks.settings import Settings
from benchmarks.suites.cases import CASES
from octile.tune.problems import Problem

_SPLITS = {"data_parallel": None, "split_k": 2, "stream_k": None}


def run(settings: Settings) -> Iterator[Row]:
    for case in CASES["groupwise"]:
        problem = case.problem(settings.device)
        collective = [kernel.name for kernel in cutlass.instances(case.shape)]
        for schedule, splits in _SPLITS.items():
            for kernel in (None, *collective):
                options = octile.Options(kernel=kernel, schedule=schedule, splits=splits)
                yield _row(problem, options, settings)


def _row(problem: Problem, options: octile.Options, settings: Settings) -> Row:
    row = hold(problem, [ours.entry(OCTILE, options)], settings.method)
    row["schedule"] = options.schedule
    with noting_failure("explain", row["failures"]):
        plan = problem.plan(options)
        kernel = next(kernel for kernel in octile.kernels() if kernel.name == plan.kernel)
        row |= {"kernel": kernel.name, "family": kernel.family, "tile": kernel.manifest["tile"]}
        row |= {"splits": plan.splits, "raster": plan.raster, "swizzle": plan.swizzle}
    return row
