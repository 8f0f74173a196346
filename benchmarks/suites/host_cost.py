"""What one eager call with `out=` costs the host."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from benchmarks.contenders import deepgemm, ours, yardsticks
from benchmarks.contest import Entry, noting_failure
from benchmarks.report.results import SCALED_MM, Row
from benchmarks.settings import Settings
from octile.tune.problems import GemmCall, Problem
from octile_gen.shapes import Shape

SHAPES = (Shape(16, 576, 7168), Shape(1024, 512, 1024))
_BURSTS = 31
_BURST_CALLS = 200  # few enough that the host never waits for room in the launch queue


def run(settings: Settings) -> Iterator[Row]:
    for shape in SHAPES:
        problem = Problem(shape, device=settings.device)
        row: Row = {"problem": str(shape), "us": {}, "failures": {}}
        baseline = Entry(SCALED_MM, yardsticks.per_tensor_gemm)
        calls = {}
        for entry in (ours.entry(), baseline, *deepgemm.entries(shape)):
            with noting_failure(entry.contender, row["failures"]):
                _, call = entry.prepare(problem)
                burst_us(call, problem.sets, _BURST_CALLS)
                calls[entry.contender] = call
        yield row | {"us": in_turns(calls, problem.sets)}


def in_turns(calls: Mapping[str, Callable[..., Any]], sets: int) -> dict[str, float]:
    """Each call's median. In turns, a change in the host's speed meets all of them alike."""
    turns = [
        {name: burst_us(call, sets, _BURST_CALLS) for name, call in calls.items()}
        for _ in range(_BURSTS)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in calls}


def burst_us(call: GemmCall, sets: int, calls: int) -> float:
    """The host's time for each of these eager calls, which start on an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(calls):
        call(index % sets)
    return (time.perf_counter() - start) * 1e6 / calls
