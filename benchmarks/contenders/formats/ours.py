"""Octile on packed weights, and on the same weights in 128x128 blocks."""

import functools

import torch

import octile
from benchmarks.report.format_classes import MXFP4, PER_CHANNEL
from benchmarks.report.results import OCTILE, OCTILE_BLOCKS
from benchmarks.workloads.experts import BLOCK, Layer, LayerCall, LayerCase, LayerEntry
from benchmarks.workloads.linear import Linear, LinearCase, LinearEntry
from octile.scaled import Scaled

_OPTIONS = octile.Options(constant_b=True)  # as in octile.nn.Linear


def linear_entries(case: LinearCase) -> list[LinearEntry]:
    blocks = LinearEntry(OCTILE_BLOCKS, functools.partial(_linear, in_blocks=True))
    return [LinearEntry(OCTILE, _linear), *([blocks] if case.format == PER_CHANNEL else [])]


def expert_entries() -> list[LayerEntry]:
    blocks = LayerEntry(OCTILE_BLOCKS, functools.partial(_experts, in_blocks=True))
    return [LayerEntry(OCTILE, _experts), blocks]


def instances(case: LinearCase | LayerCase) -> str:
    """What the dispatcher chooses. Packing turns this suite's MXFP8 into per-row FP8."""
    if isinstance(case, LayerCase):
        layer = octile.explain_moe(case.tokens, **vars(case.model), weight_format="mxfp4")
        return f"{layer.kernel} / {layer.splits}, {layer.down_kernel} / {layer.down_splits}"
    a_format, b_format = "block", "mxfp4" if case.format == MXFP4 else "per_row"
    if case.both_sides:
        a_format = b_format = "mxfp8"
    plan = octile.explain(case.tokens, case.n, case.k, a_format=a_format, b_format=b_format)
    return f"{plan.kernel} / {plan.splits}"


def _linear(layer: Linear, in_blocks: bool = False) -> LayerCall:
    weight = _in_blocks(layer.weight) if in_blocks else layer.weight
    weights = list(map(Scaled, *map(layer.copies, weight)))
    if layer.case.both_sides:
        return lambda index: octile.gemm(octile.quantize(layer.x, (1, 32)), weights[index])
    packed = [octile.pack(each) for each in weights]
    return lambda index: octile.gemm(octile.quantize(layer.x), packed[index], options=_OPTIONS)


def _experts(layer: Layer, in_blocks: bool = False) -> LayerCall:
    key, repacked = (OCTILE, in_blocks), layer.weights.repacked
    if key not in repacked:
        published = layer.weights.gate_up, layer.weights.down
        repacked[key] = [octile.pack(_in_blocks(each) if in_blocks else each) for each in published]
    (gate_up, down), (x, expert_ids, weights) = repacked[key], layer.feed.tensors
    return lambda _: octile.fused_moe(x, gate_up, down, expert_ids, weights)


def _in_blocks(weight: Scaled) -> Scaled:
    """Power-of-two scales keep MXFP4's values as they are."""
    values = octile.dequantize(weight, torch.bfloat16)
    return octile.quantize(values, (BLOCK, BLOCK), scaling="pow2")
