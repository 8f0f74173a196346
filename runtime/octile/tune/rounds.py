"""What the searches for GEMMs and for layers share: how they time, and who wins."""

import dataclasses
from collections.abc import Mapping

from octile.tune import timing

HEAT = timing.Method(rounds=1, rest_ms=0, warm_ms=0.1, timed_ms=0.3, graph_calls=8)
FINAL = timing.Method(rounds=3, rest_ms=0, warm_ms=0.3, timed_ms=0.8, graph_calls=32)
# A card that multiplies without a rest lowers its clock, which would favour the earlier entrants.
HEAVY_FLOPS = 3e10
_REST_PER_BUSY = 3
_FLOPS_PER_MS = 1.2e12
_SMALLEST_GAIN = 0.01  # below this, a difference is noise


def rested(method: timing.Method, flops: int, sets: int) -> timing.Method:
    if flops < HEAVY_FLOPS:
        return method
    # A sample replays each set at least twice.
    busy_ms = max(method.warm_ms + method.timed_ms, 2 * sets * flops / _FLOPS_PER_MS)
    return dataclasses.replace(method, rest_ms=_REST_PER_BUSY * busy_ms)


def fastest(times: Mapping[timing.Key, float], incumbent: timing.Key) -> timing.Key:
    """The incumbent, unless another is clearly faster."""
    return min(times, key=lambda each: times[each] * (1 + _SMALLEST_GAIN * (each != incumbent)))
