"""From a router's choices to a grouped layout and back, without reading them on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile.groups import Groups, Indices, Masked, Offsets
from octile.ops.route import reference
from octile.ops.route.launch import check_combine, check_route
from octile.ops.route.operators import combine_now, route_now
from octile.ops.tracing import check_local, is_transformed, needs_operator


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
        check_combine(y, weights, self.tokens, self.rows)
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
