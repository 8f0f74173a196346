"""What linear and expert layers have in common.

An entry's `prepare` takes the layer and returns a `Call`, or None if it doesn't apply.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks import worker
from benchmarks.contest import Entry, Workload, check_error, relative_error
from octile.tune import timing
from octile.tune.timing_in_model import Feed

BLOCK = 128
FEW_TOKENS = 128  # up to here a layer's time is that of reading its weights
_TOLERANCE = 0.1  # of a token's relative error; the two casts to FP8 cause about 0.05


class Layer(Workload):
    """Contenders read `feed.tensors`, which a plain kernel rewrites before every call."""

    expected: Tensor  # for the first set of inputs, in float32 on the dequantized weights

    def __init__(self, input_sets: Sequence[Sequence[Tensor]]) -> None:
        self.feed, self.sets = Feed(input_sets), len(input_sets)
        self.x = self.feed.tensors[0]

    def checked_call(self, entry: Entry) -> timing.Call | None:
        if not (call := entry.prepare(self)):
            return None
        result = call(0)
        worker.announce(str(entry), worker.GPU_SECONDS)
        torch.cuda.synchronize()  # on every stream, so that a fault is blamed on this entry
        check_error(relative_error(result, self.expected, dim=1), _TOLERANCE)
        result.fill_(torch.nan)  # the next entry may be given this memory
        return self.feed.before(call)

    def feed_us(self, method: timing.Method) -> float:
        return self.feed.alone_us(method)
