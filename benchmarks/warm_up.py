"""Has the peers compile their kernels in many processes, since each kernel takes them seconds."""

import collections
import gc
import os
import random
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from benchmarks.contest import Settings, attempt
from benchmarks.report.results import COMPILED, OPTIONAL_PEERS
from benchmarks.suites.table import Table
from benchmarks.worker import Worker, WorkerLostError
from benchmarks.workloads.layers import weights_of
from octile.tune import timing

_SPARE_CORES = 2
_MOST_WORKERS = 14  # each holds a problem of several GB on the GPU


def compile_peers(tables: Sequence[Table], settings: Settings) -> bool:
    """Makes each compiling peer's calls once, table by table, and tells whether all were right."""
    calls = [(table, *call) for table in tables for call in _compiling_calls(table, settings)]
    queue = collections.deque(calls)

    def work(_: int) -> int:
        worker, passed = Worker(), 0
        with suppress(IndexError):  # the queue is empty
            while True:
                table, case, name = queue.popleft()
                try:
                    failure = worker.call(_call_once, table, case, name, settings)
                except WorkerLostError as lost:
                    failure = str(lost)
                if failure:
                    print(f"{name} on {case}: {failure}", file=sys.stderr)
                passed += not failure
        worker.stop()
        return passed

    workers = min(max(1, len(os.sched_getaffinity(0)) - _SPARE_CORES), _MOST_WORKERS)
    with ThreadPoolExecutor(workers) as pool:
        passed = sum(pool.map(work, range(workers)))
    print(f"{passed} of {len(calls)} calls compiled and passed their check", flush=True)
    return passed == len(calls)


def _compiling_calls(table: Table, settings: Settings) -> list[tuple[Any, str]]:
    calls = [
        (case, str(entry))
        for case in table.chosen_cases(settings)
        for entry in table.entries(case, settings)
        if entry.contender.startswith((*OPTIONAL_PEERS, COMPILED))
    ]
    # Neighbouring problems often share a kernel, which they would compile twice side by side.
    return random.Random(0).sample(calls, len(calls))


def _call_once(table: Table, case: Any, name: str, settings: Settings) -> str | None:
    """Returns the reason if the call fails."""
    (entry,) = (entry for entry in table.entries(case, settings) if str(entry) == name)
    timing.COLD_BYTES = 0  # this process times nothing, so two sets of operands are enough
    failures: dict[str, str] = {}
    with attempt(name, failures):
        case.workload(settings.device).checked_call(entry)
    weights_of.cache_clear()  # the workers share the card's memory
    gc.collect()
    torch.cuda.empty_cache()
    return failures.get(name)
