"""The mixins that make one of vLLM's methods for experts run on Octile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend, make_fp8_moe_kernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter

import octile
from octile.scaled import Operand, as_uint8
from octile.vllm import _weights
from octile.vllm._batched_experts import OctileBatchedExperts
from octile.vllm._common import options_for
from octile.vllm._experts import INTERLEAVED, OctileExperts, translate_activation
from octile.vllm._formats import BLOCK_FP8, FP8, Format

BLOCK = BLOCK_FP8.group
GATE_UP, DOWN = PREFIXES = "w13_", "w2_"


class OctileMoEMethod(FusedMoEMethodBase):
    """A mixin. vLLM creates and loads the parameters, and Octile then packs and runs them."""

    supports_eplb = True  # packed tensors still start with the experts

    def configure(self, format: Format) -> None:
        """Changes the method's settings, before it creates the weights."""
        self._format, self.options = format, options_for(format)
        is_batched = self.moe.moe_parallel_config.use_batched_activation_format
        self.experts_cls = OctileBatchedExperts if is_batched else OctileExperts
        self._held: dict[str, _weights.Held] = {}
        if format not in (FP8, BLOCK_FP8):  # vLLM's cache of weights would skip the packing
            self.supports_pre_processed_weights = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if not _weights.is_packed(layer):
            self._hold_weights(layer)
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        # The backend only tells vLLM that the tokens need no special treatment.
        self.moe_kernel = make_fp8_moe_kernel(
            config, self.moe, self.experts_cls, Fp8MoeBackend.TRITON, layer._expert_routing_tables()
        )
        exchange = self.moe_kernel.prepare_finalize
        self.is_local = isinstance(exchange, MoEPrepareAndFinalizeNoDPEPModular)
        constants = self.moe_kernel.fused_experts.activation_config
        self.activation = translate_activation(layer.activation.value, constants)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It holds no tensors: a reload builds it from temporary ones, which no change reaches."""
        cast = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [BLOCK, BLOCK]}
        config = FusedMoEQuantConfig.make(**cast if self._exchanges_fp8() else {})
        config.method, config.layer = self, layer
        return config

    def _exchanges_fp8(self) -> bool:
        """Whether the tokens travel between ranks in the 1x128 cast that Octile would give them."""
        parallel = self.moe.moe_parallel_config
        if parallel.use_batched_activation_format and self.moe.has_bias:
            return False  # a grouped GEMM adds no bias
        has_exchange = parallel.use_all2all_kernels or parallel.dp_size > 1
        return has_exchange and not self._format.is_4_bit and self.moe.hidden_dim % BLOCK == 0

    def _hold_weights(self, layer: Any) -> None:
        is_as_loaded = is_weights_pre_processed() or self._runs_as_loaded(layer)
        for prefix in PREFIXES:
            # vLLM gives GPTQ's experts biases, in case the checkpoint has any.
            bias = f"{prefix}bias"
            if not self.moe.has_bias and bias not in layer._loaded_expert_biases:
                layer._parameters.pop(bias, None)
            shard = self.moe.intermediate_size_per_partition
            widths = (
                [shard] * self.moe.w13_num_shards if prefix == GATE_UP else [self.moe.hidden_dim]
            )
            loaded = _weights.read(layer, prefix, self._format, widths)
            if is_as_loaded:
                self._held[prefix] = _weights.keep(prefix, loaded)
                continue
            biases = [] if getattr(layer, bias, None) is None else [getattr(layer, bias).data]
            self._arrange(prefix, loaded.tensors, biases)
            self._held[prefix] = held = _weights.pack(layer, prefix, loaded)
            setattr(layer, f"{prefix}weight", getattr(layer, held.names[0]))  # as vLLM's methods

    def _runs_as_loaded(self, layer: Any) -> bool:
        """Whether the parameters need no change, so that `load_weights` can fill them again."""
        is_per_projection = self._format == FP8 and layer.w13_weight_scale.dim() == 2
        is_interleaved = layer.activation.value == INTERLEAVED
        return self._format in (FP8, BLOCK_FP8) and not (is_per_projection or is_interleaved)

    def _arrange(self, prefix: str, tensors: dict[str, Tensor], biases: list[Tensor]) -> None:
        """Brings a weight's tensors and its bias into Octile's order, in place."""
        if prefix == GATE_UP and self.moe.activation.value == INTERLEAVED:
            for tensor in map(as_uint8, (*tensors.values(), *biases)):
                if tensor.dim() > 1:
                    tensor.copy_(tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2))

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        if self.is_local and not layer.apply_router_weight_on_input:
            # vLLM's modular kernel would only reserve a second output, and never use it.
            return self.run(layer, x, topk_ids, topk_weights, layer.expert_map, None)
        output: Tensor = super().apply(
            layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input
        )
        return output

    def weights(self, layer: Any) -> tuple[Any, Any]:
        return self._held[GATE_UP].typed(layer), self._held[DOWN].typed(layer)

    def run(
        self,
        layer: Any,
        x: Tensor | Operand,
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None,
        out: Tensor | None,
        extend: Callable[[Any], Any] | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """`extend` gives each weight more experts than the layer has."""
        gate_up, down = map(extend, self.weights(layer)) if extend else self.weights(layer)
        return octile.fused_moe(
            x,
            gate_up,
            down,
            ids.view(torch.int32) if ids.dtype == torch.uint32 else ids,
            weights,
            activation=self.activation,
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            expert_map=expert_map,
            out=out,
            options=self.options,
            accumulate=accumulate,
        )


class OnlineMoEMethod(OctileMoEMethod):
    """For experts that vLLM quantizes while it loads them."""

    def process_weights_after_loading(self, layer: Any) -> None:
        super(OctileMoEMethod, self).process_weights_after_loading(layer)  # calls `_setup_kernel`

    def _setup_kernel(self, layer: Any, *tensors: Tensor, **input_scales: None) -> None:
        for prefix, data, scale in zip(PREFIXES, tensors[:2], tensors[2:4], strict=True):
            replace_parameter(layer, f"{prefix}weight", data)
            replace_parameter(layer, prefix + self.weight_scale_name, scale)
        super().process_weights_after_loading(layer)
