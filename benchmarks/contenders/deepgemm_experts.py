"""DeepGEMM's grouped GEMMs as a layer: between Octile's routing and combine, or in vLLM."""

import functools

import torch

import octile
from benchmarks.contenders import deepgemm, vllm_experts
from benchmarks.contest import Entry
from benchmarks.report.results import DEEPGEMM
from benchmarks.workloads.layers import FEW_TOKENS, Experts, ExpertsCase
from octile import Scaled
from octile.tune.problems import BLOCK, Call


def entries(case: ExpertsCase) -> list[Entry]:
    """The masked layout needs room for every token in every expert, so it serves only few."""
    contiguous = [
        Entry(DEEPGEMM, functools.partial(_layer, alignment), f"psum {alignment}")
        for alignment in deepgemm.alignments(case.rows_per_expert)
    ]
    if case.tokens > FEW_TOKENS:
        return [*contiguous, Entry(DEEPGEMM, _in_vllm, "in vLLM")]
    return [contiguous[0], Entry(DEEPGEMM, functools.partial(_layer, None), "masked")]


def _layer(alignment: int | None, layer: Experts) -> Call:
    """In the psum layout at this alignment, or without one in the masked layout."""
    from benchmarks.contenders.triton_kernels import cast_choices  # needs Triton

    model, layout = layer.case.model, "offsets" if alignment else "masked"
    gemm = deepgemm.grouped_gemm(layout, alignment, layer.case.rows_per_expert)
    route = functools.partial(octile.route, layer.expert_ids, model.experts)
    if alignment:
        route = functools.partial(route, alignment=alignment)
    else:
        route = functools.partial(route, "masked", capacity=FEW_TOKENS)
    rows = route().tokens.shape
    gate_up_weights, down_weights = tuple(layer.weights.gate_up), tuple(layer.weights.down)
    x, activations = (_operand(rows, k, layer.x.device) for k in (model.hidden, model.inner))
    gate_up, y = (layer.x.new_zeros(*rows, n) for n in (2 * model.inner, model.hidden))

    def call(_: int) -> torch.Tensor:
        routing = route()
        groups = getattr(routing.groups, "ends" if alignment else "counts")
        cast_choices(layer.x, routing.rows, x, gated=False)
        gemm(tuple(x), gate_up_weights, gate_up, groups)
        cast_choices(gate_up, routing.rows, activations, gated=True)
        gemm(tuple(activations), down_weights, y, groups)
        return routing.combine(y, layer.routing_weights)

    return call


def _operand(rows: torch.Size, k: int, device: torch.device) -> Scaled:
    """Zeros, with the column-major scales that DeepGEMM takes without a copy."""
    data = torch.zeros(*rows, k, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    return Scaled(data, torch.zeros(*rows[:-1], k // BLOCK, rows[-1], device=device).mT)


def _in_vllm(layer: Experts) -> Call:
    align = functools.partial(deepgemm.library().set_mk_alignment_for_contiguous_layout, BLOCK)
    align()
    run = vllm_experts.on_block_weights("DeepGemmExperts", layer)

    def call(index: int) -> torch.Tensor:
        align()  # the other variants change this global, which vLLM reads
        return run(index)

    return call
