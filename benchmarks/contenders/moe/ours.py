"""Octile's one call, with its own dispatch."""

import octile
from benchmarks.report.results import OCTILE, Row
from benchmarks.workloads.experts import Layer, LayerCall, LayerCase, LayerEntry


def entries(case: LayerCase) -> list[LayerEntry]:
    return [LayerEntry(OCTILE, _call)]


def _call(layer: Layer) -> LayerCall:
    gate_up, down = layer.weights.gate_up, layer.weights.down
    x, expert_ids, weights = layer.feed.tensors
    return lambda _: octile.fused_moe(x, gate_up, down, expert_ids, weights)


def plan(case: LayerCase) -> Row:
    found = octile.explain_moe(case.tokens, **vars(case.model))
    names = ("kernel", "splits", "down_kernel", "down_splits", "launches", "workspace_bytes")
    return {name: getattr(found, name) for name in names}
