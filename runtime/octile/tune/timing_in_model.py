"""Times GPU calls as a model runs them: each behind a plain kernel that writes its inputs.

Back to back, a call can start while the one before it ends. In a model it follows a norm, an
activation or attention, which release nothing early. So here an elementwise kernel writes the
inputs before every call, and the time of those kernels alone is subtracted. Keeping the weights
cold is up to the call, as in `timing`.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octile.tune import timing

_ALIGNMENT_BYTES = 512  # of each input, as if it had its own allocation


class Feed:
    """Several sets of inputs, which take turns in the same contiguous `tensors`."""

    def __init__(self, sets: Sequence[Sequence[Tensor]]) -> None:
        self.sets = len(sets)
        sizes = (each.nbytes + -each.nbytes % _ALIGNMENT_BYTES for each in sets[0])
        *starts, end = itertools.accumulate(sizes, initial=0)
        *sources, target = sets[0][0].new_zeros((self.sets + 1, end), dtype=torch.uint8)

        def views(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)
                for start, like in zip(starts, sets[0], strict=True)
            ]

        for source, inputs in zip(sources, sets, strict=True):
            for view, tensor in zip(views(source), inputs, strict=True):
                view.copy_(tensor)
        self.tensors = views(target)
        self._sources = [source.view(torch.int32) for source in sources]
        self._target = target.view(torch.int32)
        self.write(0)

    def write(self, index: int) -> None:
        """Puts a set in `tensors` with one kernel. In a graph, `copy_` would be no kernel."""
        torch.add(self._sources[index], 0, out=self._target)

    def before(self, call: timing.Call) -> timing.Call:
        """`call`, which reads `tensors`, preceded by the writing of its set."""

        def fed(index: int) -> object:
            self.write(index)
            return call(index)

        return fed

    def alone_us(self, method: timing.Method = timing.FULL) -> float:
        """What to subtract from the time of a call that `before` returned."""
        return timing.measure(self.write, self.sets, dataclasses.replace(method, rest_ms=0.0))


def compare(
    calls: Mapping[timing.Key, timing.Call], feed: Feed, method: timing.Method = timing.FULL
) -> dict[timing.Key, float]:
    """Each call's microseconds in a model. The calls take turns."""
    replays = {
        key: timing.Replay(feed.before(call), feed.sets, method) for key, call in calls.items()
    }
    feed_us = feed.alone_us(method)
    return {key: us - feed_us for key, us in timing.compare(replays, method).items()}


def measure(call: timing.Call, feed: Feed, method: timing.Method = timing.FULL) -> float:
    """The microseconds that one call takes in a model."""
    return compare({0: call}, feed, method)[0]
