"""Routing and combining as operators. Gradients pass through `combine`."""

import math
from typing import Any

from torch import Tensor

from octile.ops.registry import define
from octile.ops.route import launch as kernels
from octile.ops.route import reference
from octile.ops.route.launch import Routed, RouteSpec


def route_now(expert_ids: Tensor, spec: RouteSpec) -> Routed:
    routed = kernels.route(expert_ids, spec) if expert_ids.is_cuda else None
    return routed or reference.route(expert_ids, spec)


def combine_now(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    result = kernels.combine(y, rows, weights) if y.is_cuda else None
    return reference.combine(y, rows, weights).contiguous() if result is None else result


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    y, rows, weights = inputs
    ctx.y_shape, ctx.y_dtype = y.shape, y.dtype
    ctx.save_for_backward(y if weights.requires_grad else None, rows, weights)


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
    y, rows, weights = ctx.saved_tensors
    gradient, dropped = gradient.float()[:, None], rows < 0
    dy = dweights = None
    if ctx.needs_input_grad[0]:
        *leading, columns = ctx.y_shape
        terms = (gradient * weights.float()[..., None]).to(ctx.y_dtype)
        # Dropped choices land in a spare last row. A token's repeats may share a row.
        spare = terms.new_zeros(math.prod(leading) + 1, columns)
        dy = spare.index_put((rows,), terms, accumulate=True)[:-1].view(ctx.y_shape)
    if ctx.needs_input_grad[2]:
        sums = (gradient * reference.chosen_rows(y, rows)).sum(-1)
        dweights = sums.masked_fill(dropped, 0).to(weights.dtype)
    return dy, None, dweights


define(
    "route(Tensor expert_ids, SymInt experts, str layout, int alignment, SymInt? capacity) "
    "-> (Tensor, Tensor, Tensor)",
    lambda expert_ids, *settings: route_now(expert_ids, RouteSpec(*settings)),
    lambda expert_ids, *settings: RouteSpec(*settings).allocate(expert_ids),
)
define(
    "combine(Tensor y, Tensor rows, Tensor weights) -> Tensor",
    combine_now,
    lambda y, rows, weights: y.new_empty(rows.shape[0], y.shape[-1]),
    backward=(_save_inputs, _combine_backward),
)
