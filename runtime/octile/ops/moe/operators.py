"""The expert layer as two operators, `fused_moe` and `fused_moe_out`."""

import functools
from typing import Any

import torch
from torch import Tensor

from octile.activation import activation_text, parse_activation
from octile.ops.moe.call import MoeCall
from octile.ops.moe.launch import run
from octile.ops.options import LAYER_OPTION_COUNT, LAYER_OPTIONS, flat_options, options_from
from octile.ops.registry import WEIGHT_REST, as_pair, define, define_out, flatten, unflatten

_ARGUMENTS = (
    "Tensor x, Tensor? x_scale, Tensor gate_up, Tensor gate_up_scale, Tensor down, "
    "Tensor down_scale, Tensor expert_ids, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? expert_map, bool weights_on_input, "
    f"str? activation, {LAYER_OPTIONS}, "
    f"{WEIGHT_REST.format('gate_up')}, {WEIGHT_REST.format('down')}"
)


def fused_moe(call: MoeCall) -> Tensor:
    """Records `run` in the graph."""
    gate_up, down = flatten("gate_up", call.gate_up), flatten("down", call.down)
    arguments = (
        *((call.x, None) if isinstance(call.x, Tensor) else as_pair("x", call.x)),
        *gate_up[:2],
        *down[:2],
        *(call.expert_ids, call.weights, call.gate_up_bias, call.down_bias),
        *(call.expert_map, call.weights_on_input, activation_text(call.activation)),
        *flat_options(call.options, of_layer=True),
        *((*gate_up[2:], *down[2:]) if gate_up[2] or down[2] else ()),
    )
    if call.out is None:
        result: Tensor = torch.ops.octile.fused_moe(*arguments)
        return result
    torch.ops.octile.fused_moe_out(call.out, *arguments)
    return call.out


def _kernel(out: Tensor | None, x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    gate_up, gate_up_scale, down, down_scale, expert_ids, weights, *rest = arguments
    gate_up_bias, down_bias, expert_map, weights_on_input, activation, *rest = rest
    options, formats = rest[:LAYER_OPTION_COUNT], rest[LAYER_OPTION_COUNT:]
    call = MoeCall(
        x if x_scale is None else (x, x_scale),
        unflatten(gate_up, gate_up_scale, *formats[:2]),
        unflatten(down, down_scale, *formats[2:]),
        expert_ids,
        weights,
        parse_activation(activation),
        gate_up_bias,
        down_bias,
        expert_map,
        weights_on_input,
        out,
        options_from(*options),
    )
    return run(call)


def _fake(x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x_scale is None else torch.bfloat16)


define(f"fused_moe({_ARGUMENTS}) -> Tensor", functools.partial(_kernel, None), _fake)
define_out(f"fused_moe_out(Tensor(a!) out, {_ARGUMENTS}) -> ()", _kernel)
