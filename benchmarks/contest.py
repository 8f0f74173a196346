"""Checks and times several contenders on one problem."""

import abc
import dataclasses
import functools
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import worker
from benchmarks.report.results import NOT_OURS, OPTIONAL_PEERS, PEERS, Row
from octile.tune import timing
from octile.tune.timing_in_model import Feed

_FINALISTS = 3
_FINALIST_MARGIN = 1.1
_FEED = "the kernels that write the inputs"

_printed_failures: set[tuple[str, str]] = set()


class DeviceLostError(RuntimeError):
    """A fault on the GPU, after which this process can run nothing more there."""


@dataclass(frozen=True)
class Entry:
    """One way in which a contender runs a problem. A contender is credited with its fastest."""

    contender: str
    prepare: Callable[..., Any]  # each workload says what this takes and returns
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.contender} ({self.variant})" if self.variant else self.contender


@dataclass(frozen=True)
class Settings:
    """What the command line tells the measurements."""

    method: timing.Method = timing.FULL
    peers: tuple[str, ...] = OPTIONAL_PEERS  # with none of them, Octile runs alone
    layouts: bool = False  # also time Octile's padded layouts
    yardsticks: bool = False
    compiled_casts: bool = True
    tokens: tuple[int, ...] = ()  # only the layers with these numbers; empty means all
    experts: tuple[int, ...] = ()
    formats: tuple[str, ...] = ()
    model_layers: int = 24
    models: tuple[str, ...] = ()  # only these in vLLM; empty means all
    device: str = "cuda"

    def admitted(self, entries: Sequence[Entry]) -> list[Entry]:
        unwanted = tuple(set(OPTIONAL_PEERS) - set(self.peers)) if self.peers else NOT_OURS
        return [entry for entry in entries if not entry.contender.startswith(unwanted)]


class Workload(abc.ABC):
    """The operands of one problem, in enough sets that a call finds none of them in L2."""

    sets: int
    facts: Row  # the problem's name and sizes, as they are saved
    feed: Feed | None = None  # rewrites the inputs before every call, as in a model

    @abc.abstractmethod
    def checked_call(self, entry: Entry) -> timing.Call | None:
        """The call to time, once its result has proved right. None if the entry doesn't apply."""

    def feed_call(self) -> timing.Call | None:
        """The kernels that write a call's inputs, whose time is subtracted."""
        return self.feed.write if self.feed else None

    def plan(self, ours: Entry) -> Row:
        """How Octile's entry runs the problem."""
        return {}


def relative_error(result: Tensor, expected: Tensor, dim: int | None = None) -> float:
    """In the L2 norm. With `dim`, it is the largest error of a slice along that dimension."""
    result, expected = result.float(), expected.float()
    return float(((result - expected).norm(dim=dim) / expected.norm(dim=dim)).max())


def check_error(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ArithmeticError(f"wrong result: relative error {error:.2g}")


@contextmanager
def attempt(
    name: str, failures: dict[str, str], seconds: float = worker.HOST_SECONDS
) -> Iterator[None]:
    """Turns an exception into an item of `failures`, unless it has left the GPU unusable."""
    worker.announce(name, seconds)
    try:
        yield
    except Exception as error:
        failures[name] = worker.first_line(error)
        if (name, failures[name]) not in _printed_failures:
            _printed_failures.add((name, failures[name]))
            traceback.print_exc()
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            raise DeviceLostError(f"{name} left the GPU unusable: {failures[name]}") from error


def hold(workload: Workload, entries: Sequence[Entry], method: timing.Method) -> Row:
    """Each contender's microseconds and fastest variant, and why any entry has no time."""
    failures: dict[str, str] = {}
    calls: dict[Entry, timing.Call] = {}
    for entry in entries:
        with attempt(str(entry), failures):
            if call := workload.checked_call(entry):
                calls[entry] = workload.feed.before(call) if workload.feed else call
    # Graphs are captured only now: an entry's first call may move vLLM's shared workspace.
    replays: dict[Entry, timing.Replay] = {}
    for entry, call in calls.items():
        with attempt(str(entry), failures, worker.GPU_SECONDS):
            replays[entry] = _AnnouncedReplay(str(entry), call, workload.sets, method)
    worker.announce()
    # A launch's cost drifts within a process, so what is subtracted takes turns with the entries.
    feed = Entry(_FEED, workload.feed_call)
    if call := workload.feed_call():
        replays[feed] = _AnnouncedReplay("", call, workload.sets, method)
    times = _race(replays, method)
    feed_us = times.pop(feed, 0.0)
    fastest = _fastest_of_each(times)
    return workload.facts | {
        "us": {entry.contender: times[entry] - feed_us for entry in fastest},
        "variants": {entry.contender: entry.variant for entry in fastest if entry.variant},
        "feed_us": feed_us,
        "failures": failures,
    }


def shortlist(quick_times: Mapping[Entry, float]) -> tuple[list[Entry], list[Entry]]:
    """The entries that may turn out to be the best peer, and the fastest of each other peer.

    Only the first decide a speedup, so only they are worth every round.
    """
    limit = _FINALIST_MARGIN * min(quick_times.values(), default=0.0)
    ranked = sorted(quick_times, key=quick_times.__getitem__)
    finalists = [entry for entry in ranked if quick_times[entry] <= limit][:_FINALISTS]
    in_final = {entry.contender for entry in finalists}
    return finalists, [e for e in _fastest_of_each(quick_times) if e.contender not in in_final]


def in_turns(samplers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each sampler's median, after one round that warms up.

    The samplers take turns, so that a change in the host's speed affects all of them alike.
    """
    _, *turns = [{name: sample() for name, sample in samplers.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in samplers}


def host_us(
    calls: Mapping[str, timing.Call], sets: int, bursts: int, burst_calls: int
) -> dict[str, float]:
    """What each eager call costs the host, in bursts that start on an idle GPU."""

    def burst(call: timing.Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(burst_calls):
            call(index % sets)
        return (time.perf_counter() - start) * 1e6 / burst_calls

    return in_turns({name: functools.partial(burst, call) for name, call in calls.items()}, bursts)


def _race(replays: Mapping[Entry, timing.Replay], method: timing.Method) -> dict[Entry, float]:
    peers = {entry: replay for entry, replay in replays.items() if entry.contender in PEERS}
    finalists, others = shortlist(timing.compare(peers, timing.QUICK))
    finalists += [entry for entry in replays if entry not in peers]
    times = timing.compare({entry: replays[entry] for entry in finalists}, method)
    once = dataclasses.replace(method, rounds=1)
    return times | timing.compare({entry: replays[entry] for entry in others}, once)


def _fastest_of_each(times: Mapping[Entry, float]) -> list[Entry]:
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    return list({entry.contender: entry for entry in slowest_first}.values())


class _AnnouncedReplay(timing.Replay):
    """Names its entry before each sample, so that a stall is blamed on the right one."""

    def __init__(self, name: str, call: timing.Call, sets: int, method: timing.Method) -> None:
        super().__init__(call, sets, method)
        self._name = name

    def sample(self, method: timing.Method = timing.FULL) -> float:
        worker.announce(self._name, worker.GPU_SECONDS)
        return super().sample(method)
