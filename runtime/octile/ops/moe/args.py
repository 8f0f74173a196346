"""Turns the tensors of a checked expert layer into the library's argument struct."""

import torch
from torch import Tensor

from octile._native import abi
from octile._native.memory import is_unit_stride, pitches
from octile.dispatch.moe import contiguous_moe_args, pack_settings
from octile.ops.gemm.operands import NO_DIMS, describe_operand, merges, set_strides
from octile.ops.moe.call import MoeCall, MoeSpec, read_x
from octile.scaled import FLOAT_DTYPES

_TOKENS = slice(0, -1)


def addressable(call: MoeCall) -> MoeCall:
    """The layer with copies of the tensors that the library cannot read as they lie.

    The experts are too large to copy on every call, so their checks refuse them instead.
    """
    x = call.x
    if isinstance(x, Tensor):
        x = _aligned_rows(x)
    else:
        cast = read_x(x)
        scale, _ = cast.kernel_scale()
        readable = scale.dtype == torch.float32 and merges(scale, _TOKENS)
        x = _aligned_rows(cast.data), cast.scale if readable else scale.float().contiguous()
    weights = call.weights if call.weights.dtype in FLOAT_DTYPES else call.weights.float()
    gate_up_bias, down_bias, expert_map = (
        None if tensor is None else tensor.contiguous()
        for tensor in (call.gate_up_bias, call.down_bias, call.expert_map)
    )
    return call._replace(
        x=x,
        expert_ids=call.expert_ids.contiguous(),
        weights=weights.contiguous(),
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
    )


def has_even_rows(tensor: Tensor) -> bool:
    """Whether it is a matrix with one row stride, once its leading dimensions are flattened."""
    return is_unit_stride(tensor) and merges(tensor, _TOKENS)


def _aligned_rows(x: Tensor) -> Tensor:
    row_bytes = x.shape[-1] * x.element_size()
    aligned = x.data_ptr() % 16 == 0 and all(p % 16 == 0 and p >= row_bytes for p in pitches(x))
    if x.numel() == 0 or (aligned and has_even_rows(x)):
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def moe_args(call: MoeCall, spec: MoeSpec, out: Tensor) -> abi.MoeArgs:
    """The struct of an `addressable` layer."""
    sizes = spec.tokens, spec.experts, spec.hidden, spec.inner, spec.top_k
    args = contiguous_moe_args(*sizes, (spec.gate_up.block[0], spec.down.block[0]))
    if isinstance(call.x, Tensor):
        args.x.data, args.x.dtype = call.x.data_ptr(), abi.dtype_code(call.x.dtype)
        set_strides(args.x, call.x, row_stride=_TOKENS)
    else:
        describe_operand(args.x, read_x(call.x), _TOKENS, NO_DIMS, by_row=True)
    args.gate_up_format = describe_operand(args.gate_up, spec.gate_up)
    args.down_format = describe_operand(args.down, spec.down)
    args.expert_ids, args.ids_dtype = _address_and_type(call.expert_ids)
    args.weights, args.weights_dtype = _address_and_type(call.weights)
    if call.gate_up_bias is not None:
        args.gate_up_bias, args.gate_up_bias_dtype = _address_and_type(call.gate_up_bias)
    if call.down_bias is not None:
        args.down_bias, args.down_bias_dtype = _address_and_type(call.down_bias)
    if call.expert_map is not None:
        args.expert_map, args.all_experts = call.expert_map.data_ptr(), len(call.expert_map)
    args.out.data, args.out.dtype = _address_and_type(out)
    set_strides(args.out, out, row_stride=_TOKENS)
    pack_settings(args, spec.activation, call.weights_on_input, call.options)
    return args


def _address_and_type(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), abi.dtype_code(tensor.dtype)
