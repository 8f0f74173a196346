"""An expert layer that keeps high-precision weights and runs all six of its products in FP8."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile.activation import Activation, activation_text, check_activation, parse_activation
from octile.errors import ArgumentError
from octile.nn._operands import K_MULTIPLE, result_dtype
from octile.nn.experts._casts import gather_cast
from octile.nn.experts._gradients import (
    ActivationGetter,
    backward,
    combine,
    multiply,
    records_gradient,
    sort_choices,
)
from octile.ops.moe.call import check_routing, check_sizes
from octile.ops.registry import define_differentiable
from octile.ops.tracing import check_local, is_exporting, is_tracing
from octile.scaled import FLOAT_DTYPES, Scaled, check_devices, check_tensor

_BLOCK = (128, 128)


def trainable_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = None,
) -> Tensor:
    """`octile.fused_moe` on high-precision weights, with gradients for all but `expert_ids`.

    As in `octile.linear`, activations and gradients are cast to e4m3 in blocks of 128 along each
    product's K, and the weights in 128x128 blocks. An expert that no token chose gets zeros.

    Args:
        x: `[..., H]`. The result has its type, or autocast's.
        gate_up, down: `[E, 2 * I, H]`, the gate's rows first, and `[E, H, I]`. H and I are
            multiples of 16.
        expert_ids, weights: `[..., top_k]`, as for `fused_moe`.
    """
    _check(x, gate_up, down, expert_ids, weights)
    check_activation(activation)
    tokens, top_k = math.prod(x.shape[:-1]), expert_ids.shape[-1]
    weights = weights if weights.dtype in FLOAT_DTYPES else weights.float()
    routing = expert_ids.reshape(tokens, top_k), weights.reshape(tokens, top_k)
    tensors = x.reshape(tokens, x.shape[-1]), gate_up, down, *routing
    if is_exporting():
        y = torch.ops.octile.trainable_moe(*tensors, activation_text(activation), result_dtype(x))
    else:
        y = _differentiable(*tensors, activation, result_dtype(x))
    return y.view(x.shape)


def _check(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
    named = {"x": x, "gate_up": gate_up, "down": down}
    for name, tensor in named.items():
        check_tensor(name, tensor, FLOAT_DTYPES)
        check_local(name, tensor)
        if name != "x" and (tensor.dim() != 3 or tensor.shape[0] == 0):
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but needs three dimensions: "
                "a matrix for each of one or more experts"
            )
    check_sizes(x, gate_up.shape, down.shape, K_MULTIPLE)
    check_routing(x, expert_ids, weights)
    check_devices("x", {**named, "expert_ids": expert_ids, "weights": weights})


def _differentiable(*arguments: Any) -> Tensor:
    x, gate_up, down, expert_ids, weights, activation, dtype = arguments
    if not records_gradient(x, gate_up, down, weights):
        return _forward(*arguments)[0]
    y: Tensor = _TrainableMoe.apply(
        x, gate_up, down, expert_ids, weights, lambda: activation, dtype
    )
    return y


def _forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation | None,
    dtype: torch.dtype,
    needs_x: bool = False,
    records: bool = False,
) -> list[Tensor]:
    """The result, followed by the tensors of `backward`'s arguments `order` and `saved`."""
    order = ends, rows, row_choices = sort_choices(expert_ids, gate_up.shape[0])
    (tokens,) = gather_cast(x, row_choices, expert_ids.shape[1], True, False)
    weight, gate_up_transposed = _cast_weight(gate_up, needs_x)
    inner = multiply(tokens, weight, ends)
    del tokens, weight
    weight, down_transposed = _cast_weight(down, records)
    y = multiply(octile.silu_mul_quantize(inner, activation=activation), weight, ends, dtype)
    return [combine(y, rows, weights), *order, inner, *down_transposed, *gate_up_transposed]


def _cast_weight(weight: Tensor, also_transposed: bool) -> tuple[Scaled, list[Tensor]]:
    if not also_transposed:
        return octile.quantize(weight, _BLOCK), []
    plain, column_major = octile.quantize_both(weight, _BLOCK)
    return plain, [column_major.data.mT, column_major.scale.mT]


class _TrainableMoe(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        activation: ActivationGetter,
        dtype: torch.dtype,
    ) -> Tensor:
        layer = x, gate_up, down, expert_ids, weights, activation(), dtype
        y, *saved = _forward(*layer, ctx.needs_input_grad[0], True)
        ctx.save_for_backward(x, weights, *saved)
        ctx.activation, ctx.dtypes = activation, (gate_up.dtype, down.dtype)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends, rows, row_choices, *saved = ctx.saved_tensors
        saved = list(saved)  # Dynamo 2.11 makes it a tuple
        if not is_tracing():  # a compiler frees each tensor after its last use anyway
            ctx.maybe_clear_saved_tensors()
        needs_x, needs_gate_up, needs_down, _, needs_weights = ctx.needs_input_grad[:5]
        dtypes = ctx.dtypes[0] if needs_gate_up else None, ctx.dtypes[1] if needs_down else None
        dx, dweights, dgate_up, ddown = backward(
            dy, x, weights, (ends, rows, row_choices), saved, ctx.activation(), needs_x, dtypes
        )
        return (
            dx,
            dgate_up,
            ddown,
            None,
            dweights.to(weights.dtype) if needs_weights else None,
            None,
            None,
        )


def _exported(*arguments: Any) -> Tensor:
    *tensors, text, dtype = arguments
    return _differentiable(*tensors, parse_activation(text), dtype)


define_differentiable(
    "trainable_moe(Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor weights,"
    " str? activation, ScalarType dtype) -> Tensor",
    _exported,
)
