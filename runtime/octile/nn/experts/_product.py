"""`fused_moe` on frozen weights in any format, with gradients for the input and the routing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile.activation import Activation, activation_text, parse_activation
from octile.nn._checkpoint import BLOCK, as_operand
from octile.nn.experts._casts import gather_cast
from octile.nn.experts._gradients import (
    HeldActivation,
    backward,
    multiply,
    records_gradient,
    sort_choices,
)
from octile.nn.linear._product import features_of
from octile.ops.registry import define, define_differentiable
from octile.ops.tracing import PLAIN_TYPES, is_exporting, is_tracing
from octile.scaled import FLOAT_DTYPES, Scaled, scale_shape

_WIDENED_ELEMENTS = 2**27  # at a time, when a weight is cast again

# The data and scale of gate_up and of down as a layer holds them, and then the two biases.
Held = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def frozen_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, held: Held, activation: Activation | None
) -> Tensor:
    if is_exporting():
        y: Tensor = torch.ops.octile.differentiable_frozen_experts(
            x, expert_ids, weights, *held, activation_text(activation)
        )
        return y
    return _differentiable(x, expert_ids, weights, held, activation)


def _differentiable(
    x: Tensor, expert_ids: Tensor, weights: Tensor, held: Held, activation: Activation | None
) -> Tensor:
    is_tensors = isinstance(x, Tensor) and isinstance(weights, Tensor)  # else `fused_moe` raises
    if not (is_tensors and records_gradient(x, weights)):
        return _forward(x, expert_ids, weights, held, activation)
    y: Tensor = _FrozenExperts.apply(x, expert_ids, weights, lambda: activation, *held)
    return y


def _forward(
    x: Tensor, expert_ids: Tensor, weights: Tensor, held: Held, activation: Activation | None
) -> Tensor:
    if is_tracing():  # so that no graph holds a view in FP4 or E8M0
        y: Tensor = torch.ops.octile.frozen_experts(
            x, expert_ids, weights, *held, activation_text(activation)
        )
        return y
    return _fused(x, expert_ids, weights, held, activation)


def _fused(
    x: Tensor, expert_ids: Tensor, weights: Tensor, held: Held, activation: Activation | None
) -> Tensor:
    gate_up, gate_up_scale, down, down_scale, gate_up_bias, down_bias = held
    return octile.fused_moe(
        x,
        as_operand(gate_up, gate_up_scale),
        as_operand(down, down_scale),
        expert_ids,
        weights,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )


class _FrozenExperts(torch.autograd.Function):
    """It keeps only its inputs, and computes the first product again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        activation: HeldActivation,
        *held: Any,
    ) -> Tensor:
        ctx.save_for_backward(x, expert_ids, weights, *held)
        ctx.activation = activation
        return _forward(x, expert_ids, weights, held, activation())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, expert_ids, given, *held = ctx.saved_tensors
        gate_up, gate_up_scale, down, down_scale, gate_up_bias, down_bias = held
        needs_x, _, needs_weights = ctx.needs_input_grad[:3]
        tokens, top_k, experts = math.prod(x.shape[:-1]), expert_ids.shape[-1], down.shape[0]
        matrix, dy = x.reshape(tokens, x.shape[-1]), dy.reshape(tokens, x.shape[-1])
        ids, weights = expert_ids.reshape(tokens, top_k), given.reshape(tokens, top_k)
        weights = weights if weights.dtype in FLOAT_DTYPES else weights.float()
        order = ends, rows, row_choices = sort_choices(ids, experts)
        (cast,) = gather_cast(matrix, row_choices, top_k, True, False)
        is_watched = is_tracing() or type(gate_up) not in PLAIN_TYPES
        product = torch.ops.octile.frozen_product if is_watched else _product
        transpose = torch.ops.octile.transposed_weight if is_watched else _transposed
        saved = [product(*cast, gate_up, gate_up_scale, ends), *transpose(down, down_scale)]
        saved += transpose(gate_up, gate_up_scale) if needs_x else []
        known = ids.clamp(0, experts - 1).long()
        if gate_up_bias is not None:
            saved[0] = (saved[0] + gate_up_bias[known.flatten()[row_choices]]).bfloat16()
        dx, dweights, _, _ = backward(dy, matrix, weights, order, saved, ctx.activation(), needs_x)
        if down_bias is not None and needs_weights:
            shares = (dy.float() @ down_bias.float().T).gather(1, known)
            dweights = dweights + shares.masked_fill(rows < 0, 0)
        dx = None if dx is None else dx.view(x.shape)
        dweights = dweights.to(given.dtype).view(given.shape)
        return dx, None, dweights if needs_weights else None, *[None] * (1 + len(held))


def _product(a: Tensor, a_scale: Tensor, weight: Tensor, scale: Tensor, ends: Tensor) -> Tensor:
    return multiply(Scaled(a, a_scale), as_operand(weight, scale), ends)


def _transposed(weight: Tensor, scale: Tensor) -> list[Tensor]:
    """In 128x128 blocks. Powers of two keep MX values as they are, and other rows are rounded."""
    result = data, transposed_scale = _empty_transposed(weight, scale)
    if weight.dtype == data.dtype and scale.shape == scale_shape(weight.shape, BLOCK):
        data.view(torch.uint8).copy_(weight.view(torch.uint8).mT)
        transposed_scale.copy_(as_operand(weight, scale).scale.mT)
        return result
    step = max(1, _WIDENED_ELEMENTS // data[0].numel())
    source = as_operand(weight, scale)
    for start in range(0, len(data), step):
        part = slice(start, start + step)
        own_scale = source.scale[part] if source.scale.numel() > 1 else source.scale
        values = octile.dequantize((source.data[part], own_scale), torch.float32)
        out = data[part].mT, transposed_scale[part].mT
        octile.quantize(values, BLOCK, scaling="pow2", out=out)
    return result


def _empty_transposed(weight: Tensor, scale: Tensor) -> list[Tensor]:
    shape = (weight.shape[0], features_of(weight), weight.shape[1])
    data = weight.new_empty(shape, dtype=torch.float8_e4m3fn)
    return [data, weight.new_empty(scale_shape(shape, BLOCK), dtype=torch.float32)]


def _from_operator(function: Any) -> Any:
    def call(x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        y: Tensor = function(x, expert_ids, weights, rest[:-1], parse_activation(rest[-1]))
        return y

    return call


_SCHEMA = (
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor gate_up, Tensor gate_up_scale,"
    " Tensor down, Tensor down_scale, Tensor? gate_up_bias, Tensor? down_bias, str? activation)"
    " -> Tensor"
)
define(f"frozen_experts{_SCHEMA}", _from_operator(_fused), lambda x, *rest: x.new_empty(x.shape))
define_differentiable(f"differentiable_frozen_experts{_SCHEMA}", _from_operator(_differentiable))
define(
    "frozen_product(Tensor a, Tensor a_scale, Tensor weight, Tensor scale, Tensor ends) -> Tensor",
    _product,
    lambda a, _, weight, *rest: a.new_empty((a.shape[0], weight.shape[1]), dtype=torch.bfloat16),
)
define("transposed_weight(Tensor weight, Tensor scale) -> Tensor[]", _transposed, _empty_transposed)
