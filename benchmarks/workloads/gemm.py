"""GEMMs on operands that are cast already.

An entry's `prepare` takes a `Problem` and returns a `Runner`.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.contest import Entry, Workload, check_error
from benchmarks.report.results import YARDSTICK, Row
from octile.tune import timing
from octile.tune.problems import TOLERANCE, Call, Problem
from octile_gen.shapes import Shape

Runner = tuple[Problem, Call]  # the problem as it is laid out for the call, and the call
PADDED_LAYOUTS = {"indices": "indices", "psum": "offsets"}  # DeepGEMM's names, and Octile's


class BackToBack(Workload):
    """One GEMM, which is called again and again with nothing in between."""

    def __init__(self, case: "GemmCase", device: str) -> None:
        problem = Problem(case.shape, accumulate=case.accumulate, device=device)
        self.problem = problem.with_row_major_scales() if case.row_major_scales else problem
        self.case, self.sets = case, problem.sets
        self.facts = {"problem": str(problem.shape), "shape": dataclasses.asdict(problem.shape)}
        self.facts |= _work([problem])

    def checked_call(self, entry: Entry) -> Call:
        return _checked_call(entry, self.problem)

    def plan(self, ours: Entry) -> Row:
        if self.case.row_major_scales:  # `Problem.plan` assumes the other layout
            return {}
        plan = self.problem.plan()
        return {"kernel": plan.kernel, "schedule": plan.schedule, "splits": plan.splits}


class InModel(Workload):
    """Dense GEMMs in turn, each behind a plain kernel that writes its input."""

    def __init__(self, name: str, shapes: Sequence[Shape], device: str) -> None:
        self._fed = [Problem(shape, device=device).fed() for shape in shapes]
        problems = [problem for problem, _ in self._fed]
        work = _work(problems)
        self.facts = work | {"problem": name, "tokens": shapes[0].m}
        self.sets = min(timing.streamed_set_count(work["bytes"]), *(p.sets for p in problems))

    def checked_call(self, entry: Entry) -> timing.Call:
        calls = [feed.before(_checked_call(entry, problem)) for problem, feed in self._fed]
        return lambda index: [call(index) for call in calls]

    def feed_call(self) -> timing.Call:
        writes = [feed.write for _, feed in self._fed]
        return lambda index: [write(index) for write in writes]


@dataclass(frozen=True)
class GemmCase:
    shape: Shape
    accumulate: bool = False
    row_major_scales: bool = False
    constant_b: bool = False  # also time Octile with that option

    def __str__(self) -> str:
        return str(self.shape)

    def workload(self, device: str) -> BackToBack:
        return BackToBack(self, device)


@dataclass(frozen=True)
class InModelCase:
    name: str
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return self.name

    def workload(self, device: str) -> InModel:
        return InModel(self.name, self.shapes, device)


def _checked_call(entry: Entry, problem: Problem) -> Call:
    runner: Runner = entry.prepare(problem)
    problem, call = runner
    if entry.contender != YARDSTICK:  # a yardstick does less work, so its result differs
        check_error(problem.error(call), TOLERANCE)
    return call


def _work(problems: Sequence[Problem]) -> Row:
    return {"flops": sum(p.flops for p in problems), "bytes": sum(p.bytes for p in problems)}
