"""An expert layer that keeps high-precision weights and runs all six of its products in FP8."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from octile.activation import Activation, activation_text, parse_activation
from octile.errors import ArgumentError
from octile.nn._buffers import call_with_buffers, target_of
from octile.nn._operands import K_MULTIPLE, result_dtype
from octile.nn.experts._gradients import (
    ActivationGetter,
    Wanted,
    backward,
    bias_shares,
    records_gradient,
)
from octile.nn.experts._sorted import (
    activated_product,
    cast_weight,
    combine,
    multiply,
    sort_choices,
)
from octile.ops.moe.call import check_routing, check_sizes
from octile.ops.moe.reference import local_ids
from octile.ops.registry import define_differentiable
from octile.ops.tracing import check_local, is_exporting, is_tracing
from octile.scaled import FLOAT_DTYPES, check_devices, check_shaped, check_tensor


def trainable_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    gate_up_grad: Tensor | None = None,
    down_grad: Tensor | None = None,
) -> Tensor:
    """`octile.fused_moe` on high-precision weights, with gradients for all its floats.

    As in `octile.linear`, activations and gradients are cast to e4m3 in blocks of 128 along each
    product's K, and the weights in 128x128 blocks. An expert that no token chose gets zeros.

    Args:
        x: `[..., H]`. The result has its type, or autocast's.
        gate_up, down: `[E, 2 * I, H]`, the gate's rows first, and `[E, H, I]`. H and I are
            multiples of 16. If the activation is not gated, the first is `[E, I, H]`.
        expert_ids, weights, gate_up_bias, down_bias, expert_map: As for `fused_moe`.
        gate_up_grad, down_grad: For each weight, what `weight_grad` is to `octile.linear`.
    """
    _check(x, gate_up, down, expert_ids, weights, activation, gate_up_bias, down_bias, expert_map)
    tokens, top_k = math.prod(x.shape[:-1]), expert_ids.shape[-1]
    weights = weights if weights.dtype in FLOAT_DTYPES else weights.float()
    ids = local_ids(expert_ids.reshape(tokens, top_k), expert_map)
    tensors = x.reshape(tokens, x.shape[-1]), gate_up, down, ids, weights.reshape(tokens, top_k)
    rest = result_dtype(x), gate_up_bias, down_bias
    if gate_up_grad is not None or down_grad is not None:
        buffers = {"gate_up_grad": (gate_up_grad, gate_up), "down_grad": (down_grad, down)}
        y = call_with_buffers(_differentiable, buffers, *tensors, activation, *rest)
    elif is_exporting():
        y = torch.ops.octile.trainable_moe(*tensors, activation_text(activation), *rest)
    else:
        y = _differentiable(*tensors, activation, *rest)
    return y.view(x.shape)


def _check(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
) -> None:
    named = {"x": x, "gate_up": gate_up, "down": down}
    for name, tensor in named.items():
        check_tensor(name, tensor, FLOAT_DTYPES)
        check_local(name, tensor)
        if name != "x" and (tensor.dim() != 3 or tensor.shape[0] == 0):
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}, but needs three dimensions: "
                "a matrix for each of one or more experts"
            )
    check_sizes(x, gate_up.shape, down.shape, K_MULTIPLE, activation)
    check_routing(x, expert_ids, weights, expert_map)
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    for (name, bias), weight in zip(biases.items(), (gate_up, down), strict=True):
        if bias is not None:
            check_shaped(
                name, bias, FLOAT_DTYPES, weight.shape[:2], "one for each row of its weight"
            )
            check_local(name, bias)
    routing = {"expert_ids": expert_ids, "weights": weights, "expert_map": expert_map}
    check_devices("x", {**named, **biases, **routing})


def _differentiable(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation | None,
    dtype: torch.dtype,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *buffers: Tensor | None,
) -> Tensor:
    tensors = x, gate_up, down, gate_up_bias, down_bias, weights
    if not records_gradient(*tensors):
        return _forward(*tensors, expert_ids, activation, dtype)[0]
    settings = lambda: activation, dtype, buffers or (None, None)
    y: Tensor = _TrainableMoe.apply(*tensors, expert_ids, *settings)
    return y


def _forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    expert_ids: Tensor,
    activation: Activation | None,
    dtype: torch.dtype,
    needs_x: bool = False,
    records: bool = False,
) -> list[Tensor]:
    """The result, followed by the tensors of `backward`'s arguments `order` and `saved`."""
    order = ends, rows, row_choices = sort_choices(expert_ids, gate_up.shape[0])
    weight, gate_up_transposed = cast_weight(gate_up, needs_x)
    product, activated = activated_product(
        x, expert_ids, row_choices, ends, weight, gate_up_bias, activation
    )
    del weight
    weight, down_transposed = cast_weight(down, records)
    y = combine(multiply(activated, weight, ends, dtype), rows, weights)
    if down_bias is not None:  # an expert's id is its row of the bias
        y = y + combine(down_bias.to(dtype), rows.where(rows < 0, expert_ids), weights)
    return [y, *order, product, *down_transposed, *gate_up_transposed]


class _TrainableMoe(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        weights: Tensor,
        expert_ids: Tensor,
        activation: ActivationGetter,
        dtype: torch.dtype,
        buffers: tuple[Tensor | None, Tensor | None],
    ) -> Tensor:
        learned = x, gate_up, down, gate_up_bias, down_bias, weights
        y, *saved = _forward(
            *learned, expert_ids, activation(), dtype, ctx.needs_input_grad[0], True
        )
        ctx.has_shares = down_bias is not None and ctx.needs_input_grad[5]
        ctx.save_for_backward(x, weights, *saved, *[down_bias, expert_ids] * ctx.has_shares)
        ctx.activation, ctx.buffers = activation, buffers
        ctx.dtypes = [None if each is None else each.dtype for each in learned]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends, rows, row_choices, *saved = ctx.saved_tensors
        saved = list(saved)  # Dynamo 2.11 makes it a tuple
        if not is_tracing():  # a compiler frees each tensor after its last use anyway
            ctx.maybe_clear_saved_tensors()
        needs = ctx.needs_input_grad[:6]
        targets = [target_of(ctx, i, ctx.dtypes[i], ctx.buffers[i - 1]) for i in (1, 2)]
        wanted = Wanted(needs[0], targets[0], targets[1], needs[3], needs[4])
        order = ends, rows, row_choices
        dweights, gradients = backward(dy, x, weights, order, saved, ctx.activation(), wanted)
        if ctx.has_shares:
            dweights = dweights + bias_shares(dy, saved[-2], saved[-1], rows)
        gradients.append(dweights if needs[5] else None)
        typed = [None if g is None else g.to(ctx.dtypes[i]) for i, g in enumerate(gradients)]
        return *typed, None, None, None, None


def _exported(*arguments: Any) -> Tensor:
    x, gate_up, down, expert_ids, weights, text, *rest = arguments
    return _differentiable(x, gate_up, down, expert_ids, weights, parse_activation(text), *rest)


define_differentiable(
    "trainable_moe(Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor weights,"
    " str? activation, ScalarType dtype, Tensor? gate_up_bias=None, Tensor? down_bias=None)"
    " -> Tensor",
    _exported,
)
