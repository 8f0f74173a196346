"""The expert layer as two operators, `fused_moe` and `fused_moe_out`."""

import functools
from typing import Any

import torch
from torch import Tensor

from octile.activation import activation_text, parse_activation
from octile.ops.moe.call import Layer
from octile.ops.moe.launch import run
from octile.ops.moe.reference import compute
from octile.ops.options import LAYER_OPTIONS, flat_options, options_from
from octile.ops.registry import as_pair, define, define_out

_ARGUMENTS = (
    "Tensor x, Tensor? x_scale, Tensor gate_up, Tensor gate_up_scale, Tensor down, "
    "Tensor down_scale, Tensor expert_ids, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? expert_map, bool weights_on_input, "
    f"str? activation, {LAYER_OPTIONS}"
)


def fused_moe(layer: Layer) -> Tensor:
    """Records `run` in the graph."""
    arguments = (
        *((layer.x, None) if isinstance(layer.x, Tensor) else as_pair("x", layer.x)),
        *as_pair("gate_up", layer.gate_up),
        *as_pair("down", layer.down),
        *(layer.expert_ids, layer.weights, layer.gate_up_bias, layer.down_bias),
        *(layer.expert_map, layer.weights_on_input, activation_text(layer.activation)),
        *flat_options(layer.options, of_layer=True),
    )
    if layer.out is None:
        result: Tensor = torch.ops.octile.fused_moe(*arguments)
        return result
    torch.ops.octile.fused_moe_out(layer.out, *arguments)
    return layer.out


def _kernel(out: Tensor | None, x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    gate_up, gate_up_scale, down, down_scale, expert_ids, weights, *rest = arguments
    gate_up_bias, down_bias, expert_map, weights_on_input, activation, *options = rest
    layer = Layer(
        x if x_scale is None else (x, x_scale),
        (gate_up, gate_up_scale),
        (down, down_scale),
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
    return run(compute, layer)


def _fake(x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x_scale is None else torch.bfloat16)


define(f"fused_moe({_ARGUMENTS}) -> Tensor", functools.partial(_kernel, None), _fake)
define_out(f"fused_moe_out(Tensor(a!) out, {_ARGUMENTS}) -> ()", _kernel)
