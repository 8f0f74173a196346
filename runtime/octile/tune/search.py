"""Times the ways to run one shape."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator, Mapping

import octile
from octile.scaled import ceil_div
from octile.tune import timing, timing_in_model
from octile.tune.problems import BLOCK
from octile.tune.rounds import (
    FINAL,
    GemmProblem,
    Outcome,
    Screening,
    kernels_for,
    options_of,
    rested,
)
from octile_gen.rules.files import Choice

_SPLITS = {"data_parallel": (1,), "split_k": range(2, 9), "stream_k": (2, 3, 4, 6, 8, 16)}
_BANDS = (2, 3, 4, 6, 8, 12, 16, 64)
_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in _BANDS]
# If a tile's K fits in shared memory, these let a CTA keep one operand from tile to tile.
_KEEPING_RASTERS = [(raster, band) for raster in ("along_m", "along_n") for band in (1, 64)]
_LONGEST_KEPT_K = 1024
_FINALISTS = 5
# The weight of the time back to back in a finalist's score. It counts because a GEMM starts early
# behind Octile's own cast or norm, as it does behind another GEMM.
_BACK_TO_BACK_SHARE = 0.25
# A rival is dropped if it gains less than _SMALL_GAIN and loses over _MOST_LOSS back to back.
_SMALL_GAIN, _MOST_LOSS = 1.015, 1.05
_L2_BYTES = 30_000_000  # the raster matters only to tensors that outsize the cache


def search(
    problem: GemmProblem, within: float = math.inf, beyond: Container[str] = ()
) -> Outcome[Choice]:
    """Tries every legal choice whose estimate is at most `within` times the menu's lowest.

    Each is timed as in a model, unless the shape asks for calls back to back. The instances
    `beyond` the menu are screened apart, and must beat the menu's best clearly.
    """
    estimates = dict(legal_choices(problem))
    plan = problem.plan()
    dispatched = Choice(plan.kernel, plan.schedule, plan.splits, plan.raster, plan.swizzle)
    # Instances that the cost model doesn't cover run only in a search without a bound.
    known = (us for choice, us in estimates.items() if us and choice.kernel not in beyond)
    cutoff = within * min(known, default=math.inf)
    candidates = [choice for choice, us in estimates.items() if (us or math.inf) <= cutoff]
    timed, feed = (problem, None) if problem.shape.back_to_back else problem.fed()
    screening = Screening[Choice](timed, feed, min(problem.sets, timing.set_count(problem.bytes)))
    ranked = screening.time([dispatched, *candidates])
    finalists = screening.time([dispatched])
    for is_new in (False, True):
        if leaders := [each for each in ranked if (each.kernel in beyond) == is_new][:_FINALISTS]:
            finalists += leaders + screening.time(_rasters(problem, leaders))[:2]

    final = rested(FINAL, problem.flops, problem.sets)
    options = {choice: options_of(choice) for choice in finalists}
    replays = {c: timing.Replay(problem.call(o), problem.sets, final) for c, o in options.items()}
    times = back_to_back = timing.compare(replays, final)
    if feed:
        calls = {choice: timed.call(each) for choice, each in options.items()}
        times = scores(timing_in_model.compare(calls, feed, final), back_to_back, dispatched)
    return screening.outcome(times, dispatched, beyond)


def scores(
    in_model: Mapping[Choice, float], back_to_back: Mapping[Choice, float], incumbent: Choice
) -> dict[Choice, float]:
    """Blends the two times, and drops the rivals that gain little and lose much back to back."""
    blend = {c: us + _BACK_TO_BACK_SHARE * (back_to_back[c] - us) for c, us in in_model.items()}
    return {
        choice: us
        for choice, us in blend.items()
        if incumbent not in blend
        or _SMALL_GAIN * us <= blend[incumbent]
        or back_to_back[choice] <= _MOST_LOSS * back_to_back[incumbent]
    }


def _rasters(problem: GemmProblem, finalists: list[Choice]) -> Iterator[Choice]:
    shape = problem.shape
    if min(shape.m, shape.n) <= 512 or problem.bytes <= _L2_BYTES:
        return
    # The instances for uncast input have bands of any width, but only one direction.
    trials = [(finalists[0], each) for each in _RASTERS if not shape.is_uncast or "along_n" in each]
    if shape.layout == "dense" and shape.k <= _LONGEST_KEPT_K and not shape.is_uncast:
        trials += itertools.product(finalists, _KEEPING_RASTERS)
    for choice, (raster, band) in trials:
        yield dataclasses.replace(choice, raster=raster, swizzle=band)


def legal_choices(problem: GemmProblem) -> Iterator[tuple[Choice, float]]:
    """Each with its estimate, leaving out those that only repeat another's launch.

    The library refuses the instances that gate or gather, and the schedules that a layout lacks.
    """
    for kernel in kernels_for(problem.shape):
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
                if launch not in launches and splits <= ceil_div(problem.shape.k, BLOCK):
                    launches.add(launch)
                    yield choice, plan.estimated_us
