"""Turns the tensors of a checked expert layer into the library's argument struct."""

import torch
from torch import Tensor

from octile._native import abi
from octile._native.memory import is_unit_stride, steps
from octile.moe_plan import pack_settings, packed_moe_args
from octile.ops.gemm.operands import NO_DIMS, describe_operand, merges, set_strides, with_row_scales
from octile.ops.moe.call import X_BLOCKS, Layer, LayerSpec
from octile.scaled import FLOAT_DTYPES, Scaled, infer_block

_TOKENS = slice(0, -1)


def addressable(layer: Layer, spec: LayerSpec) -> Layer:
    """The layer with copies of the tensors that the library cannot read as they lie.

    The experts are too large to copy on every call, so their checks refuse them instead.
    """
    x = layer.x
    if isinstance(x, Tensor):
        x = _aligned_rows(x)
    else:
        scale = with_row_scales(x, spec.x_block).scale
        readable = scale.dtype == torch.float32 and merges(scale, _TOKENS)
        x = _aligned_rows(x[0]), x[1] if readable else scale.float().contiguous()
    weights = layer.weights if layer.weights.dtype in FLOAT_DTYPES else layer.weights.float()
    gate_up_bias, down_bias, expert_map = (
        None if tensor is None else tensor.contiguous()
        for tensor in (layer.gate_up_bias, layer.down_bias, layer.expert_map)
    )
    return layer._replace(
        x=x,
        expert_ids=layer.expert_ids.contiguous(),
        weights=weights.contiguous(),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
    )


def has_even_rows(tensor: Tensor) -> bool:
    """Whether it is a matrix with one row stride, once its leading dimensions are flattened."""
    return is_unit_stride(tensor) and merges(tensor, _TOKENS)


def _aligned_rows(x: Tensor) -> Tensor:
    pitches = [stride * x.element_size() for stride, _ in steps(x[..., 0])]
    row_bytes = x.shape[-1] * x.element_size()
    aligned = x.data_ptr() % 16 == 0 and all(p % 16 == 0 and p >= row_bytes for p in pitches)
    if x.numel() == 0 or (aligned and has_even_rows(x)):
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def moe_args(layer: Layer, spec: LayerSpec, out: Tensor) -> abi.MoeArgs:
    """The struct of an `addressable` layer."""
    sizes = spec.tokens, spec.experts, spec.hidden, spec.inner, spec.top_k
    args = packed_moe_args(*sizes, (spec.blocks[0][0], spec.blocks[1][0]))
    if isinstance(layer.x, Tensor):
        args.x.data, args.x.dtype = layer.x.data_ptr(), abi.dtype_code(layer.x.dtype)
        set_strides(args.x, layer.x, row_stride=_TOKENS)
    else:
        block = infer_block("x", Scaled(*layer.x), X_BLOCKS)  # a copy may have another
        describe_operand(args.x, layer.x, block, _TOKENS, NO_DIMS, by_row=True)
    args.gate_up_format = describe_operand(args.gate_up, layer.gate_up, spec.blocks[0])
    args.down_format = describe_operand(args.down, layer.down, spec.blocks[1])
    args.expert_ids, args.ids_dtype = _address_and_type(layer.expert_ids)
    args.weights, args.weights_dtype = _address_and_type(layer.weights)
    if layer.gate_up_bias is not None:
        args.gate_up_bias, args.gate_up_bias_dtype = _address_and_type(layer.gate_up_bias)
    if layer.down_bias is not None:
        args.down_bias, args.down_bias_dtype = _address_and_type(layer.down_bias)
    if layer.expert_map is not None:
        args.expert_map, args.all_experts = layer.expert_map.data_ptr(), len(layer.expert_map)
    args.out.data, args.out.dtype = _address_and_type(out)
    set_strides(args.out, out, row_stride=_TOKENS)
    pack_settings(args, spec.activation, layer.weights_on_input, layer.options)
    return args


def _address_and_type(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), abi.dtype_code(tensor.dtype)
