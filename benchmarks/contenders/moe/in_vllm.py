"""Runs one of vLLM's classes of experts as its engine does on one GPU, with no engine started."""

import functools
import os
from typing import Any

import torch

from benchmarks.workloads.experts import BLOCK, Layer, LayerCall


@functools.cache
def start() -> None:
    # With power-of-two scales, vLLM's Triton layer would not fuse its activation and cast.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda", torch.cuda.current_device()))


def block_quant_config(layer: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    scales = layer.weights.gate_up.scale, layer.weights.down.scale
    return fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])


def moe_config(layer: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe import config

    model = layer.case.model
    return config.FusedMoEConfig(
        num_experts=model.experts,
        experts_per_token=model.top_k,
        hidden_dim=model.hidden,
        intermediate_size=model.inner,
        num_local_experts=model.experts,
        num_logical_experts=model.experts,
        activation=config.MoEActivation.SILU,
        device=layer.x.device,
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=layer.x.dtype,
    )


def layer_call(layer: Layer, experts: Any, gate_up: torch.Tensor, down: torch.Tensor) -> LayerCall:
    """The cast of the input, `experts`, and their weighted sum."""
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
    from vllm.model_executor.layers.fused_moe.prepare_finalize import (
        MoEPrepareAndFinalizeNoDPEPModular,
    )

    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    context = ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})

    def call(_: int) -> torch.Tensor:
        with override_forward_context(context):
            return kernel.apply(
                layer.x,
                gate_up,
                down,
                layer.routing_weights,
                layer.expert_ids,
                activation=experts.moe_config.activation,
                global_num_experts=layer.case.model.experts,
                expert_map=None,
                apply_router_weight_on_input=False,
            )

    return call
