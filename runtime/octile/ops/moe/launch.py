"""Runs an expert layer."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.dispatch.moe import ask_moe_plan
from octile.ops.moe.args import addressable, has_even_rows, moe_args
from octile.ops.moe.call import MoeCall, MoeSpec, check_call, inputs, same_layout
from octile.ops.moe.reference import compute


def run(call: MoeCall) -> Tensor:
    if results := repeat(*_key_and_tensors(call)):
        return results[0]
    spec = check_call(call)
    if not call.x_data.is_cuda:
        if call.options and call.options.forces_a_plan():  # only the library can check those
            out = call.x_data.new_empty(call.x_data.shape, dtype=spec.out_dtype)
            ask_moe_plan(moe_args(addressable(call), spec, out))
        return compute(call, spec)
    if call.out is not None and not has_even_rows(call.out):
        out = call.out.new_empty(call.out.shape)
        return call.out.copy_(_launch(addressable(call)._replace(out=out), spec))
    return _launch(addressable(call), spec)


def _key_and_tensors(call: MoeCall) -> tuple[Hashable, list[Tensor]]:
    """What `repeat` takes. The tensors are in the order of `inputs`, and then `out`."""
    x, gate_up, down, ids, weights, activation, *optional, on_input, out, options = call
    try:
        x_data, x_scale = (x, None) if isinstance(x, Tensor) else x
        if out is x_data:  # a guard fails where it sees one tensor twice
            x_data = x_data.detach()
        # Routers often give slices.
        tensors = [x_data, *gate_up, *down, ids.contiguous(), weights.contiguous()]
        kinds: Any = type(gate_up), type(down)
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
    args = moe_args(call, spec, out)
    read = inputs(call, spec)
    Launch(
        abi.library().octile_moe,
        args,
        read,
        {"out.data": out},
        allocates=call.out is None,
        workspace_bytes=functools.partial(_workspace_bytes, args),
        in_place="x.data" if same_layout(out, x) else None,
    ).first(key, [*read.values(), out])
    return out


def _workspace_bytes(args: abi.MoeArgs, stream: int) -> int:
    return ask_moe_plan(abi.on_stream(args, stream)).workspace_bytes
