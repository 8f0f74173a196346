"""Octile's public calls, with their own dispatch."""

import functools

import torch

import octile
from benchmarks.contest import Entry
from benchmarks.report.results import OCTILE, OCTILE_BLOCKS
from benchmarks.workloads.gemm import PADDED_LAYOUTS, Runner
from benchmarks.workloads.layers import Experts, Linear
from octile.formats import FORMATS, Quantized
from octile.tune.problems import Call, Problem
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

LINEAR_OPTIONS = octile.Options(constant_b=True)  # as in octile.nn.Linear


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


def _linear(layer: Linear, in_blocks: bool = False) -> Call:
    weight = _in_blocks(layer.weight) if in_blocks else layer.weight
    weights = [weight.map(torch.clone) for _ in range(layer.sets)]
    if layer.case.both_sides:
        return lambda i: octile.gemm(octile.quantize(layer.x, weight.block), weights[i])
    packed = [octile.pack(each) for each in weights]
    return lambda i: octile.gemm(octile.quantize(layer.x), packed[i], options=LINEAR_OPTIONS)


def _experts(layer: Experts, in_blocks: bool = False) -> Call:
    weights, key = layer.weights, (OCTILE, in_blocks)
    gate_up, down = weights.gate_up, weights.down
    if layer.case.format != "block":
        if key not in weights.repacked:
            both = (_in_blocks(each) if in_blocks else each for each in (gate_up, down))
            weights.repacked[key] = [octile.pack(each) for each in both]
        gate_up, down = weights.repacked[key]
    x, expert_ids, routing_weights = layer.feed.tensors
    return lambda _: octile.fused_moe(x, gate_up, down, expert_ids, routing_weights)


def _in_blocks(weight: Quantized) -> Quantized:
    """The weight in 128x128 blocks. Power-of-two scales keep an MX format's values as they are."""
    values = octile.dequantize(weight, torch.bfloat16)
    return FORMATS["block"](*octile.quantize(values, (128, 128), scaling="pow2"))


LINEAR, EXPERTS = Entry(OCTILE, _linear), Entry(OCTILE, _experts)
LINEAR_IN_BLOCKS = Entry(OCTILE_BLOCKS, functools.partial(_linear, in_blocks=True))
EXPERTS_IN_BLOCKS = Entry(OCTILE_BLOCKS, functools.partial(_experts, in_blocks=True))
