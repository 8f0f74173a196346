"""Times GPU calls on cold inputs, by replaying CUDA graphs.

A call takes the index of one of several sets of inputs and outputs, which together outsize the L2
cache. A graph holds whole passes over the sets, back to back, so neither the host nor the cache
shows in the result.
"""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

COLD_BYTES = 160_000_000
_STREAMED_FACTOR, _ENOUGH_STREAMED_SETS = 6, 64
_ALLOCATION_BYTES = 512

Call = Callable[[int], object]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Method:
    """How long to measure. A sample rests, replays untimed, then times further replays."""

    rounds: int = 7
    rest_ms: float = 30.0
    warm_ms: float = 1.0
    timed_ms: float = 4.0
    graph_calls: int = 64  # a graph grows to this many calls, or until it lasts `warm_ms`


FULL = Method()
QUICK = Method(rounds=3, rest_ms=0.0, warm_ms=0.1, timed_ms=0.3, graph_calls=1)


def set_count(bytes_per_set: int) -> int:
    """How many sets a call must rotate over to find none of its data in L2."""
    return max(2, COLD_BYTES // max(bytes_per_set, 1) + 1)


def streamed_set_count(bytes_per_set: int) -> int:
    """The same for a GEMM with few rows, which loads its weights with the hint to evict them first.

    Those push out nothing else, so the starts of the rows, which it prefetches without a hint, must
    outsize L2 by themselves. With too few sets such a call seems up to 1 us faster than it is.
    """
    count = set_count(bytes_per_set // _STREAMED_FACTOR)
    return max(min(count, _ENOUGH_STREAMED_SETS), set_count(bytes_per_set))


def copies(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """`count` copies with the tensor's strides, made with one allocation and one launch."""
    span = max(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = _ALLOCATION_BYTES // tensor.element_size()
    pitch = math.ceil(span / step) * step
    stack = tensor.new_empty(count * pitch)
    stack = stack.as_strided((count, *tensor.shape), (pitch, *tensor.stride()))
    return stack.copy_(tensor).unbind()


class Replay:
    """A captured graph of `call(0)` to `call(sets - 1)`, ready to be sampled."""

    def __init__(self, call: Call, sets: int, method: Method = FULL) -> None:
        self._call = call  # owns the tensors that the graph points to
        self._capture(sets, passes=1)
        passes = min(method.graph_calls / sets, method.warm_ms / self._replay_ms)
        if passes > 1:
            self._capture(sets, math.ceil(passes))

    def sample(self, method: Method = FULL) -> float:
        """One measurement, in microseconds a call."""
        if method.rest_ms:
            time.sleep(method.rest_ms / 1e3)
        warm = max(1, round(method.warm_ms / self._replay_ms))
        timed = max(1, round(method.timed_ms / self._replay_ms))
        return self._time_ms(warm, timed) * 1e3 / (timed * self._calls)

    def _capture(self, sets: int, passes: int) -> None:
        self._calls = sets * passes
        # A result lives until its set comes round again: a reused output would stay in L2.
        self._results: list[object] = [None] * sets
        self._graph = torch.cuda.CUDAGraph()
        stream, pool_owner = capture_context(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._call(0)  # compiles, and allocates what libraries keep per stream
            self._graph.capture_begin(pool_owner.pool(), capture_error_mode="relaxed")
            try:
                for index in range(self._calls):
                    self._results[index % sets] = self._call(index % sets)
            except BaseException:
                capture_context.cache_clear()  # a broken capture can leave its pool unusable
                raise
            finally:
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._replay_ms = self._time_ms(warm=1, timed=1)

    def _time_ms(self, warm: int, timed: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(warm):
            self._graph.replay()
        start.record()
        for _ in range(timed):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))


def compare(replays: Mapping[Key, Replay], method: Method = FULL) -> dict[Key, float]:
    """Each contender's median in microseconds, over rounds that rotate their order."""
    order = list(replays)
    samples: dict[Key, list[float]] = {key: [] for key in order}
    for _ in range(method.rounds):
        for key in order:
            samples[key].append(replays[key].sample(method))
        order = order[1:] + order[:1]
    return {key: statistics.median(times) for key, times in samples.items()}


def measure(call: Call, sets: int, method: Method = FULL) -> float:
    """The microseconds that one call takes."""
    return compare({0: Replay(call, sets, method)}, method)[0]


@functools.cache
def capture_context(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream to capture on, and a graph that keeps one memory pool alive for all others.

    `torch.cuda.graph` would empty the allocator's cache for each capture, which takes far longer
    than a quick sample; without that, a pool per graph would pile up.
    """
    stream, pool_owner = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        pool_owner.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=device)
        pool_owner.capture_end()
    return stream, pool_owner
