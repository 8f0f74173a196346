"""Times the ways to run one shape."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Generic

import octile
from octile.tune import timing, timing_in_model
from octile.tune.problems import TOLERANCE, Problem
from octile.tune.rounds import FINAL, HEAT, fastest, rested
from octile.tune.rounds import HEAVY_FLOPS as HEAVY_FLOPS
from octile_gen.rules.files import Choice

_SPLITS = {"data_parallel": (1,), "split_k": range(2, 9), "stream_k": (2, 3, 4, 6, 8, 16)}
_BANDS = (2, 3, 4, 6, 8, 12, 16, 64)
_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in _BANDS]
# If a tile's K fits in shared memory, these let a CTA keep one operand from tile to tile.
_KEEPING_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in (1, 64)]
_LONGEST_KEPT_K = 1024
_FINALISTS = 5
# Of a finalist's time. Behind Octile's own cast or norm, a GEMM starts early, as it does there.
_BACK_TO_BACK_SHARE = 0.25
_L2_BYTES = 30_000_000  # the raster matters only to tensors that outsize the cache


@dataclass(frozen=True)
class Outcome(Generic[timing.Key]):
    best: timing.Key
    best_us: float
    dispatched_us: float  # of the library's own choice
    samples: dict[timing.Key, float]  # a quick time of everything tried
    wrong: list[timing.Key]
    menu_best: timing.Key | None = None  # leaving out the instances beyond the menu
    menu_us: float = math.inf


def options_of(choice: Choice) -> octile.Options:
    return octile.Options(
        choice.kernel, choice.schedule, choice.splits, choice.raster, choice.swizzle or None
    )


def search(
    problem: Problem, within: float = math.inf, beyond: Container[str] = ()
) -> Outcome[Choice]:
    """Tries every legal choice whose estimate is at most `within` times the menu's lowest.

    Each is timed as in a model. The instances `beyond` the menu have heats of their own, and must
    beat the menu's best clearly.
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
    heat_sets = min(problem.sets, timing.set_count(problem.bytes))
    quick, final = (
        rested(HEAT, problem.flops, heat_sets),
        rested(FINAL, problem.flops, problem.sets),
    )
    fed, feed = problem.fed()
    feed_us = timing.measure(feed.write, heat_sets, HEAT)

    def enter(choice: Choice) -> None:
        call = fed.call(options_of(choice))
        if fed.error(call) <= TOLERANCE:
            samples[choice] = timing.measure(feed.before(call), heat_sets, quick) - feed_us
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
    options = {choice: options_of(choice) for choice in finalists}
    in_model = timing_in_model.compare({c: fed.call(o) for c, o in options.items()}, feed, final)
    replays = {c: timing.Replay(problem.call(o), problem.sets, final) for c, o in options.items()}
    times = {
        choice: in_model[choice] + _BACK_TO_BACK_SHARE * (us - in_model[choice])
        for choice, us in timing.compare(replays, final).items()
    }
    menu_best = fastest({c: us for c, us in times.items() if c.kernel not in beyond}, dispatched)
    best = fastest({c: times[c] for c in times if c.kernel in beyond or c == menu_best}, menu_best)
    dispatched_us = times.get(dispatched, math.inf)
    return Outcome(best, times[best], dispatched_us, samples, wrong, menu_best, times[menu_best])


def _rasters(problem: Problem, finalists: list[Choice]) -> Iterator[Choice]:
    shape = problem.shape
    if min(shape.m, shape.n) <= 512 or problem.bytes <= _L2_BYTES:
        return
    trials = [(finalists[0], raster) for raster in _RASTERS]
    if shape.layout == "dense" and shape.k <= _LONGEST_KEPT_K:
        trials += itertools.product(finalists, _KEEPING_RASTERS)
    for choice, (raster, band) in dict.fromkeys(trials):
        yield dataclasses.replace(choice, raster=raster, swizzle=band)


def kernels_for(format: str) -> list[octile.KernelInfo]:
    """Forced, a plain instance runs an MX `b` too, by folding it. No rule can ask for that."""
    return [each for each in octile.kernels() if each.manifest.get("format", "fp8") == format]


def legal_choices(problem: Problem) -> Iterator[tuple[Choice, float]]:
    """Each with its estimate, leaving out those that only repeat another's launch.

    The library refuses the instances that gate or gather, and the schedules that a layout lacks.
    """
    for kernel in kernels_for(problem.shape.format):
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
