"""Takes over the method that vLLM chose for a layer of experts, where Octile can run it."""

from typing import Any

from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

from octile.scaled import WHOLE
from octile.vllm._common import add_mixin, unsupported_input_reason
from octile.vllm._experts import INTERLEAVED, OctileExperts
from octile.vllm._formats import BLOCK_FP8, Format, format_of
from octile.vllm._moe_methods import BLOCK, OctileMoEMethod, OnlineMoEMethod
from octile.vllm._moe_shards import BlockMoEMethod, GroupsMoEMethod, PartialBlockMoEMethod


def take_over_experts(method: Any) -> Any:
    format = format_of(method)
    if isinstance(format, Format) and unsupported_reason(method) is None:
        if isinstance(method, OnlineMoEMethodBase):
            add_mixin(method, OnlineMoEMethod)
        elif format == BLOCK_FP8:
            is_partial = _has_partial_block(method)
            add_mixin(method, PartialBlockMoEMethod if is_partial else BlockMoEMethod)
        else:
            add_mixin(method, OctileMoEMethod if format.group == WHOLE else GroupsMoEMethod)
        method.configure(format)
    return method


def unsupported_reason(method: Any) -> str | None:
    """Why a layer of experts stays with vLLM."""
    format, moe = format_of(method), method.moe
    if not isinstance(format, Format):
        return format or f"the plugin does not take {type(method).__name__}"
    if reason := unsupported_input_reason(format, moe.in_dtype):
        return reason
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if not OctileExperts._supports_parallel_config(moe.moe_parallel_config):
        return f"the plugin does not take tokens from {moe.moe_parallel_config.all2all_backend}"
    layout = OctileExperts.activation_format()
    _, reason = OctileExperts.is_supported_config(OctileExperts, moe, None, None, layout)
    return f"Octile's {reason}" if reason else _unsupported_sizes_reason(method, format)


def _unsupported_sizes_reason(method: Any, format: Format) -> str | None:
    moe = method.moe
    shard = moe.intermediate_size_per_partition
    # A shard that splits a group is padded, unless a group is a whole row.
    sizes = moe.hidden_dim_unpadded, shard if format.group == WHOLE else moe.intermediate_size
    if any(size % format.k_multiple for size in sizes):
        return f"their sizes, {sizes[0]} and {sizes[1]}, are not multiples of {format.k_multiple}"
    if format == BLOCK_FP8 and moe.activation.value == INTERLEAVED:
        return "their gate and up rows alternate within a block"
    if _has_partial_block(method) and moe.tp_size > 1 and shard % (BLOCK // 2):
        return (
            f"some ranks' intermediate size of {shard} starts inside one block of {BLOCK} and "
            "ends inside another, which --enable-expert-parallel avoids"
        )
    return None


def _has_partial_block(method: Any) -> bool:
    """Whether a rank's shard ends inside a block, for which vLLM plans to refine the scales."""
    return getattr(method, "weight_scale_refine", None) is not None
