"""The backward pass that frozen and trainable experts share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile.activation import Activation
from octile.errors import UnsupportedError
from octile.nn._buffers import Target
from octile.nn.experts._casts import activation_backward, gather_cast
from octile.nn.experts._sorted import (
    combine,
    gathered_product,
    gathers_in_gemm,
    multiply,
    whole_tiles,
)
from octile.ops.tracing import check_unbatched, has_derivative, is_transformed
from octile.scaled import Scaled

# Autograd functions take a getter, since Dynamo 2.8 would rebuild an `Activation` wrongly.
ActivationGetter = Callable[[], Activation | None]


class Wanted(NamedTuple):
    """Which gradients are asked for, besides that of the routing weights."""

    x: bool
    gate_up: Target = None
    down: Target = None
    gate_up_bias: bool = False
    down_bias: bool = False


def backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    order: tuple[Tensor, Tensor, Tensor],
    saved: list[Tensor],
    activation: Activation | None,
    wanted: Wanted,
) -> tuple[Tensor, list[Tensor | None]]:
    """The routing weights' gradient, without `bias_shares`, and the gradients of `Wanted`'s fields.

    `saved` holds the first product, and then the data and scales of down's transpose and, if x
    needs a gradient, of gate_up's. It is emptied on the way, and each large tensor is dropped
    after its last use, so that few are left beside the weights' gradients.
    """
    check_unbatched(dy)
    (ends, rows, row_choices), top_k = order, weights.shape[1]
    trains = wanted.gate_up is not None or wanted.down is not None
    down = Scaled(saved.pop(1), saved.pop(1))
    gathers = gathers_in_gemm(down.data, top_k)
    dy_casts = gather_cast(
        *(dy, row_choices, top_k, not gathers, wanted.down is not None),
        ends=ends if wanted.down_bias else None,
        weights=weights if wanted.down_bias else None,
    )
    ddown_bias = dy_casts.pop() if wanted.down_bias else None
    if gathers:
        gradient = gathered_product(dy, row_choices, top_k, ends, down)
    else:
        gradient = multiply(dy_casts.pop(0), down, ends)
    del down
    dweights, casts = activation_backward(
        *(saved.pop(0), gradient, row_choices, weights, activation, wanted.x, trains),
        ends if wanted.gate_up_bias else None,
    )
    del gradient
    dgate_up_bias = casts.pop() if wanted.gate_up_bias else None
    dweights = dweights.view(rows.shape).masked_fill(rows < 0, 0)
    dx = dgate_up = ddown = None
    if wanted.x:
        dx = multiply(casts.pop(0), Scaled(saved.pop(0), saved.pop(0)), ends, x.dtype)
        dx = combine(dx, rows, torch.ones_like(weights))
    padded_ends = whole_tiles(ends)
    if wanted.down is not None:
        ddown = weight_gradient(dy_casts.pop(), casts.pop(), padded_ends, wanted.down)
    if wanted.gate_up is not None:
        (x_cast,) = gather_cast(x, row_choices, top_k, False, True)
        dgate_up = weight_gradient(casts[0], x_cast, padded_ends, wanted.gate_up)
    return dweights, [dx, dgate_up, ddown, dgate_up_bias, ddown_bias]


def bias_shares(dy: Tensor, down_bias: Tensor, expert_ids: Tensor, rows: Tensor) -> Tensor:
    """What down's bias adds to the gradient of each routing weight."""
    known = expert_ids.clamp(0, down_bias.shape[0] - 1).long()
    return (dy.float() @ down_bias.float().T).gather(1, known).masked_fill(rows < 0, 0)


def weight_gradient(a: Scaled, b: Scaled, ends: Tensor, target: Target) -> Tensor | None:
    if not isinstance(target, Tensor):
        return octile.k_grouped_gemm(a, b, ends, out_dtype=target)
    octile.k_grouped_gemm(a, b, ends, out=target, accumulate=True)
    return None


def records_gradient(*tensors: Tensor | None) -> bool:
    """Whether plain autograd follows one of them. It refuses the other kinds of derivative."""
    given = [tensor for tensor in tensors if tensor is not None]
    if not is_transformed():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    if any(has_derivative(tensor) for tensor in given):
        raise UnsupportedError(
            "Octile's experts have no derivatives under torch.func or forward-mode AD; "
            "use backward() or torch.autograd.grad"
        )
    return False
