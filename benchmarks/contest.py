"""Checks and times several contenders on one problem."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from benchmarks.report.results import PEERS, Row
from octile.tune import timing
from octile.tune.problems import TOLERANCE, GemmCall, Problem

_FINALISTS = 3
_FINALIST_MARGIN = 1.1

Runner = tuple[Problem, GemmCall]
AnyLayer = TypeVar("AnyLayer")


class DeviceLostError(RuntimeError):
    """A fault on the GPU, after which this process can run nothing more there."""


class Entrant:
    """One way in which a contender runs a problem. A contender is credited with its fastest."""

    contender: str
    variant: str

    def __str__(self) -> str:
        return f"{self.contender} ({self.variant})" if self.variant else self.contender


AnyEntrant = TypeVar("AnyEntrant", bound=Entrant)


@dataclass(frozen=True)
class Entry(Entrant):
    """For one GEMM."""

    contender: str
    prepare: Callable[[Problem], Runner]  # gives the problem as laid out for the call, and the call
    variant: str = ""
    checked: bool = True  # yardsticks do less work, so their results differ

    def checked_runner(self, problem: Problem) -> Runner:
        problem, call = self.prepare(problem)
        if self.checked and (error := problem.error(call)) > TOLERANCE:
            raise ArithmeticError(f"wrong result: relative error {error:.2g}")
        return problem, call


@dataclass(frozen=True)
class FedEntry(Entrant, Generic[AnyLayer]):
    """For a layer whose inputs a `timing_in_model.Feed` writes."""

    contender: str
    prepare: Callable[[AnyLayer], GemmCall | None]  # None if this variant does not apply
    variant: str = ""


@contextmanager
def noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    """Turns an exception into an entry of `failures`, unless it has cost us the device."""
    try:
        yield
    except Exception as error:
        failures[name] = str(error).strip().partition("\n")[0] or type(error).__name__
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError:
            raise DeviceLostError(f"{name} left the GPU unusable: {failures[name]}") from error


def hold(problem: Problem, entries: Sequence[Entry], method: timing.Method) -> Row:
    """Each contender's microseconds and fastest variant, and why any entry has no time."""
    failures: dict[str, str] = {}
    replays: dict[Entry, timing.Replay] = {}
    for entry in entries:
        with noting_failure(str(entry), failures):
            laid_out, call = entry.checked_runner(problem)
            replays[entry] = timing.Replay(call, laid_out.sets, method)
    return {
        "problem": str(problem.shape),
        "shape": dataclasses.asdict(problem.shape),
        "flops": problem.flops,
        "bytes": problem.bytes,
        **race(replays, method),
        "failures": failures,
    }


def race(replays: dict[AnyEntrant, timing.Replay], method: timing.Method) -> Row:
    """Each contender's microseconds and fastest variant."""
    peers = {entry: replay for entry, replay in replays.items() if entry.contender in PEERS}
    finalists, also_rans = shortlist(timing.compare(peers, timing.QUICK))
    finalists += [entry for entry in replays if entry not in peers]
    times = timing.compare({entry: replays[entry] for entry in finalists}, method)
    once = dataclasses.replace(method, rounds=1)
    times |= timing.compare({entry: replays[entry] for entry in also_rans}, once)

    fastest = _fastest_of_each(times)
    return {
        "us": {entry.contender: times[entry] for entry in fastest},
        "variants": {entry.contender: entry.variant for entry in fastest if entry.variant},
    }


def shortlist(quick_times: dict[AnyEntrant, float]) -> tuple[list[AnyEntrant], list[AnyEntrant]]:
    """The entries that may turn out to be the best peer, and the fastest of each other peer.

    Only the first decide a speedup, so only they are worth every round.
    """
    limit = _FINALIST_MARGIN * min(quick_times.values(), default=0.0)
    ranked = sorted(quick_times, key=quick_times.__getitem__)
    finalists = [entry for entry in ranked if quick_times[entry] <= limit][:_FINALISTS]
    in_final = {entry.contender for entry in finalists}
    return finalists, [e for e in _fastest_of_each(quick_times) if e.contender not in in_final]


def _fastest_of_each(times: dict[AnyEntrant, float]) -> list[AnyEntrant]:
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    return list({entry.contender: entry for entry in slowest_first}.values())
