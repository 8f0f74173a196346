"""The whole expert layer against its peers, timed as in a model."""

import functools
import statistics
from collections.abc import Collection, Iterator

from benchmarks import worker
from benchmarks.contenders.moe import deepgemm, humming, ours, vllm_triton
from benchmarks.report.results import DEEPGEMM, HUMMING, OCTILE, VLLM, Row
from benchmarks.settings import Settings
from benchmarks.suites import host_cost, in_model
from benchmarks.workloads.experts import Layer, LayerCall, LayerCase, LayerEntry, Model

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
_HOST_BURSTS, _HOST_CALLS = 5, 50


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
        yield in_model.supervised_row(measure, case, settings, entries(case, settings))


def measure(case: LayerCase, settings: Settings, left_out: Collection[str] = ()) -> Row:
    layer = Layer(case, settings.device)
    row, calls = in_model.hold(layer, entries(case, settings), settings.method, left_out)
    if OCTILE in calls:
        with in_model.attempt(OCTILE, row["failures"], worker.GPU_SECONDS):
            row |= {"host_us": _host_us(calls[OCTILE])} | ours.plan(case)
    return row | {
        "problem": str(case),
        "layer": vars(case.model) | {"tokens": case.tokens, "skewed": case.skewed},
        "flops": 2 * case.choices * case.model.expert_bytes,
        "bytes": layer.weight_bytes,
    }


def call_once(case: LayerCase, settings: Settings, name: str) -> dict[str, str]:
    return in_model.call_once(Layer(case, settings.device), entries(case, settings)[name])


def _host_us(call: LayerCall) -> float:
    burst = functools.partial(host_cost.burst_us, call, 1, _HOST_CALLS)
    return statistics.median(burst() for _ in range(_HOST_BURSTS))
