"""`octile.fused_moe` as the experts of vLLM's modular layer, which sends the tokens to them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

import octile
from octile.vllm._common import device_obstacle, options

INTERLEAVED = "swigluoai"  # gpt-oss's activation, whose gate and up take turns
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "situ", "swigluoai_uninterleave", INTERLEAVED)


def as_mxfp4(data: Tensor, scale: Tensor) -> octile.Scaled:
    """vLLM holds both as bytes."""
    return octile.Scaled(data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu))


def _activation(name: str, config: Any) -> octile.Activation:
    """With the settings that vLLM's `apply_moe_activation` gives each."""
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
    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self._activation = _activation(moe_config.activation.value, self.activation_config)
        self._options = options()

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return device_obstacle() is None

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return True  # the methods that Octile takes over have settled that

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: Any) -> bool:
        """FlashInfer's exchanges between ranks lay the tokens out for its own experts."""
        parallel = moe_parallel_config
        return not (parallel.use_fi_nvl_two_sided_kernels or parallel.use_fi_nvl_one_sided_kernels)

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
        pair = as_mxfp4 if w1.dtype == torch.uint8 else octile.Scaled
        octile.fused_moe(
            hidden_states,
            pair(w1, self.w1_scale),
            pair(w2, self.w2_scale),
            topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids,
            # vLLM has then weighted the input already.
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            activation=self._activation,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            expert_map=expert_map,
            out=output,
            options=self._options,
        )
