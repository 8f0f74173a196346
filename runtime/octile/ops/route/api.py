"""From a router's choices to a grouped layout and back, without reading them on the host."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile._checks import check_choice, check_int
from octile.errors import ArgumentError
from octile.groups import INDICES_ALIGNMENTS, Groups, Indices, Masked, Offsets
from octile.ops.registry import define
from octile.ops.route import reference
from octile.ops.route.launch import combine_now, route_now
from octile.ops.route.reference import RouteSpec
from octile.ops.tracing import check_local, is_transformed, needs_operator
from octile.scaled import FLOAT_DTYPES, INDEX_DTYPES, check_devices, check_tensor

_DEFAULT_ALIGNMENTS = {"offsets": 1, "indices": 128, "masked": 1}


class Routing(NamedTuple):
    """Where each of `[T, top_k]` choices lies in a grouped operand."""

    groups: Groups
    """What `octile.grouped_gemm` takes."""
    tokens: Tensor
    """Each row's token, so that `x[tokens]` is the operand. Padding rows repeat token 0."""
    rows: Tensor
    """`[T, top_k]`: each choice's row, counted through all groups; -1 if it was dropped."""

    def combine(self, y: Tensor, weights: Tensor) -> Tensor:
        """`[T, N]`: each token's rows of `y`, weighted and summed in float32.

        Dropped choices add nothing, and padding rows may hold anything. Gradients reach `y` and
        `weights`.
        """
        _check_combine(y, weights, self.tokens, self.rows)
        if is_transformed():  # an operator's gradient serves only plain autograd
            return reference.combine(y, self.rows, weights)
        if torch.is_grad_enabled() and (y.requires_grad or weights.requires_grad):
            check_local("y", y)
            check_local("weights", weights)
        elif not needs_operator("y rows weights", y, self.rows, weights):
            return combine_now(y, self.rows, weights)
        result: Tensor = torch.ops.octile.combine(y, self.rows, weights)
        return result


def route(
    expert_ids: Tensor,
    num_experts: int,
    layout: str = "offsets",
    *,
    alignment: int | None = None,
    capacity: int | None = None,
) -> Routing:
    """Sorts the choices `expert_ids [T, top_k]` by expert, and within an expert by token.

    `layout` is "offsets" (`alignment` 1 by default), "indices" (128) or "masked" (`capacity` rows
    an expert, T by default). Shapes depend on the arguments' shapes alone, so one CUDA graph serves
    every routing. A choice is dropped if its id is not in `range(num_experts)`, or if earlier
    tokens have filled its expert's capacity. The default capacity never fills: where an expert
    would overflow it, the choices of a token that names it more than once share one row.
    """
    spec = check_route(expert_ids, num_experts, layout, alignment, capacity)
    if needs_operator("expert_ids", expert_ids):
        groups, tokens, rows = torch.ops.octile.route(expert_ids, *spec)
    else:
        groups, tokens, rows = route_now(expert_ids, spec)
    if layout == "masked":
        return Routing(Masked(groups), tokens, rows)
    kind = Offsets if layout == "offsets" else Indices
    return Routing(kind(groups, spec.alignment), tokens, rows)


def check_route(
    expert_ids: Tensor, num_experts: int, layout: str, alignment: int | None, capacity: int | None
) -> RouteSpec:
    check_tensor("expert_ids", expert_ids, INDEX_DTYPES)
    if expert_ids.dim() != 2:
        raise ArgumentError(
            f"expert_ids has shape {tuple(expert_ids.shape)}, but must be [tokens, top_k]"
        )
    check_choice("layout", layout, _DEFAULT_ALIGNMENTS)
    unused, value = ("alignment", alignment) if layout == "masked" else ("capacity", capacity)
    if value is not None:
        raise ArgumentError(f"the {layout} layout has no {unused}; leave it out")
    check_int("num_experts", num_experts, 1)
    if alignment is not None:
        check_int("alignment", alignment, 1)
        if layout == "indices":
            check_choice("alignment", alignment, INDICES_ALIGNMENTS)
    if capacity is not None:
        check_int("capacity", capacity, 1)
    return RouteSpec(num_experts, layout, alignment or _DEFAULT_ALIGNMENTS[layout], capacity)


def _check_combine(y: Tensor, weights: Tensor, tokens: Tensor, rows: Tensor) -> None:
    check_tensor("y", y, FLOAT_DTYPES)
    check_tensor("weights", weights, FLOAT_DTYPES)
    if y.shape[:-1] != tokens.shape or weights.shape != rows.shape:
        raise ArgumentError(
            f"y and weights have shapes {tuple(y.shape)} and {tuple(weights.shape)}, but this "
            f"routing has {tuple(tokens.shape)} rows and {tuple(rows.shape)} choices"
        )
    check_devices("the routing", {"the routing": rows, "y": y, "weights": weights})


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
    lambda expert_ids, *settings: tuple(route_now(expert_ids, RouteSpec(*settings))),
    lambda expert_ids, *settings: RouteSpec(*settings).allocate(expert_ids),
)
define(
    "combine(Tensor y, Tensor rows, Tensor weights) -> Tensor",
    combine_now,
    lambda y, rows, weights: y.new_empty(rows.shape[0], y.shape[-1]),
    backward=(_save_inputs, _combine_backward),
)
