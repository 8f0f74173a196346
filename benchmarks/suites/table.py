"""A table in which Octile and its peers run each of several problems."""

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks import worker
from benchmarks.contest import Entry, Settings, attempt, hold
from benchmarks.report.results import OCTILE, Row

_MOST_LOSSES = 2  # a contender that ends this many workers is left out: a new one is slow to start

_worker = worker.Worker()  # all tables share it, since vLLM is slow to import
_losses: collections.Counter[str] = collections.Counter()


@dataclass
class Table:
    """Each case builds its operands with `case.workload(device)`."""

    cases: Sequence[Any]
    all_entries: Callable[[Any, Settings], list[Entry]]

    def __call__(self, settings: Settings) -> Iterator[Row]:
        return (self.measure(case, settings) for case in self.chosen_cases(settings))

    def chosen_cases(self, settings: Settings) -> Sequence[Any]:
        return self.cases

    def entries(self, case: Any, settings: Settings) -> list[Entry]:
        return settings.admitted(self.all_entries(case, settings))

    def measure(self, case: Any, settings: Settings, left_out: Collection[str] = ()) -> Row:
        workload = case.workload(settings.device)
        entries = [entry for entry in self.entries(case, settings) if str(entry) not in left_out]
        row = hold(workload, entries, settings.method)
        if OCTILE in row["us"]:
            with attempt(OCTILE, row["failures"], worker.GPU_SECONDS):
                row |= workload.plan(next(e for e in entries if e.contender == OCTILE))
        return row


class LayerTable(Table):
    """Measures in a second process, since a layer's peers can stall or fault the GPU."""

    def __call__(self, settings: Settings) -> Iterator[Row]:
        return (self._measure_in_worker(case, settings) for case in self.chosen_cases(settings))

    def chosen_cases(self, settings: Settings) -> Sequence[Any]:
        return [
            case
            for case in self.cases
            if case.tokens in (settings.tokens or [case.tokens])
            and case.experts in (settings.experts or [case.experts])
            and case.format in (settings.formats or [case.format])
        ]

    def _measure_in_worker(self, case: Any, settings: Settings) -> Row:
        """Measures again without each entry that ends the worker."""
        contenders = {str(entry): entry.contender for entry in self.entries(case, settings)}
        left_out = {
            name: f"left out after {_MOST_LOSSES} stalls or faults"
            for name, contender in contenders.items()
            if _losses[contender] >= _MOST_LOSSES
        }
        while True:
            try:
                row = _worker.call(self.measure, case, settings, left_out)
                return row | {"failures": left_out | row["failures"]}
            except worker.WorkerLostError as lost:
                if lost.culprit not in contenders:
                    raise
                print(f"{lost.culprit} on {case}: {lost}", flush=True)
                left_out[lost.culprit] = str(lost)
                _losses[contenders[lost.culprit]] += 1
