"""Octile's public calls, with their own dispatch."""

import dataclasses
import functools
from typing import Any

import torch

import octile
from benchmarks.contest import Entry
from benchmarks.report.results import CAST_INPUT, OCTILE, OCTILE_BLOCKS
from benchmarks.workloads.gemm import PADDED_LAYOUTS, Runner
from benchmarks.workloads.layers import Experts, Linear
from octile.formats import FORMATS, Quantized
from octile.tune.problems import Call, Problem
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

LINEAR_OPTIONS = octile.Options(constant_b=True)  # as in the vLLM plugin


def entry(name: str = OCTILE, options: octile.Options | None = None) -> Entry:
    """A GEMM on the problem as it is, which for a grouped one means unpadded."""
    return Entry(name, lambda problem: (problem, problem.call(options)))


def layout_entry(name: str, layout: str, alignment: int | None = None) -> Entry:
    def prepare(problem: Problem) -> Runner:
        problem = problem.in_layout(layout, alignment)
        return problem, problem.call()

    return Entry(name, prepare)


def padded_entries(shape: Shape) -> list[Entry]:
    if shape.layout not in ROW_GROUPED_LAYOUTS:
        return []
    return [layout_entry(f"{OCTILE}, masked", "masked")] + [
        layout_entry(f"{OCTILE}, {name} {alignment}", layout, alignment)
        for name, layout in PADDED_LAYOUTS.items()
        for alignment in (64, 128)
    ]


def _linear(
    layer: Linear, options: octile.Options = LINEAR_OPTIONS, in_blocks: bool = False
) -> Call:
    weight = _in_blocks(layer.weight) if in_blocks else layer.weight
    if layer.case.both_sides:
        weights = [weight.map(torch.clone) for _ in range(layer.sets)]
        return lambda i: octile.gemm(octile.quantize(layer.x, weight.block), weights[i])
    packed = [octile.pack(weight.map(torch.clone)) for _ in range(layer.sets)]
    return lambda i: octile.quantized_linear(layer.x, packed[i], options=options)


def _experts(layer: Experts, options: octile.Options | None = None) -> Call:
    weights, (x, expert_ids, routing_weights) = layer.weights, layer.feed.tensors
    if OCTILE not in weights.repacked:
        weights.repacked[OCTILE] = octile.pack(weights.gate_up), octile.pack(weights.down)
    gate_up, down = weights.repacked[OCTILE]
    settings: dict[str, Any] = weights.biases | {"activation": layer.activation, "options": options}
    return lambda _: octile.fused_moe(x, gate_up, down, expert_ids, routing_weights, **settings)


def _in_blocks(weight: Quantized) -> Quantized:
    values = octile.dequantize(weight, torch.bfloat16)
    return FORMATS["block"](*octile.quantize(values, (128, 128), scaling="pow2"))


_CAST = dataclasses.replace(LINEAR_OPTIONS, cast_input=True)
LINEAR, EXPERTS = Entry(OCTILE, _linear), Entry(OCTILE, _experts)
CAST_LINEAR = Entry(CAST_INPUT, functools.partial(_linear, options=_CAST))
CAST_EXPERTS = Entry(
    CAST_INPUT, functools.partial(_experts, options=octile.Options(cast_input=True))
)
LINEAR_IN_BLOCKS = Entry(OCTILE_BLOCKS, functools.partial(_linear, in_blocks=True))
