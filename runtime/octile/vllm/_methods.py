"""Takes over the method that vLLM chose for a layer of experts, where Octile can run it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle.fp8 import (
    Fp8MoeBackend,
    make_fp8_moe_kernel,
    pad_tp_shard_to_weight_blocks,
)
from vllm.model_executor.utils import replace_parameter

import octile
from octile.vllm._common import DTYPES, device_obstacle, log_choice
from octile.vllm._experts import INTERLEAVED, OctileExperts, as_mxfp4

# By name, since a subclass may lay its weights out in another way.
_FP8 = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod")
_MXFP4 = (
    "Mxfp4MoEMethod",
    "GptOssMxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A8Mxfp4MoEMethod",
)
_BLOCK, _MX_BLOCK = [128, 128], 32
_AS_LOADED = Fp8MoeBackend.TRITON  # the backend for which vLLM leaves the weights alone


def on_octile(method: Any) -> Any:
    name = type(method).__name__
    if name in _MXFP4:
        obstacle = _obstacle(method.moe)
        log_choice("MXFP4 experts", obstacle)
        return method if obstacle else OctileMxfp4MoEMethod(method)
    if name in _FP8 and method.block_quant:
        obstacle = _obstacle(method.moe) or _fit_blocks(method)
        log_choice("block-FP8 experts", obstacle)
        if not obstacle:
            method.fp8_backend, method.experts_cls = _AS_LOADED, OctileExperts
    else:
        log_choice(f"the experts of {name}", "they are neither block FP8 nor MXFP4")
    return method


def _obstacle(moe: Any) -> str | None:
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if moe.moe_parallel_config.use_batched_activation_format:
        return "their tokens arrive in a batch for each expert"
    if moe.in_dtype not in DTYPES:
        return f"their input is {moe.in_dtype}"
    if moe.hidden_dim % _MX_BLOCK:
        return f"their hidden size is not a multiple of {_MX_BLOCK}"
    kind = OctileExperts
    reason: str | None = kind.is_supported_config(kind, moe, None, None, kind.activation_format())[
        1
    ]
    return device_obstacle() or reason


def _fit_blocks(method: Any) -> str | None:
    """Has vLLM load whole blocks where a shard would start inside one, or says why not."""
    moe = method.moe
    if list(method.weight_block_size) != _BLOCK:
        return f"their blocks are {method.weight_block_size}, not {_BLOCK}"
    if moe.activation.value == INTERLEAVED:
        return "their gate and up take turns within a block"
    if moe.intermediate_size_per_partition % _BLOCK[0] == 0:
        return None
    try:
        if hasattr(method, "weight_scale_refine") and pad_tp_shard_to_weight_blocks(moe, _BLOCK):
            method.moe_block_shape, method.weight_scale_refine = _BLOCK, None
            return None
    except ValueError as error:
        return str(error)
    return f"their intermediate size is not a multiple of {_BLOCK[0]}"


class OctileMxfp4MoEMethod(FusedMoEMethodBase):
    """vLLM's method still makes the parameters, so that its loaders fill them as usual."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.moe)
        self._stock, self.experts_cls = stock, OctileExperts

    @property
    def supports_eplb(self) -> bool:
        return True

    def maybe_roundup_sizes(self, *given: Any, **named: Any) -> tuple[int, int]:
        hidden, inner = super().maybe_roundup_sizes(*given, **named)
        return hidden, inner + -inner % _MX_BLOCK

    def create_weights(self, *given: Any, **named: Any) -> None:
        self._stock.create_weights(*given, **named)

    def process_weights_after_loading(self, layer: Any) -> None:
        for stem in ("w13", "w2"):
            name = f"{stem}_weight"
            if hasattr(layer, f"{name}_packed"):
                layer.register_parameter(name, layer._parameters.pop(f"{name}_packed"))
            tensors = {
                key: getattr(layer, key, None) for key in (name, f"{name}_scale", f"{stem}_bias")
            }
            if stem == "w13" and self.moe.activation.value == INTERLEAVED:
                tensors = {key: None if t is None else _gate_first(t) for key, t in tensors.items()}
            data, scale, bias = tensors.values()
            assert data is not None and scale is not None
            packed = [each.view(torch.uint8) for each in octile.pack(as_mxfp4(data, scale))]
            for key, tensor in zip(tensors, (*packed, bias), strict=True):
                if tensor is not None:
                    replace_parameter(layer, key, tensor)
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        self.moe_kernel = make_fp8_moe_kernel(config, self.moe, OctileExperts, _AS_LOADED, tables)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return mxfp4_w4a16_moe_quant_config(
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            w1_bias=getattr(layer, "w13_bias", None),
            w2_bias=getattr(layer, "w2_bias", None),
            gemm1_alpha=layer.swiglu_alpha,
            gemm1_beta=layer.swiglu_beta,
            gemm1_clamp_limit=layer.swiglu_limit,
        )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )


def _gate_first(tensor: Tensor) -> Tensor:
    return tensor.detach().unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
