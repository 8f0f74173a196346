"""Stock CUTLASS: the library's instances of the collective family."""

import functools

import octile
from benchmarks.contenders.pytorch import with_rows_padded
from benchmarks.contest import Entry
from benchmarks.report.results import CUTLASS
from benchmarks.workloads.gemm import Runner
from octile.tune.problems import Problem
from octile_gen.shapes import Shape


def entries(shape: Shape) -> list[Entry]:
    if shape.layout != "dense":
        return []
    found = [
        Entry(CUTLASS, functools.partial(_prepare, kernel.name, name), f"{kernel.name}, {name}")
        for kernel in octile.kernels()
        if kernel.family == "collective"
        and list(shape.granularity) in kernel.manifest["granularities"]
        for name in ("data_parallel", "stream_k")
        if name in kernel.manifest["schedules"]
    ]
    return found or [Entry(CUTLASS, _missing)]


def _prepare(kernel: str, schedule: str, problem: Problem) -> Runner:
    shape, options = problem.shape, octile.Options(kernel=kernel, schedule=schedule)
    a = with_rows_padded(problem.a) if shape.granularity[0] == 1 else problem.a
    if a is problem.a:
        return problem, problem.call(options)
    return problem, lambda i: octile.gemm(a[i], problem.b[i], options=options)[: shape.m]


def _missing(problem: Problem) -> Runner:
    raise LookupError("missing: the library has no collective instance for this granularity")
