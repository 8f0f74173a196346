"""What the searches for GEMMs and for layers share: how they time choices, and which one wins.

A search screens many choices with one short timing each, and then times the fastest few with care.
"""

import dataclasses
import math
from collections.abc import Container, Iterable, Mapping
from typing import Generic, TypeVar

import octile
from octile.tune import timing
from octile.tune.layer_problem import LayerProblem
from octile.tune.linear_problem import LinearProblem
from octile.tune.problems import Problem
from octile.tune.timing_in_model import Feed
from octile_gen.rules.files import Choice, LayerChoice
from octile_gen.shapes import AnyShape

SCREENING = timing.Method(rounds=1, rest_ms=0, warm_ms=0.1, timed_ms=0.3, graph_calls=8)
FINAL = timing.Method(rounds=3, rest_ms=0, warm_ms=0.3, timed_ms=0.8, graph_calls=32)
# A card that multiplies without a rest lowers its clock, which would favour the earlier choices.
HEAVY_FLOPS = 3e10
_REST_PER_BUSY = 3
_FLOPS_PER_MS = 1.2e12
_SMALLEST_GAIN = 0.01  # below this, a difference is noise

GemmProblem = Problem | LinearProblem
AnyProblem = GemmProblem | LayerProblem
AnyChoice = TypeVar("AnyChoice", Choice, LayerChoice)


@dataclasses.dataclass(frozen=True)
class Outcome(Generic[AnyChoice]):
    """The result of one shape's search. Times are in microseconds."""

    best: AnyChoice
    menu_best: AnyChoice  # the best without the instances that `--search` built
    times: Mapping[AnyChoice, float]  # of the finalists
    dispatched_us: float  # of the library's own choice
    samples: dict[AnyChoice, float]  # the screening's time of every choice that it tried
    wrong: list[AnyChoice]  # the choices that gave a wrong result


class Screening(Generic[AnyChoice]):
    """Checks and quickly times choices, each once. Without a feed, calls run back to back."""

    def __init__(self, problem: AnyProblem, feed: Feed | None, sets: int) -> None:
        self.samples: dict[AnyChoice, float] = {}
        self.wrong: list[AnyChoice] = []
        self.problem, self.method = problem, rested(SCREENING, problem.flops, sets)
        self._feed, self._sets = feed, sets
        self._feed_us = timing.measure(feed.write, sets, SCREENING) if feed else 0

    def time(self, choices: Iterable[AnyChoice]) -> list[AnyChoice]:
        """Returns those that give the right result, the fastest first."""
        wanted = dict.fromkeys(choices)
        for choice in wanted:
            if choice in self.samples or choice in self.wrong:
                continue
            call = self.problem.call(options_of(choice))
            if self.problem.error(call) <= self.problem.tolerance:
                fed = self._feed.before(call) if self._feed else call
                self.samples[choice] = timing.measure(fed, self._sets, self.method) - self._feed_us
            else:
                self.wrong.append(choice)
        return sorted(filter(self.samples.__contains__, wanted), key=self.samples.__getitem__)

    def outcome(
        self,
        times: Mapping[AnyChoice, float],
        dispatched: AnyChoice,
        beyond: Container[str],
        barred: Container[AnyChoice] = (),
    ) -> Outcome[AnyChoice]:
        """The winner of the final. An instance `beyond` the menu must beat its best clearly."""
        allowed = {choice: us for choice, us in times.items() if choice not in barred}
        on_menu = {c: us for c, us in allowed.items() if not any(k in beyond for k in c.kernels)}
        if not on_menu:
            raise octile.OctileError(f"every choice gave a wrong result for {self.problem.shape}")
        menu_best = fastest(on_menu, dispatched)
        rivals = {c: us for c, us in allowed.items() if c == menu_best or c not in on_menu}
        best, dispatched_us = fastest(rivals, menu_best), times.get(dispatched, math.inf)
        return Outcome(best, menu_best, times, dispatched_us, self.samples, self.wrong)


def options_of(choice: Choice | LayerChoice) -> octile.Options:
    """A choice's swizzle of 0 leaves that setting to the library."""
    return octile.Options(**{name: value for name, value in vars(choice).items() if value})


def kernels_for(shape: AnyShape) -> list[octile.KernelInfo]:
    """Those for its format and its input. Others can be forced to run it, but not by a rule."""
    return [
        each
        for each in octile.kernels()
        if shape.format in each.manifest.get("formats", [each.manifest.get("format", "fp8")])
        and each.manifest.get("takes_uncast", False) == shape.is_uncast
    ]


def casts_input(choice: Choice | LayerChoice) -> bool:
    """Whether, on 4-bit weights, it has an instance that `cast_input` must allow."""
    named = (each.manifest for each in octile.kernels() if each.name in choice.kernels)
    return any(each.get("a_dtype") == "e4m3" for each in named)


def rested(method: timing.Method, flops: int, sets: int) -> timing.Method:
    """The method, with pauses between its samples if the problem is heavy enough to need them."""
    if flops < HEAVY_FLOPS:
        return method
    # A sample replays each set at least twice.
    busy_ms = max(method.warm_ms + method.timed_ms, 2 * sets * flops / _FLOPS_PER_MS)
    return dataclasses.replace(method, rest_ms=_REST_PER_BUSY * busy_ms)


def fastest(times: Mapping[timing.Key, float], incumbent: timing.Key) -> timing.Key:
    """The incumbent, unless another is clearly faster."""
    return min(times, key=lambda each: times[each] * (1 + _SMALLEST_GAIN * (each != incumbent)))
