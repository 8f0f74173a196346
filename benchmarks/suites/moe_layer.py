"""The whole expert layer against its peers, timed as in a model."""

import collections
import functools
import statistics
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from benchmarks import worker
from benchmarks.contenders.contest import noting_failure, race
from benchmarks.contenders.moe import deepgemm, humming, ours, vllm_triton
from benchmarks.contenders.moe.layer import Layer, LayerCall, LayerCase, LayerEntry, Model, check
from benchmarks.report.results import DEEPGEMM, HUMMING, OCTILE, VLLM, Row
from benchmarks.suites import host_cost
from benchmarks.suites.settings import Settings
from octile import timing

_QWEN3_30B = Model(128, 2048, 768, 8)
_DEEPSEEK_V3_SLICED = Model(256, 7168, 256, 8)  # an eighth of each expert
_DEEPSEEK_V3_WHOLE = Model(32, 7168, 2048, 8)  # an eighth of the experts
_OTHERS = (
    Model(8, 4096, 14336, 2),  # Mixtral-8x7B
    Model(64, 2048, 1408, 6),  # DeepSeek-V2-Lite
    Model(512, 2048, 512, 10),  # Qwen3-Next
    Model(160, 5120, 384, 8),  # a quarter of each of GLM-4.5's experts
)
_TOKENS = (1, 16, 128, 1024, 4096)

CASES = {
    "moe-layer": [
        *(LayerCase(_QWEN3_30B, tokens) for tokens in _TOKENS),
        *(LayerCase(_DEEPSEEK_V3_SLICED, tokens) for tokens in (1, 16, 128, 4096)),
        *(LayerCase(_DEEPSEEK_V3_WHOLE, tokens) for tokens in (16, 1024)),
    ],
    "moe-layer-others": [
        *(LayerCase(model, tokens) for model in _OTHERS for tokens in _TOKENS),
        *(LayerCase(_QWEN3_30B, tokens, skewed=True) for tokens in _TOKENS[1:]),
        *(LayerCase(_DEEPSEEK_V3_SLICED, tokens, skewed=True) for tokens in (128, 4096)),
    ],
}
_CONTENDERS = {OCTILE: ours, VLLM: vllm_triton, HUMMING: humming, DEEPGEMM: deepgemm}
_MOST_LOSSES = 2  # of the worker, after which their cause is left out: a new one is slow to start
_HOST_BURSTS, _HOST_CALLS = 5, 50

_worker = worker.Worker()  # the suites share it, since vLLM is slow to import
_losses: collections.Counter[str] = collections.Counter()
_printed: set[tuple[str, str]] = set()


def cases_of(table: str, settings: Settings) -> list[LayerCase]:
    return [
        case
        for case in CASES.get(table, ())
        if case.tokens in (settings.tokens or [case.tokens])
        and case.model.experts in (settings.experts or [case.model.experts])
    ]


def entries(case: LayerCase, settings: Settings) -> dict[str, LayerEntry]:
    names = (OCTILE, *settings.layer_peers)
    return {str(entry): entry for name in names for entry in _CONTENDERS[name].entries(case)}


def run(table: str, settings: Settings) -> Iterator[Row]:
    for case in cases_of(table, settings):
        yield _supervised_row(case, settings)


def _supervised_row(case: LayerCase, settings: Settings) -> Row:
    """Measures again without each entry that stalls, or takes the GPU or the process with it."""
    all_entries = entries(case, settings)
    left_out = {
        name: f"left out after {_MOST_LOSSES} stalls or faults"
        for name, entry in all_entries.items()
        if _losses[entry.contender] >= _MOST_LOSSES
    }
    while True:
        try:
            row = _worker.call(measure, case, settings, left_out)
        except worker.WorkerLostError as lost:
            if lost.culprit not in all_entries:
                raise
            print(f"{lost.culprit} on {case}: {lost}", flush=True)
            left_out[lost.culprit] = str(lost)
            _losses[all_entries[lost.culprit].contender] += 1
        else:
            return row | {"failures": left_out | row["failures"]}


def measure(case: LayerCase, settings: Settings, left_out: Collection[str] = ()) -> Row:
    layer, method = Layer(case, settings.device), settings.method
    expected = layer.reference()
    failures: dict[str, str] = {}
    calls: dict[LayerEntry, LayerCall] = {}
    for name, entry in entries(case, settings).items():
        with _attempt(name, failures):
            if name not in left_out and (call := entry.prepare(layer)):
                check(result := _first_result(name, call), expected)
                result.fill_(torch.nan)  # the next entry may be given this memory
                calls[entry] = call
    # Captured only now: a later entry's first call may move the workspace that vLLM's layers share.
    replays: dict[LayerEntry, timing.Replay] = {}
    for entry, call in calls.items():
        with _attempt(str(entry), failures, worker.GPU_SECONDS):
            replays[entry] = _Announced(
                str(entry), layer.feed.before(call), layer.feed.sets, method
            )
    worker.announce()
    feed_us = layer.feed.alone_us(method)
    row = race(replays, method)
    row["us"] = {name: us - feed_us for name, us in row["us"].items()}
    for entry in replays:
        if entry.contender == OCTILE:
            with _attempt(OCTILE, failures, worker.GPU_SECONDS):
                row |= {"host_us": _host_us(calls[entry])} | ours.plan(case)
    return row | {
        "problem": str(case),
        "layer": vars(case.model) | {"tokens": case.tokens, "skewed": case.skewed},
        "flops": 2 * case.choices * case.model.expert_bytes,
        "bytes": layer.weight_bytes,
        "feed_us": feed_us,
        "failures": failures,
    }


def call_once(case: LayerCase, settings: Settings, name: str) -> dict[str, str]:
    """Has an entry compile its kernels. Returns its failure, if any."""
    layer = Layer(case, settings.device)
    failures: dict[str, str] = {}
    with _attempt(name, failures):
        if call := entries(case, settings)[name].prepare(layer):
            _first_result(name, call)
    return failures


def _first_result(name: str, call: LayerCall) -> torch.Tensor:
    result = call(0)
    worker.announce(name, worker.GPU_SECONDS)
    torch.cuda.synchronize()
    return result


def _host_us(call: LayerCall) -> float:
    burst = functools.partial(host_cost.burst_us, call, 1, _HOST_CALLS)
    return statistics.median(burst() for _ in range(_HOST_BURSTS))


@contextmanager
def _attempt(
    name: str, failures: dict[str, str], seconds: float = worker.HOST_SECONDS
) -> Iterator[None]:
    """One entry's step. Each new kind of failure is printed with its traceback."""
    worker.announce(name, seconds)
    with noting_failure(name, failures):
        try:
            yield
        except Exception as error:
            if (name, repr(error)) not in _printed:
                _printed.add((name, repr(error)))
                traceback.print_exc()
            raise


class _Announced(timing.Replay):
    """Names its entry before each sample, so that a stall is laid to the right one."""

    def __init__(self, name: str, call: timing.Call, sets: int, method: timing.Method) -> None:
        super().__init__(call, sets, method)
        self._name = name

    def sample(self, method: timing.Method = timing.FULL) -> float:
        worker.announce(self._name, worker.GPU_SECONDS)
        return super().sample(method)
