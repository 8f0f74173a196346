"""Runs an expert layer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.dispatch.moe import ask_moe_plan, contiguous_moe_args, pack_settings
from octile.ops.gemm.operands import (
    NO_DIMS,
    aligned_rows,
    describe_operand,
    has_even_rows,
    merges,
    set_strides,
)
from octile.ops.gemm.uncast import as_16_bits, check_packed
from octile.ops.moe.call import MoeCall, MoeSpec, check_call, inputs, read_x, same_layout
from octile.ops.moe.reference import compute
from octile.scaled import FLOAT_DTYPES

_TOKENS = slice(0, -1)


def run(call: MoeCall) -> Tensor:
    if results := repeat(*_key_and_tensors(call)):
        return results[0]
    spec = check_call(call)
    if not call.x_data.is_cuda:
        if call.options and call.options.forces_a_plan():  # only the library can check those
            out = call.x_data.new_empty(call.x_data.shape, dtype=spec.out_dtype)
            ask_moe_plan(_moe_args(_addressable(call, spec), spec, out))
        return compute(call, spec)
    check_packed({"gate_up": spec.gate_up, "down": spec.down}, call.options)
    given, readable = call.out, _addressable(call, spec)
    is_rounded = readable.x_data.dtype != call.x_data.dtype  # a cached launch would give x's type
    if is_rounded if given is None else not has_even_rows(given):
        out = call.x_data.new_empty(call.x_data.shape, dtype=spec.out_dtype)
        if given is not None and call.accumulate:
            out.copy_(given)
        _launch(readable._replace(out=out), spec)
        return out if given is None else given.copy_(out)
    return _launch(readable, spec)


def _key_and_tensors(call: MoeCall) -> tuple[Hashable, list[Tensor]]:
    """What `repeat` takes. The tensors are in the order of `inputs`, and then `out`."""
    x, gate_up, down, ids, weights, activation, *optional, on_input, out, options, adds = call
    try:
        x_data, x_scale = (x, None) if isinstance(x, Tensor) else x
        if out is x_data:  # a guard fails where it sees one tensor twice
            x_data = x_data.detach()
        # Routers often give slices.
        tensors = [x_data, *gate_up, *down, ids.contiguous(), weights.contiguous()]
        kinds: Any = type(gate_up), type(down), len(tensors), adds
        key = ["moe", x_data.numel(), tensors[1].numel(), kinds, activation, on_input, options]
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None, []  # the checks name the fault
    for tensor in (x_scale, *optional, out):
        key.append(tensor is None)
        if tensor is not None:
            tensors.append(tensor)
    return tuple(key), tensors


def _launch(call: MoeCall, spec: MoeSpec) -> Tensor:
    key, tensors = _key_and_tensors(call)
    if results := repeat(key, tensors):  # the copies may be laid out like earlier ones
        return results[0]
    x, out = call.x_data, call.out
    if out is None:
        out = x.new_empty(x.shape, dtype=spec.out_dtype)
    args = _moe_args(call, spec, out)
    return Launch(
        abi.library().octile_moe,
        args,
        inputs(call, spec),
        {"out.data": out},
        allocates=call.out is None,
        workspace_bytes=lambda stream: ask_moe_plan(abi.on_stream(args, stream)).workspace_bytes,
        in_place="x.data" if same_layout(out, x) else None,
    ).first(key)[0]


def _addressable(call: MoeCall, spec: MoeSpec) -> MoeCall:
    """The layer with copies of the tensors that the library cannot read as they lie.

    The experts are too large to copy on every call, so their checks refuse them instead.
    """
    x = call.x
    if isinstance(x, Tensor):
        x = aligned_rows(as_16_bits(x, x.dtype) if spec.is_uncast else x)
    else:
        cast = read_x(x)
        scale, _ = cast.kernel_scale()
        readable = scale.dtype == torch.float32 and merges(scale, _TOKENS)
        x = aligned_rows(cast.data), cast.scale if readable else scale.float().contiguous()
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


def _moe_args(call: MoeCall, spec: MoeSpec, out: Tensor) -> abi.MoeArgs:
    """The struct of an `_addressable` layer."""
    sizes = spec.tokens, spec.experts, spec.hidden, spec.inner, spec.top_k
    args = contiguous_moe_args(
        *sizes, (spec.gate_up.block[0], spec.down.block[0]), spec.activation.parts
    )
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
    args.out.accumulate = call.accumulate
    set_strides(args.out, out, row_stride=_TOKENS)
    pack_settings(args, spec.activation, call.weights_on_input, call.options)
    return args


def _address_and_type(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), abi.dtype_code(tensor.dtype)
