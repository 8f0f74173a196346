"""Linear and expert layers on MX and per-channel weights, timed as in a model."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks.contenders.formats import humming, ours, pytorch
from benchmarks.contenders.moe.humming import layer_call
from benchmarks.contest import FedEntry
from benchmarks.report.format_classes import MXFP4, MXFP8, PER_CHANNEL
from benchmarks.report.results import HUMMING, HUMMING_MODES, OCTILE, Row
from benchmarks.settings import Settings
from benchmarks.suites import in_model
from benchmarks.workloads.experts import FEW_TOKENS, Layer, LayerCase, LayerEntry, Model
from benchmarks.workloads.linear import Linear, LinearCase

Case = LinearCase | LayerCase

_DEEPSEEK_V4_FLASH = Model(256, 4096, 256, 6)  # an eighth of each expert
CASES: list[Case] = [
    *(
        LinearCase(format, tokens, n, k)
        for format in (MXFP4, MXFP8, PER_CHANNEL)
        for n, k in ((4096, 7168), (7168, 2048))
        for tokens in (8, 128, 4096)
    ),
    LinearCase(MXFP8, 4096, 4096, 7168, both_sides=True),
    *(LayerCase(_DEEPSEEK_V4_FLASH, tokens, mxfp4=True) for tokens in (1, 16, 128, 4096)),
]


def cases_of(settings: Settings) -> list[Case]:
    """`--experts 0` chooses the linear layers."""

    def is_chosen(case: Case) -> bool:
        experts = case.model.experts if isinstance(case, LayerCase) else 0
        return case.tokens in (settings.tokens or [case.tokens]) and (
            experts in (settings.experts or [experts])
        )

    return list(filter(is_chosen, CASES))


def entries(case: Case, settings: Settings) -> dict[str, FedEntry[Any]]:
    with_humming = HUMMING in settings.layer_peers
    found: list[FedEntry[Any]]
    if isinstance(case, LayerCase):
        found = [*ours.expert_entries(), *(_humming_experts(case) if with_humming else ())]
    else:
        found = [*ours.linear_entries(case), *pytorch.entries(case)]
        found += humming.entries(case) if with_humming and not case.both_sides else []
    return {str(entry): entry for entry in found}


def run(settings: Settings) -> Iterator[Row]:
    for case in cases_of(settings):
        yield in_model.supervised_row(measure, case, settings, entries(case, settings))


def measure(case: Case, settings: Settings, left_out: Collection[str] = ()) -> Row:
    layer = _layer(case, settings)
    row, _ = in_model.hold(layer, entries(case, settings), settings.method, left_out)
    with in_model.attempt(OCTILE, row["failures"]):
        row["kernel"] = ours.instances(case)
    if isinstance(case, LayerCase):
        row |= {"problem": f"MXFP4 experts, {case}", "format": MXFP4, "tokens": case.tokens}
    else:
        row |= {"problem": str(case), **vars(case)}
    return row | {"bytes": layer.weight_bytes}


def call_once(case: Case, settings: Settings, name: str) -> dict[str, str]:
    return in_model.call_once(_layer(case, settings), entries(case, settings)[name])


def _layer(case: Case, settings: Settings) -> Linear | Layer:
    if isinstance(case, LayerCase):
        return Layer(case, settings.device)
    return Linear(case, settings.device)


def _humming_experts(case: LayerCase) -> list[LayerEntry]:
    layouts = ("indexed",) if case.tokens <= FEW_TOKENS else ("indexed", "grouped")
    return [
        LayerEntry(name, functools.partial(layer_call, mode, layout), layout)
        for mode, name in HUMMING_MODES.items()
        for layout in layouts
    ]
