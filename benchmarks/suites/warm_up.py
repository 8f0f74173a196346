"""Has DeepGEMM compile its kernels from many processes, since each takes it 5 to 15 s."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from tqdm import tqdm

from benchmarks.contenders import deepgemm
from benchmarks.contenders.contest import DeviceLostError, noting_failure
from benchmarks.suites.cases import CASES, Case

_SPARE_CORES = 2
_MOST_WORKERS = 14  # each holds a problem of up to 4 GB on the GPU


def compile_deepgemm(tables: Sequence[str]) -> bool:
    """Makes each of its calls for these tables once, and tells whether all were right."""
    jobs = [
        (case, index)
        for table in tables
        for case in CASES.get(table, ())
        for index in range(len(deepgemm.entries(case.shape)))
    ]
    # Sizes that differ only in M may share a kernel: kept apart, they compile it once.
    jobs.sort(key=lambda job: job[0].shape.m == 1 or job[0].row_major_scales)
    workers = min(max(1, len(os.sched_getaffinity(0)) - _SPARE_CORES), _MOST_WORKERS)
    passed = 0
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for failures in tqdm(pool.map(call_once, jobs), "DeepGEMM", len(jobs), disable=None):
            passed += not failures
            for name, message in failures.items():
                tqdm.write(f"{name}: {message}", sys.stderr)
    print(f"DeepGEMM: {passed} of {len(jobs)} calls compiled and passed their check", flush=True)
    return passed == len(jobs)


def call_once(job: tuple[Case, int], device: str = "cuda") -> dict[str, str]:
    case, index = job
    entry = deepgemm.entries(case.shape)[index]
    failures: dict[str, str] = {}
    # After a fault, this worker's later calls fail too, but the other workers carry on.
    with suppress(DeviceLostError), noting_failure(f"{entry} on {case.shape}", failures):
        entry.checked_runner(case.problem(device))
    return failures
