"""The steps that frozen and trainable experts share: sorting, and the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

import octile
from octile.activation import Activation
from octile.errors import UnsupportedError
from octile.formats import Weight
from octile.nn.experts._casts import activation_backward, gather_cast
from octile.ops.moe.training import TILE
from octile.ops.route.launch import combine_now, route_now
from octile.ops.route.reference import RouteSpec
from octile.ops.tracing import check_unbatched, has_derivative, is_transformed, needs_operator
from octile.scaled import Scaled

# Autograd functions take a getter, since Dynamo 2.8 would rebuild an `Activation` wrongly.
ActivationGetter = Callable[[], Activation | None]


def sort_choices(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's end, each choice's row, and each row's choice or -1. Groups start on tiles."""
    # Here and in `combine`, the public call has checks that Dynamo bans in a backward pass.
    spec = RouteSpec(experts, "offsets", TILE, None)
    if needs_operator("expert_ids", expert_ids):
        ends, tokens, rows = torch.ops.octile.route(expert_ids, *spec)
    else:
        ends, tokens, rows = route_now(expert_ids, spec)
    choices = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
    # Dropped choices have the row -1, so they write to an extra last element.
    spare = rows.new_full((tokens.shape[0] + 1,), -1)
    return ends, rows, spare.index_put((rows,), choices)[:-1]


def multiply(a: Scaled, b: Weight, ends: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return octile.grouped_gemm(a, b, octile.Offsets(ends, TILE), out_dtype=dtype)


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    is_traced = needs_operator("y rows weights", y, rows, weights)
    result: Tensor = (torch.ops.octile.combine if is_traced else combine_now)(y, rows, weights)
    return result


def backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    order: tuple[Tensor, Tensor, Tensor],
    saved: list[Tensor],
    activation: Activation | None,
    needs_x: bool,
    weight_dtypes: tuple[torch.dtype | None, torch.dtype | None] = (None, None),
) -> tuple[Tensor | None, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the routing weights, and each weight with a type in `weight_dtypes`.

    `saved` holds the first product, and then the data and scales of down's transpose and, if x
    needs a gradient, of gate_up's. It is emptied on the way, and each large tensor is dropped
    after its last use, so that few are left beside the weights' gradients.
    """
    check_unbatched(dy)
    (ends, rows, row_choices), top_k = order, weights.shape[1]
    trains = weight_dtypes != (None, None)
    padded_ends = (ends + (TILE - 1)) // TILE * TILE
    dy_casts = gather_cast(dy, row_choices, top_k, True, weight_dtypes[1] is not None)
    gradient = multiply(dy_casts.pop(0), Scaled(saved.pop(1), saved.pop(1)), ends)
    dweights, casts = activation_backward(
        saved.pop(0), gradient, row_choices, weights, activation, needs_x, trains
    )
    del gradient
    dweights = dweights.view(rows.shape).masked_fill(rows < 0, 0)
    dx = dgate_up = ddown = None
    if needs_x:
        dx = multiply(casts.pop(0), Scaled(saved.pop(0), saved.pop(0)), ends, x.dtype)
        dx = combine(dx, rows, torch.ones_like(weights))
    if weight_dtypes[1] is not None:
        ddown = octile.k_grouped_gemm(
            dy_casts.pop(), casts.pop(), padded_ends, out_dtype=weight_dtypes[1]
        )
    if weight_dtypes[0] is not None:
        (x_cast,) = gather_cast(x, row_choices, top_k, False, True)
        dgate_up = octile.k_grouped_gemm(casts[0], x_cast, padded_ends, out_dtype=weight_dtypes[0])
    return dx, dweights, dgate_up, ddown


def records_gradient(*tensors: Tensor) -> bool:
    """Whether plain autograd follows one of them. It refuses the other kinds of derivative."""
    if not is_transformed():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if any(has_derivative(tensor) for tensor in tensors):
        raise UnsupportedError(
            "Octile's experts have no derivatives under torch.func or forward-mode AD; "
            "use backward() or torch.autograd.grad"
        )
    return False
