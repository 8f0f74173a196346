"""Runs `octile.fused_moe` inside vLLM's modular MoE kernel, which dispatches the tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

import octile
from octile.vllm._common import unsupported_device_reason

INTERLEAVED = "swigluoai"  # gpt-oss's activation, whose gate and up rows alternate
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "situ", "swigluoai_uninterleave", INTERLEAVED)
WITHOUT_GATE = ("silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul", "relu2_no_mul")
ALL2ALL_BACKENDS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_low_latency",
    "deepep_v2",
    "nixl_ep",
)


def translate_activation(name: str, config: Any) -> octile.Activation:
    """Translates an activation, with the constants that vLLM's `apply_moe_activation` uses."""
    if name in WITHOUT_GATE:
        return octile.Activation(name.removesuffix("_no_mul"), gated=False)
    if name == "silu":
        return octile.Activation(limit=config.clamp_limit or None)
    if name == INTERLEAVED:
        return octile.Activation(alpha=1.702, limit=7.0, up_offset=1.0)
    if name == "swigluoai_uninterleave":
        return octile.Activation("silu", config.alpha, config.clamp_limit, config.beta)
    if name == "situ":
        up_limit = config.activation_situ_linear_beta
        limits = config.activation_situ_beta, up_limit if up_limit and up_limit > 0 else None
        return octile.Activation("situ", soft_limits=limits)
    return octile.Activation(name)


class OctileExperts(modular_kernel.FusedMoEExpertsModular):
    """Its `quant_config` comes from an `OctileMoEMethod`, and holds that method and its layer."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return unsupported_device_reason() is None

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return True  # `take_over_experts` has checked the format

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ACTIVATIONS + WITHOUT_GATE

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        parallel = moe_parallel_config
        is_used = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
        return not is_used or parallel.all2all_backend in ALL2ALL_BACKENDS

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *rest: Any, **named: Any) -> Any:
        """Octile takes its workspace from PyTorch's allocator, which vLLM's profiling run sees."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        # With this flag, vLLM has multiplied the input by the weights already.
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        x = hidden_states if a1q_scale is None else (hidden_states, a1q_scale)
        self.run(x, topk_ids, weights, expert_map, output, workspace2, expert_tokens_meta)

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, expert_map: Any, out: Tensor, *rest: Any
    ) -> None:
        self.quant_config.method.run(self.quant_config.layer, x, ids, weights, expert_map, out)
