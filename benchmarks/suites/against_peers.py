"""Octile against its peers, on the problems of one table."""

from collections.abc import Iterator

import octile
from benchmarks.contenders import cublaslt, cutlass, deepgemm, ours, yardsticks
from benchmarks.contest import Entry, hold, noting_failure
from benchmarks.report.results import CONSTANT_B, OCTILE, Row
from benchmarks.settings import Settings
from benchmarks.suites.cases import CASES, Case


def run(table: str, settings: Settings) -> Iterator[Row]:
    for case in CASES[table]:
        yield _row(case, settings)


def _row(case: Case, settings: Settings) -> Row:
    problem = case.problem(settings.device)
    row = hold(problem, _entries(case, settings), settings.method)
    if OCTILE in row["us"] and not case.row_major_scales:
        with noting_failure("explain", row["failures"]):
            plan = problem.plan()
            row |= {"kernel": plan.kernel, "schedule": plan.schedule, "splits": plan.splits}
    return row


def _entries(case: Case, settings: Settings) -> list[Entry]:
    entries = [ours.entry(), *deepgemm.entries(case.shape)]
    if not case.row_major_scales:  # only DeepGEMM also takes those as they are
        entries += cublaslt.entries(case.shape) + cutlass.entries(case.shape)
    if case.constant_b:
        entries.append(ours.entry(CONSTANT_B, octile.Options(constant_b=True)))
    if settings.layouts:
        entries += ours.padded_entries(case.shape)
    if settings.yardsticks:
        entries += yardsticks.entries(case.shape)
    return entries
