"""For each weight format, a mixin that makes one of vLLM's MoE methods run on Octile."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.oracle.fp8 import (
    Fp8MoeBackend,
    make_fp8_moe_kernel,
    pad_tp_shard_to_weight_blocks,
)
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.utils import replace_parameter

import octile
from octile.vllm._common import FP8_BLOCK, unsupported_scales_reason
from octile.vllm._experts import INTERLEAVED, OctileExperts

_MX_BLOCK = 32
_AS_LOADED = Fp8MoeBackend.TRITON  # the backend for which vLLM leaves the weights alone


class OctileMoEMethod(FusedMoEMethodBase):
    """The base of the mixins. Their `super()` is the method that vLLM chose."""

    @staticmethod
    def unsupported_format_reason(stock: Any) -> str | None:
        """Why Octile cannot run the weights that vLLM's method `stock` will create."""
        raise NotImplementedError

    def configure(self) -> None:
        """Changes the method's settings, before it creates the weights."""
        raise NotImplementedError

    def operand(self, layer: Any, stem: str) -> octile.Scaled:
        """The layer's present weight "w13" or "w2"."""
        raise NotImplementedError

    def vllm_quant_config(self, layer: Any) -> Any:
        return super().get_fused_moe_quant_config(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """The experts read the layer on every call, and never the tensors in vLLM's config.

        A reload builds that config from temporary tensors, which no later change reaches.
        """
        config = self.vllm_quant_config(layer)
        config.read_weights = lambda: (
            self.operand(layer, "w13"),
            self.operand(layer, "w2"),
            getattr(layer, "w13_bias", None),
            getattr(layer, "w2_bias", None),
        )
        return config


class BlockFp8MoEMethod(OctileMoEMethod):
    """The parameters stay as they were loaded."""

    @staticmethod
    def unsupported_format_reason(stock: Any) -> str | None:
        moe = stock.moe
        if not stock.block_quant:
            per_channel = hasattr(stock, "weight_quant") and stock.weight_quant.strategy != "tensor"
            return unsupported_scales_reason(1 if per_channel else -1, -1)
        if reason := unsupported_scales_reason(*stock.weight_block_size):
            return reason
        if moe.activation.value == INTERLEAVED:
            return "their gate and up rows alternate within a block"
        if moe.hidden_dim_unpadded % 16:
            return "their hidden size is not a multiple of 16"
        if getattr(stock, "weight_scale_refine", None):  # vLLM runs smaller blocks, unpadded
            size = moe.intermediate_size_per_partition
            reason = f"their intermediate size of {size} a rank ends inside a block of 128"
            if moe.intermediate_size % FP8_BLOCK[0] == 0:
                reason += ", which --enable-expert-parallel avoids"
        return reason

    def configure(self) -> None:
        self.fp8_backend = _AS_LOADED
        # This pads only shards that end inside a block and that vLLM alone would refuse.
        pad_tp_shard_to_weight_blocks(self.moe, list(FP8_BLOCK))

    def operand(self, layer: Any, stem: str) -> octile.Scaled:
        scale = getattr(self, "weight_scale_name", "weight_scale")
        return octile.Scaled(getattr(layer, f"{stem}_weight"), getattr(layer, f"{stem}_{scale}"))


class Mxfp4MoEMethod(OctileMoEMethod):
    """vLLM creates and loads the parameters, and Octile then packs them."""

    supports_eplb = True  # packed tensors still start with the experts
    supports_pre_processed_weights = False

    @staticmethod
    def unsupported_format_reason(stock: Any) -> str | None:
        if stock.moe.hidden_dim_unpadded % _MX_BLOCK or stock.moe.intermediate_size % _MX_BLOCK:
            return f"their sizes are not multiples of {_MX_BLOCK}"
        return None

    def configure(self) -> None:
        self.mxfp4_backend = Mxfp4MoeBackend.NONE
        # With this flag each rank loads whole blocks, and the last ranks hold the padding.
        self.moe.tp_shard_with_padding = self.moe.intermediate_size_per_partition % _MX_BLOCK > 0

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Skips the padding that vLLM's MXFP4 kernels need."""
        hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)
        return hidden, inner + -inner % _MX_BLOCK

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if self.moe.tp_shard_with_padding and hasattr(layer, "w13_bias"):
            padded = self.moe.intermediate_size_per_partition * self.moe.tp_size
            layer.w13_bias.weight_loader = _padding_loader(layer.w13_bias.weight_loader, padded)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w2_weight_scale.weight_loader is not _refuse_to_load:  # else it is packed already
            hidden = self.moe.hidden_dim_unpadded, self.moe.hidden_dim
            inner = self._loaded_intermediate_size(), self.moe.intermediate_size_per_partition
            self._pack(layer, "w13", inner, hidden)
            self._pack(layer, "w2", hidden, inner)
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        self.moe_kernel = make_fp8_moe_kernel(config, self.moe, OctileExperts, _AS_LOADED, tables)

    def _loaded_intermediate_size(self) -> int:
        moe = self.moe
        size: int = moe.intermediate_size_per_partition_unpadded
        if moe.tp_shard_with_padding:
            size = moe.intermediate_size_per_partition
            size = max(0, min(size, moe.intermediate_size - moe.tp_rank * size))
        elif size % _MX_BLOCK:  # the model has padded its experts itself
            raise octile.UnsupportedError(
                f"the model gives each rank {size} of its experts' intermediate size, which splits "
                f"MXFP4's blocks of {_MX_BLOCK}; use fewer ranks or --enable-expert-parallel"
            )
        return size

    def _pack(self, layer: Any, stem: str, *sizes: tuple[int, int]) -> None:
        """`sizes` gives the loaded and the padded size of the rows, and then of the columns."""
        names = f"{stem}_weight", f"{stem}_weight_scale", f"{stem}_bias"
        if hasattr(layer, f"{stem}_weight_packed"):  # compressed-tensors' name for the data
            layer.register_parameter(names[0], layer._parameters.pop(f"{stem}_weight_packed"))
        for name in layer._parameters.keys() & names:
            tensor = getattr(layer, name).data
            if stem == "w13" and self.moe.activation.value == INTERLEAVED:
                tensor.copy_(tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2))
            # A reload leaves the padding uninitialized. Gate and up each have their own.
            matrices = tensor.view(-1, sizes[0][1], *tensor.shape[2:])
            for dim, (loaded, padded) in zip(range(1, tensor.dim()), sizes, strict=False):
                matrices.transpose(0, dim)[matrices.shape[dim] * loaded // padded :] = 0
            getattr(layer, name).weight_loader = _refuse_to_load
        for name, tensor in zip(names, octile.pack(self.operand(layer, stem)), strict=False):
            replace_parameter(layer, name, tensor.view(torch.uint8))

    def operand(self, layer: Any, stem: str) -> octile.Scaled:
        data, scale = getattr(layer, f"{stem}_weight"), getattr(layer, f"{stem}_weight_scale")
        return octile.Scaled(data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu))

    def vllm_quant_config(self, layer: Any) -> Any:
        return mxfp4_w4a16_moe_quant_config(w1_scale=None, w2_scale=None)


def _padding_loader(load: Callable[..., Any], size: int) -> Callable[..., Any]:
    """vLLM splits a gate or up bias evenly over the ranks, so this first pads it to `size`."""

    @functools.wraps(load)
    def load_padded(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *args: Any, **kw: Any
    ) -> Any:
        if shard_id in ("w1", "w3"):
            loaded_weight = functional.pad(loaded_weight, (0, size - loaded_weight.shape[-1]))
        return load(param, loaded_weight, weight_name, shard_id, *args, **kw)

    return load_padded


def _refuse_to_load(*args: Any, **kwargs: Any) -> NoReturn:
    raise octile.UnsupportedError(
        "these MXFP4 experts are packed for the kernels, so a checkpoint's tensors no longer fit "
        "their parameters; call vLLM's reload_weights in place of load_weights"
    )
