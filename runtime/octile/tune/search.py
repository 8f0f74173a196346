"""Times the ways to run one shape."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import octile
from octile import timing
from octile._problems import TOLERANCE, Problem
from octile_gen.rules.files import Choice

_SPLITS = {"data_parallel": (1,), "split_k": range(2, 9), "stream_k": (2, 3, 4, 6, 8, 16)}
_BANDS = (2, 3, 4, 6, 8, 12, 16, 64)
_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in _BANDS]
# If a tile's K fits in shared memory, these let a CTA keep one operand from tile to tile.
_KEEPING_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in (1, 64)]
_LONGEST_KEPT_K = 1024
_FINALISTS = 4
_SMALLEST_GAIN = 0.01  # below this, a difference is noise
_L2_BYTES = 30_000_000  # the raster matters only to tensors that outsize the cache

_HEAT = timing.Method(rounds=1, rest_ms=0, warm_ms=0.1, timed_ms=0.3, graph_calls=8)
_FINAL = timing.Method(rounds=3, rest_ms=0, warm_ms=0.3, timed_ms=0.8, graph_calls=32)
# A card that multiplies without a rest lowers its clock, which would favour the earlier entrants.
HEAVY_FLOPS = 3e10
_REST_PER_BUSY = 3
_FLOPS_PER_MS = 1.2e12


@dataclass(frozen=True)
class Outcome:
    best: Choice
    best_us: float
    dispatched_us: float  # of the library's own choice
    menu_best: Choice  # leaving out the instances beyond the menu
    menu_us: float
    samples: dict[Choice, float]  # a quick time of everything tried
    wrong: list[Choice]


def options_of(choice: Choice) -> octile.Options:
    return octile.Options(
        choice.kernel, choice.schedule, choice.splits, choice.raster, choice.swizzle or None
    )


def search(problem: Problem, within: float = math.inf, beyond: Container[str] = ()) -> Outcome:
    """Tries every legal choice whose estimate is at most `within` times the menu's lowest.

    The instances `beyond` the menu have heats of their own, and must beat the menu's best clearly.
    """
    estimates = dict(legal_choices(problem))
    plan = problem.plan()
    dispatched = Choice(plan.kernel, plan.schedule, plan.splits, plan.raster, plan.swizzle)
    # Instances that the cost model doesn't cover run only in a search without a bound.
    known = (us for choice, us in estimates.items() if us and choice.kernel not in beyond)
    cutoff = within * min(known, default=math.inf)
    entrants = [choice for choice, us in estimates.items() if (us or math.inf) <= cutoff]
    samples: dict[Choice, float] = {}
    wrong = []

    def enter(choice: Choice) -> None:
        call = problem.call(options_of(choice))
        if problem.error(call) <= TOLERANCE:
            samples[choice] = timing.measure(call, problem.sets, _rested(_HEAT, problem))
        else:
            wrong.append(choice)

    for choice in dict.fromkeys([dispatched, *entrants]):
        enter(choice)
    on_menu = [choice for choice in samples if choice.kernel not in beyond]
    if not on_menu:
        raise octile.OctileError(f"every instance gave a wrong result for {problem.shape}")
    finalists = []
    for heat in filter(None, (on_menu, [choice for choice in samples if choice.kernel in beyond])):
        leaders = sorted(heat, key=samples.__getitem__)[:_FINALISTS]
        rasters = list(_rasters(problem, leaders))
        for choice in rasters:
            enter(choice)
        finalists += leaders + sorted(samples.keys() & rasters, key=samples.__getitem__)[:2]
    if dispatched in samples:
        finalists.append(dispatched)
    final = _rested(_FINAL, problem)
    replays = {
        choice: timing.Replay(problem.call(options_of(choice)), problem.sets, final)
        for choice in dict.fromkeys(finalists)
    }
    times = timing.compare(replays, final)
    menu_best = _fastest({c: us for c, us in times.items() if c.kernel not in beyond}, dispatched)
    best = _fastest({c: times[c] for c in times if c.kernel in beyond or c == menu_best}, menu_best)
    dispatched_us = times.get(dispatched, math.inf)
    return Outcome(best, times[best], dispatched_us, menu_best, times[menu_best], samples, wrong)


def _fastest(times: dict[Choice, float], incumbent: Choice) -> Choice:
    return min(times, key=lambda each: times[each] * (1 + _SMALLEST_GAIN * (each != incumbent)))


def _rasters(problem: Problem, finalists: list[Choice]) -> Iterator[Choice]:
    shape = problem.shape
    if min(shape.m, shape.n) <= 512 or problem.bytes <= _L2_BYTES:
        return
    trials = [(finalists[0], raster) for raster in _RASTERS]
    if shape.layout == "dense" and shape.k <= _LONGEST_KEPT_K:
        trials += itertools.product(finalists, _KEEPING_RASTERS)
    for choice, (raster, band) in dict.fromkeys(trials):
        yield dataclasses.replace(choice, raster=raster, swizzle=band)


def _rested(method: timing.Method, problem: Problem) -> timing.Method:
    if problem.flops < HEAVY_FLOPS:
        return method
    # A sample replays each set at least twice.
    busy_ms = max(
        method.warm_ms + method.timed_ms, 2 * problem.sets * problem.flops / _FLOPS_PER_MS
    )
    return dataclasses.replace(method, rest_ms=_REST_PER_BUSY * busy_ms)


def legal_choices(problem: Problem) -> Iterator[tuple[Choice, float]]:
    """Each with its estimate, leaving out those that only repeat another's launch."""
    for kernel in octile.kernels():
        launches = set()
        for schedule in kernel.manifest.get("schedules", ()):
            for splits in _SPLITS[schedule]:
                choice = Choice(kernel.name, schedule, splits)
                try:
                    plan = problem.plan(options_of(choice))
                except octile.OctileError:
                    continue
                # Stream-K's workspace tells how many CTAs it spreads over; none means no spreading.
                launch = (plan.workspace_bytes, splits if schedule == "split_k" else 1)
                if launch not in launches and splits <= -(-problem.shape.k // 128):
                    launches.add(launch)
                    yield choice, plan.estimated_us
