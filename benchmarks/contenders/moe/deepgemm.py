"""DeepGEMM's grouped GEMMs as a layer: between Octile's routing and combine, or in vLLM."""

import functools

import torch

import octile
from benchmarks.contenders import deepgemm
from benchmarks.contenders.moe import in_vllm
from benchmarks.report.results import DEEPGEMM
from benchmarks.workloads.experts import (
    BLOCK,
    FEW_TOKENS,
    Layer,
    LayerCall,
    LayerCase,
    LayerEntry,
)
from octile.scaled import Scaled

IN_VLLM = "in vLLM"


def entries(case: LayerCase) -> list[LayerEntry]:
    """The masked layout needs room for every token in every expert, so it serves only few."""
    contiguous = [
        LayerEntry(DEEPGEMM, functools.partial(_call, alignment), variant=f"psum {alignment}")
        for alignment in deepgemm.alignments(case.rows_per_expert)
    ]
    if case.tokens > FEW_TOKENS:
        return [*contiguous, LayerEntry(DEEPGEMM, _in_vllm, variant=IN_VLLM)]
    return [contiguous[0], LayerEntry(DEEPGEMM, functools.partial(_call, None), variant="masked")]


def _call(alignment: int | None, layer: Layer) -> LayerCall:
    """In the psum layout at this alignment, or without one in the masked layout."""
    from benchmarks.contenders.cast_kernel import cast_choices  # needs Triton

    library, model, expected_m = deepgemm.library(), layer.case.model, layer.case.rows_per_expert
    route = functools.partial(octile.route, layer.expert_ids, model.experts)
    if alignment:
        route = functools.partial(route, alignment=alignment)
    else:
        route = functools.partial(route, "masked", capacity=FEW_TOKENS)
    rows = route().tokens.shape
    x, activations = (_operand(rows, k, layer.x.device) for k in (model.hidden, model.inner))
    gate_up, y = (layer.x.new_zeros(*rows, n) for n in (2 * model.inner, model.hidden))

    def gemm(a: Scaled, b: Scaled, out: torch.Tensor, routing: octile.Routing) -> None:
        if isinstance(routing.groups, octile.Masked):
            library.m_grouped_fp8_fp4_gemm_nt_masked(
                tuple(a), tuple(b), out, routing.groups.counts, expected_m, compiled_dims="nk"
            )
        elif isinstance(routing.groups, octile.Offsets):
            library.set_mk_alignment_for_contiguous_layout(alignment)
            library.m_grouped_fp8_gemm_nt_contiguous(
                tuple(a),
                tuple(b),
                out,
                routing.groups.ends,
                compiled_dims="nk",
                use_psum_layout=True,
                expected_m_for_psum_layout=expected_m,
            )

    def call(_: int) -> torch.Tensor:
        routing = route()
        cast_choices(layer.x, routing.rows, x, gated=False)
        gemm(x, layer.weights.gate_up, gate_up, routing)
        cast_choices(gate_up, routing.rows, activations, gated=True)
        gemm(activations, layer.weights.down, y, routing)
        return routing.combine(y, layer.routing_weights)

    return call


def _operand(rows: torch.Size, k: int, device: torch.device) -> Scaled:
    """Zeros, with the column-major scales that DeepGEMM takes without a copy."""
    data = torch.zeros(*rows, k, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    return Scaled(data, torch.zeros(*rows[:-1], k // BLOCK, rows[-1], device=device).mT)


def _in_vllm(layer: Layer) -> LayerCall:
    in_vllm.start()
    from vllm.model_executor.layers.fused_moe import DeepGemmExperts

    align = functools.partial(deepgemm.library().set_mk_alignment_for_contiguous_layout, BLOCK)
    align()
    experts = DeepGemmExperts(in_vllm.moe_config(layer), in_vllm.block_quant_config(layer))
    run = in_vllm.layer_call(layer, experts, layer.weights.gate_up.data, layer.weights.down.data)

    def call(index: int) -> torch.Tensor:
        align()  # the other variants change this global, which vLLM reads
        return run(index)

    return call
