"""Has the peers compile their kernels from many processes, since each takes them seconds."""

import collections
import dataclasses
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.contenders import deepgemm
from benchmarks.contenders.moe.deepgemm import IN_VLLM
from benchmarks.contest import DeviceLostError, noting_failure
from benchmarks.report.results import DEEPGEMM, LAYER_PEERS
from benchmarks.settings import Settings
from benchmarks.suites import linears, moe_layer, mx
from benchmarks.suites.cases import CASES, Case
from benchmarks.worker import Worker, WorkerLostError
from benchmarks.workloads.experts import LayerCase, weights_of

_SPARE_CORES = 2
_MOST_WORKERS = 14  # each holds a problem of up to 4 GB on the GPU

_CallOnce = Callable[[Any, Settings, str], dict[str, str]]


def compile_deepgemm(tables: Sequence[str]) -> bool:
    """Makes each of its calls for these tables once, and tells whether all were right."""
    jobs = [
        (case, index)
        for table in tables
        for case in (linears.cases() if table == "in-model" else CASES.get(table, ()))
        for index in range(len(deepgemm.entries(case.shape)))
    ]
    if not jobs:
        return True
    # Sizes that differ only in M may share a kernel: kept apart, they compile it once.
    jobs.sort(key=lambda job: job[0].shape.m == 1 or job[0].row_major_scales)
    passed = 0
    with ProcessPoolExecutor(_workers(), multiprocessing.get_context("spawn")) as pool:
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


def compile_layer_peers(tables: Sequence[str], settings: Settings) -> bool:
    """Makes each peer's calls for these tables once, and tells whether all of them ran."""
    layers = dict.fromkeys(
        dataclasses.replace(case, skewed=False)
        for table in tables
        for case in moe_layer.cases_of(table, settings)
    )
    cases: list[tuple[Any, Any]] = [(moe_layer, case) for case in layers]
    cases += [(mx, case) for case in mx.cases_of(settings) if "mx" in tables]
    # Jobs that run side by side are for different models, and so compile different kernels.
    with_vllm: collections.deque[tuple[_CallOnce, object, str]] = collections.deque()
    without_vllm = with_vllm.copy()
    for suite, case in sorted(cases, key=lambda each: -each[1].tokens):
        for name, entry in suite.entries(case, settings).items():
            if entry.contender.startswith(LAYER_PEERS):
                alone = entry.contender == DEEPGEMM and entry.variant != IN_VLLM
                jobs = without_vllm if alone or not isinstance(case, LayerCase) else with_vllm
                jobs.append((suite.call_once, case, name))
    total = len(with_vllm) + len(without_vllm)

    def work(index: int) -> int:
        """Half of the workers start compiling while the others still import vLLM."""
        worker, passed = Worker(), 0
        for jobs in (with_vllm, without_vllm) if index % 2 else (without_vllm, with_vllm):
            with suppress(IndexError):  # the queue is empty
                while True:
                    passed += _compile_in(worker, *jobs.popleft(), settings)
        worker.stop()
        return passed

    with ThreadPoolExecutor(_workers()) as pool:
        passed = sum(pool.map(work, range(_workers())))
    if total:
        print(f"The layers' peers: {passed} of {total} calls compiled", flush=True)
    return passed == total


def _compile_in(
    worker: Worker, call_once: _CallOnce, case: object, name: str, settings: Settings
) -> bool:
    try:
        failure = worker.call(_compile, call_once, case, settings, name).get(name)
    except WorkerLostError as lost:
        failure = str(lost)
    if failure:
        print(f"{name} on {case}: {failure}", file=sys.stderr)
    return not failure


def _compile(call_once: _CallOnce, case: object, settings: Settings, name: str) -> dict[str, str]:
    failures = call_once(case, settings, name)
    weights_of.cache_clear()  # the workers share the card's memory
    gc.collect()
    torch.cuda.empty_cache()
    return failures


def _workers() -> int:
    return min(max(1, len(os.sched_getaffinity(0)) - _SPARE_CORES), _MOST_WORKERS)
