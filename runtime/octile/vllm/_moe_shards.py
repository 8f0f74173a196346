"""Mixins for formats in which a rank's shard of the experts may start or end inside a block."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend

import octile
from octile.scaled import as_uint8, ceil_div, round_up
from octile.vllm._experts import INTERLEAVED
from octile.vllm._formats import MXFP4, NVFP4, Format
from octile.vllm._moe_methods import BLOCK, GATE_UP, OctileMoEMethod


class GroupsMoEMethod(OctileMoEMethod):
    """For MX, NVFP4 and INT4. Each rank loads whole groups, and the last ranks hold the padding."""

    def configure(self, format: Format) -> None:
        super().configure(format)
        self.moe.tp_shard_with_padding = self.moe.intermediate_size_per_partition % format.group > 0
        if format == MXFP4:
            self.mxfp4_backend = Mxfp4MoeBackend.NONE

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Skips the padding that vLLM's kernels need."""
        hidden, inner = FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)
        return hidden, round_up(inner, self._format.group)

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if self.moe.tp_shard_with_padding and hasattr(layer, "w13_bias"):
            # vLLM splits a gate or up bias evenly over the ranks.
            size = self.moe.intermediate_size_per_partition * self.moe.tp_size
            _adjust_loading(layer.w13_bias, lambda t: functional.pad(t, (0, size - t.shape[-1])))

    def _arrange(self, prefix: str, tensors: dict[str, Tensor], biases: list[Tensor]) -> None:
        """Also zeroes the padding, which vLLM leaves uninitialized. Gate and up each have some."""
        if self._format == NVFP4 and self.moe.activation.value == INTERLEAVED:
            # Gate and up are one stored tensor, so vLLM has loaded only the gate's global scale.
            *_, global_scale = tensors.values()
            global_scale.copy_(global_scale[:, :1].clone())
        super()._arrange(prefix, tensors, biases)
        hidden = self.moe.hidden_dim_unpadded, self.moe.hidden_dim
        inner = self._loaded_intermediate_size(), self.moe.intermediate_size_per_partition
        projections = self.moe.w13_num_shards if prefix == GATE_UP else 1
        sizes = (inner, hidden) if prefix == GATE_UP else (hidden, inner)
        for tensor in map(as_uint8, (*tensors.values(), *biases)):
            parts = tensor.unflatten(1, (projections, -1))
            for dim, (loaded, padded) in zip(range(2, parts.dim()), sizes, strict=False):
                parts.transpose(0, dim)[ceil_div(parts.shape[dim] * loaded, padded) :] = 0

    def _loaded_intermediate_size(self) -> int:
        moe, group = self.moe, self._format.group
        size: int = moe.intermediate_size_per_partition_unpadded
        if moe.tp_shard_with_padding:
            size = moe.intermediate_size_per_partition
            size = max(0, min(size, moe.intermediate_size - moe.tp_rank * size))
        elif size % group:  # the model has padded its experts itself
            raise octile.UnsupportedError(
                f"the model gives each rank {size} of its experts' intermediate size, which splits "
                f"{self._format.name.upper()}'s blocks of {group}; use fewer ranks or "
                "--enable-expert-parallel"
            )
        return size


class BlockMoEMethod(OctileMoEMethod):
    """For block FP8. It pads only shards that end inside a block, which vLLM alone would refuse."""

    def configure(self, format: Format) -> None:
        super().configure(format)
        pad_tp_shard_to_weight_blocks(self.moe, [BLOCK, BLOCK])


class PartialBlockMoEMethod(OctileMoEMethod):
    """For block FP8 whose intermediate size a rank, such as 704 or 192, has one partial block.

    Padding would cost memory, and vLLM's smaller blocks are no format of Octile's. So the gate and
    up rows get a scale for each 1x128, and a partial first block moves to the end of the shard. No
    value changes. The loaders do all this, so that they can load again later.
    """

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        self.weight_scale_refine = None  # or vLLM's loader would repeat the scales
        moe, experts = self.moe, len(layer.w2_weight)
        shard, hidden_blocks = moe.intermediate_size_per_partition, ceil_div(moe.hidden_dim, BLOCK)
        start = moe.tp_rank * shard
        order = torch.arange(start, start + shard, device="cpu").roll(-(-start % BLOCK))

        def reorder(tensor: Tensor, dim: int) -> Tensor:
            """vLLM reads only this rank's part of the result, so the rest stays unwritten."""
            if start % BLOCK == 0:
                return tensor
            own = as_uint8(tensor).index_select(dim, order.to(tensor.device))
            result = own.new_empty(tensor.shape)
            places = torch.arange(start, start + shard, device=tensor.device)
            return result.index_copy_(dim, places, own).view(tensor.dtype)

        def for_each_row(scale: Tensor) -> Tensor:
            return reorder(scale.repeat_interleave(BLOCK, -2)[..., : moe.intermediate_size, :], -2)

        def own_blocks(scale: Tensor) -> Tensor:
            """Once for each rank, since vLLM takes an even share."""
            return scale[..., (order[::BLOCK] // BLOCK).repeat(moe.tp_size).to(scale.device)]

        gate_up, down = layer.w13_weight_scale_inv, layer.w2_weight_scale_inv
        rows = moe.w13_num_shards * shard
        gate_up.data = gate_up.new_ones(experts, hidden_blocks, rows).mT  # loads fastest
        down.data = down.new_ones(experts, hidden_blocks, ceil_div(shard, BLOCK))
        _adjust_loading(gate_up, for_each_row)
        _adjust_loading(down, own_blocks)
        _adjust_loading(layer.w13_weight, lambda weight: reorder(weight, -2))
        _adjust_loading(layer.w2_weight, lambda weight: reorder(weight, -1))
        if moe.has_bias:
            _adjust_loading(layer.w13_bias, lambda bias: reorder(bias, -1))


def _adjust_loading(parameter: Any, adjust: Callable[[Tensor], Tensor]) -> None:
    """Passes a checkpoint's tensors for one projection through `adjust` before vLLM shards them."""
    load = parameter.weight_loader

    @functools.wraps(load)
    def load_adjusted(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *args: Any, **kw: Any
    ) -> Any:
        if shard_id in ("w1", "w2", "w3"):  # gpt-oss's loader has shards of its own
            loaded_weight = adjust(loaded_weight)
        return load(param, loaded_weight, weight_name, shard_id, *args, **kw)

    parameter.weight_loader = load_adjusted
