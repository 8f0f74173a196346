"""What the searches for GEMMs and for layers share: how they time choices, and which one wins.

A search screens many choices with one short timing each, and then times the fastest few with care.
"""

import dataclasses
from collections.abc import Mapping
from typing import Generic

from octile.tune import timing

SCREENING = timing.Method(rounds=1, rest_ms=0, warm_ms=0.1, timed_ms=0.3, graph_calls=8)
FINAL = timing.Method(rounds=3, rest_ms=0, warm_ms=0.3, timed_ms=0.8, graph_calls=32)
# A card that multiplies without a rest lowers its clock, which would favour the earlier choices.
HEAVY_FLOPS = 3e10
_REST_PER_BUSY = 3
_FLOPS_PER_MS = 1.2e12
_SMALLEST_GAIN = 0.01  # below this, a difference is noise


@dataclasses.dataclass(frozen=True)
class Outcome(Generic[timing.Key]):
    """The result of one shape's search. Times are in microseconds."""

    best: timing.Key
    best_us: float
    dispatched_us: float  # of the library's own choice
    samples: dict[timing.Key, float]  # the screening's time of every choice that it tried
    wrong: list[timing.Key]  # the choices that gave a wrong result
    menu_best: timing.Key  # the best without the instances that `--search` built
    menu_us: float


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
