"""Checks and times a layer's contenders as in a model, in a process that may be lost."""

import collections
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from benchmarks import worker
from benchmarks.contest import FedEntry, noting_failure, race
from benchmarks.report.results import Row
from benchmarks.workloads.experts import LayerCall, check
from octile.tune import timing
from octile.tune.timing_in_model import Feed

_MOST_LOSSES = 2  # of the worker, after which their cause is left out: a new one is slow to start

_worker = worker.Worker()  # the suites share it, since vLLM is slow to import
_losses: collections.Counter[str] = collections.Counter()
_printed: set[tuple[str, str]] = set()


class FedLayer(Protocol):
    feed: Feed

    def reference(self) -> torch.Tensor:
        """The result for the first set of inputs, which it leaves in `feed`."""


AnyLayer = TypeVar("AnyLayer", bound=FedLayer)


def supervised_row(
    measure: Callable[..., Row],
    case: object,
    settings: object,
    entries: Mapping[str, FedEntry[Any]],
) -> Row:
    """Measures again without each entry that stalls, or takes the GPU or the process with it."""
    left_out = {
        name: f"left out after {_MOST_LOSSES} stalls or faults"
        for name, entry in entries.items()
        if _losses[entry.contender] >= _MOST_LOSSES
    }
    while True:
        try:
            row = _worker.call(measure, case, settings, left_out)
        except worker.WorkerLostError as lost:
            if lost.culprit not in entries:
                raise
            print(f"{lost.culprit} on {case}: {lost}", flush=True)
            left_out[lost.culprit] = str(lost)
            _losses[entries[lost.culprit].contender] += 1
        else:
            return row | {"failures": left_out | row["failures"]}


def hold(
    layer: AnyLayer,
    entries: Mapping[str, FedEntry[AnyLayer]],
    method: timing.Method,
    left_out: Collection[str],
) -> tuple[Row, dict[str, LayerCall]]:
    """The times and the failures, and the call of each entry that has a time."""
    expected = layer.reference()
    failures: dict[str, str] = {}
    calls: dict[FedEntry[AnyLayer], LayerCall] = {}
    for name, entry in entries.items():
        with attempt(name, failures):
            if name not in left_out and (call := entry.prepare(layer)):
                check(result := _first_result(name, call), expected)
                result.fill_(torch.nan)  # the next entry may be given this memory
                calls[entry] = call
    # Captured only now: a later entry's first call may move the workspace that vLLM's layers share.
    replays: dict[FedEntry[AnyLayer], timing.Replay] = {}
    for entry, call in calls.items():
        with attempt(str(entry), failures, worker.GPU_SECONDS):
            replays[entry] = _Announced(
                str(entry), layer.feed.before(call), layer.feed.sets, method
            )
    worker.announce()
    feed_us = layer.feed.alone_us(method)
    row = race(replays, method)
    row["us"] = {name: us - feed_us for name, us in row["us"].items()}
    timed = {str(entry): calls[entry] for entry in replays}
    return row | {"feed_us": feed_us, "failures": failures}, timed


def call_once(layer: AnyLayer, entry: FedEntry[AnyLayer]) -> dict[str, str]:
    """Has an entry compile its kernels. Returns its failure, if any."""
    failures: dict[str, str] = {}
    with attempt(str(entry), failures):
        if call := entry.prepare(layer):
            _first_result(str(entry), call)
    return failures


def _first_result(name: str, call: LayerCall) -> torch.Tensor:
    result = call(0)
    worker.announce(name, worker.GPU_SECONDS)
    torch.cuda.synchronize()
    return result


@contextmanager
def attempt(
    name: str, failures: dict[str, str], seconds: float = worker.HOST_SECONDS
) -> Iterator[None]:
    """One entry's step. Each new kind of failure is printed with its traceback."""
    worker.announce(name, seconds)
    with noting_failure(name, failures):
        try:
            yield
        except Exception as error:
            if (name, repr(error)) not in _printed:
                _printed.add((name, repr(error)))
                traceback.print_exc()
            raise


class _Announced(timing.Replay):
    """Names its entry before each sample, so that a stall is laid to the right one."""

    def __init__(self, name: str, call: timing.Call, sets: int, method: timing.Method) -> None:
        super().__init__(call, sets, method)
        self._name = name

    def sample(self, method: timing.Method = timing.FULL) -> float:
        worker.announce(self._name, worker.GPU_SECONDS)
        return super().sample(method)
