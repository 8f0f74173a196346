"""`fused_moe` on frozen weights in any format, with gradients for the input and the routing."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile._native.launch import repeat
from octile.activation import Activation, activation_text, parse_activation
from octile.formats import CLASSES, Weight
from octile.nn._operands import features_of, runnable, transposes_exactly, typed, without_constant_b
from octile.nn.experts._casts import gather_cast
from octile.nn.experts._gradients import Wanted, backward, bias_shares, records_gradient
from octile.nn.experts._sorted import add_expert_bias, multiply, sort_choices
from octile.ops.cast.weights import empty_transpose, prepare_transpose
from octile.ops.registry import (
    ALL_OPTIONS,
    all_options,
    define,
    define_differentiable,
    options_from,
)
from octile.ops.tracing import PLAIN_TYPES, is_exporting, is_tracing
from octile.options import Options
from octile.scaled import FLOAT_DTYPES, Scaled, scale_shape

_WIDENED_ELEMENTS = 2**27  # at a time, when a weight is cast again


class Frozen(NamedTuple):
    """A layer's weights as an operator's arguments: see `typed`."""

    gate_up: list[Tensor]
    gate_up_layout: str
    down: list[Tensor]
    down_layout: str
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Settings(NamedTuple):
    activation: Activation | None
    options: Options | None

    def flat(self) -> tuple[Any, ...]:
        """As an operator's last arguments."""
        return activation_text(self.activation), *all_options(self.options, of_layer=True)


def frozen_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, frozen: Frozen, settings: Settings
) -> Tensor:
    if is_exporting():
        y: Tensor = torch.ops.octile.differentiable_frozen_experts(
            x, expert_ids, weights, *frozen, *settings.flat()
        )
        return y
    return _differentiable(x, expert_ids, weights, frozen, settings)


def _differentiable(
    x: Tensor, expert_ids: Tensor, weights: Tensor, frozen: Frozen, settings: Settings
) -> Tensor:
    is_tensors = isinstance(x, Tensor) and isinstance(weights, Tensor)  # else `fused_moe` raises
    if not (is_tensors and records_gradient(x, weights)):
        return _forward(x, expert_ids, weights, frozen, settings)
    layouts = frozen.gate_up_layout, frozen.down_layout
    tensors = frozen.gate_up_bias, frozen.down_bias, *frozen.gate_up, *frozen.down
    y: Tensor = _FrozenExperts.apply(
        x, expert_ids, weights, lambda: settings, *layouts, len(frozen.gate_up), *tensors
    )
    return y


def _forward(
    x: Tensor, expert_ids: Tensor, weights: Tensor, frozen: Frozen, settings: Settings
) -> Tensor:
    if is_tracing():  # so that no graph holds a view in FP4 or E8M0
        y: Tensor = torch.ops.octile.frozen_experts(
            x, expert_ids, weights, *frozen, *settings.flat()
        )
        return y
    return _fused(x, expert_ids, weights, frozen, settings)


def _fused(
    x: Tensor, expert_ids: Tensor, weights: Tensor, frozen: Frozen, settings: Settings
) -> Tensor:
    gate_up = runnable(frozen.gate_up, frozen.gate_up_layout)
    down, options = runnable(frozen.down, frozen.down_layout), settings.options
    if (type(gate_up).__name__, type(down).__name__) != (frozen.gate_up_layout, frozen.down_layout):
        options = without_constant_b(options)
    return octile.fused_moe(
        x,
        gate_up,
        down,
        expert_ids,
        weights,
        activation=settings.activation,
        gate_up_bias=frozen.gate_up_bias,
        down_bias=frozen.down_bias,
        options=options,
    )


class _FrozenExperts(torch.autograd.Function):
    """It saves only its inputs, and computes the first product again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        settings: Callable[[], Settings],  # Dynamo 2.8 would rebuild an `Activation` wrongly
        gate_up_layout: str,
        down_layout: str,
        gate_up_count: int,
        *tensors: Any,
    ) -> Tensor:
        ctx.save_for_backward(x, expert_ids, weights, *tensors)
        ctx.settings, ctx.layouts = settings, (gate_up_layout, down_layout, gate_up_count)
        return _forward(x, expert_ids, weights, _regrouped(*ctx.layouts, *tensors), settings())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, expert_ids, given, *tensors = ctx.saved_tensors
        gate_up, gate_up_layout, down, down_layout, gate_up_bias, down_bias = _regrouped(
            *ctx.layouts, *tensors
        )
        needs_x, _, needs_weights = ctx.needs_input_grad[:3]
        tokens, top_k, experts = math.prod(x.shape[:-1]), expert_ids.shape[-1], down[0].shape[0]
        matrix, dy = x.reshape(tokens, x.shape[-1]), dy.reshape(tokens, x.shape[-1])
        ids, weights = expert_ids.reshape(tokens, top_k), given.reshape(tokens, top_k)
        weights = weights if weights.dtype in FLOAT_DTYPES else weights.float()
        order = ends, rows, row_choices = sort_choices(ids, experts)
        (cast,) = gather_cast(matrix, row_choices, top_k, True, False)
        is_traced = is_tracing() or type(gate_up[0]) not in PLAIN_TYPES
        product = torch.ops.octile.frozen_product if is_traced else _product
        transpose = torch.ops.octile.transposed_weight if is_traced else _transposed
        biased = () if gate_up_bias is None else (ids, row_choices, gate_up_bias)
        saved = [product(cast[0], cast[1], gate_up, gate_up_layout, ends, *biased)]
        saved += transpose(down, down_layout)
        saved += transpose(gate_up, gate_up_layout) if needs_x else []
        dweights, gradients = backward(
            dy, matrix, weights, order, saved, ctx.settings().activation, Wanted(needs_x)
        )
        if down_bias is not None and needs_weights:
            dweights = dweights + bias_shares(dy, down_bias, ids, rows)
        dx = None if gradients[0] is None else gradients[0].view(x.shape)
        dweights = dweights.to(given.dtype).view(given.shape)
        return dx, None, dweights if needs_weights else None, *[None] * (4 + len(tensors))


def _regrouped(
    gate_up_layout: str, down_layout: str, count: int, gate_up_bias: Any, down_bias: Any, *both: Any
) -> Frozen:
    gate_up, down = [*both[:count]], [*both[count:]]
    return Frozen(gate_up, gate_up_layout, down, down_layout, gate_up_bias, down_bias)


def _product(
    a: Tensor, a_scale: Tensor, weight: list[Tensor], layout: str, ends: Tensor, *biased: Tensor
) -> Tensor:
    """`biased` is empty, or has the last arguments of `add_expert_bias`."""
    b: Weight = typed(weight, layout)
    if CLASSES[layout].record.needs_packing:  # no GEMM takes it beside an FP8 operand
        b = _empty_blocks(weight[0], (*weight[0].shape[:2], a.shape[1]))
        _cast_again(weight, layout, b)
    y = multiply(Scaled(a, a_scale), b, ends)
    return add_expert_bias(y, *biased) if biased else y


def _transposed(weight: list[Tensor], layout: str) -> list[Tensor]:
    """In 128x128 blocks."""
    if transposes_exactly(weight) and weight[0].is_cuda:
        key, data = ("transpose", weight[0].numel()), weight[0]
        results = repeat(key, [data]) or prepare_transpose(data, empty_transpose(data)).first(key)
        return [
            *results,
            weight[1].mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        ]
    result = data, scale = _empty_transposed(weight, layout)
    if transposes_exactly(weight):
        data.view(torch.uint8).copy_(weight[0].view(torch.uint8).mT)
        scale.copy_(weight[1].mT)
    else:
        _cast_again(weight, layout, Scaled(data, scale).T)
    return result


def _cast_again(weight: list[Tensor], layout: str, out: Scaled) -> None:
    """Scales that are powers of two keep MX values, and round the others."""
    (data, scale), experts = out, typed(weight, layout).with_scale_grid()
    step = max(1, _WIDENED_ELEMENTS // data[0].numel())
    for start in range(0, len(data), step):
        part = slice(start, start + step)
        values = octile.dequantize(experts.map(itemgetter(part)), torch.float32)
        octile.quantize(values, (128, 128), scaling="pow2", out=(data[part], scale[part]))


def _empty_transposed(weight: list[Tensor], layout: str) -> list[Tensor]:
    data = weight[0]
    return [*_empty_blocks(data, (data.shape[0], features_of(data, layout), data.shape[1]))]


def _empty_blocks(like: Tensor, shape: tuple[int, ...]) -> Scaled:
    scale = like.new_empty(scale_shape(shape, (128, 128)), dtype=torch.float32)
    return Scaled(like.new_empty(shape, dtype=torch.float8_e4m3fn), scale)


def _from_operator(function: Any) -> Any:
    def call(x: Tensor, expert_ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        frozen, (activation, *flat) = rest[: len(Frozen._fields)], rest[len(Frozen._fields) :]
        settings = Settings(parse_activation(activation), options_from(*flat) if flat else None)
        y: Tensor = function(x, expert_ids, weights, Frozen(*frozen), settings)
        return y

    return call


def _empty_product(a: Tensor, a_scale: Tensor, weight: list[Tensor], *rest: Any) -> Tensor:
    return a.new_empty((a.shape[0], weight[0].shape[1]), dtype=torch.bfloat16)


_SCHEMA = (
    "(Tensor x, Tensor expert_ids, Tensor weights, Tensor[] gate_up, str gate_up_layout,"
    " Tensor[] down, str down_layout, Tensor? gate_up_bias, Tensor? down_bias, str? activation,"
    f" {ALL_OPTIONS}) -> Tensor"
)
_WEIGHT = "Tensor[] weight, str layout"
define(f"frozen_experts{_SCHEMA}", _from_operator(_fused), lambda x, *rest: x.new_empty(x.shape))
define_differentiable(f"differentiable_frozen_experts{_SCHEMA}", _from_operator(_differentiable))
define(
    f"frozen_product(Tensor a, Tensor a_scale, {_WEIGHT}, Tensor ends,"
    " Tensor? expert_ids=None, Tensor? row_choices=None, Tensor? bias=None) -> Tensor",
    _product,
    _empty_product,
)
define(f"transposed_weight({_WEIGHT}) -> Tensor[]", _transposed, _empty_transposed)
