"""Routing and combining in plain PyTorch, on any device, without reading the ids on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The tensor of the layout's groups, each row's token, and each choice's row.
Routed = tuple[Tensor, Tensor, Tensor]


class RouteSpec(NamedTuple):
    """The checked settings of `route`."""

    experts: int
    layout: str
    alignment: int
    capacity: int | None

    def rows_shape(self, expert_ids: Tensor) -> tuple[int, ...]:
        """The operand's shape without its columns. Sizes may be symbolic."""
        tokens, top_k = expert_ids.shape
        if self.layout == "masked":
            return self.experts, tokens if self.capacity is None else self.capacity
        choices = tokens * top_k
        # Dynamo must not trace this, since PyTorch 2.11 cannot compile a call of sym_min.
        most_padding = torch.sym_min(choices, self.experts) * (self.alignment - 1)
        return ((choices + most_padding) // self.alignment * self.alignment,)

    def allocate(self, expert_ids: Tensor) -> Routed:
        shape = self.rows_shape(expert_ids)
        return (
            expert_ids.new_empty(
                shape if self.layout == "indices" else (self.experts,), dtype=torch.int32
            ),
            expert_ids.new_empty(shape, dtype=torch.int64),
            expert_ids.new_empty(expert_ids.shape, dtype=torch.int64),
        )


def route(expert_ids: Tensor, spec: RouteSpec) -> Routed:
    """The tensors of `octile.route`."""
    experts, shape = spec.experts, spec.rows_shape(expert_ids)
    num_rows, device = math.prod(shape), expert_ids.device

    # Invalid ids form one more group, after the last expert's.
    ids = expert_ids.flatten()
    ids, choices = ids.masked_fill(ids < 0, experts).clamp(max=experts).sort(stable=True)
    tokens = choices // expert_ids.shape[1]
    groups = torch.arange(experts + 1, dtype=ids.dtype, device=device)
    firsts = torch.searchsorted(ids, groups)
    places = torch.arange(len(ids), device=device)
    if spec.layout == "masked" and spec.capacity is None:
        places, firsts = _share_repeats(ids, tokens, firsts, capacity=shape[1])
    counts, ranks, kept = firsts.diff(), places - firsts[ids], ids < experts

    if spec.layout == "masked":
        starts = groups.long() * shape[1]
        kept &= ranks < shape[1]
    else:
        starts = functional.pad((counts + -counts % spec.alignment).cumsum(0), (1, 0))
    sorted_rows = torch.where(kept, starts[ids] + ranks, -1)
    rows = torch.empty_like(sorted_rows).scatter_(0, choices, sorted_rows).view(expert_ids.shape)
    row_tokens = _by_row(tokens, sorted_rows, num_rows, padding=0).view(shape)

    if spec.layout == "offsets":
        return (starts[:-1] + counts).int(), row_tokens, rows
    if spec.layout == "indices":
        return _by_row(ids.int(), sorted_rows, num_rows, padding=-1), row_tokens, rows
    return counts.clamp(max=shape[1]).int(), row_tokens, rows


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """See `octile.Routing.combine`."""
    kept_weights = weights.float().masked_fill(rows < 0, 0)
    return (chosen_rows(y, rows) * kept_weights[..., None]).sum(dim=1).to(y.dtype)


def chosen_rows(y: Tensor, rows: Tensor) -> Tensor:
    """`[T, top_k, N]`: each choice's row of `y`, or zeros if it was dropped."""
    return y.flatten(0, -2)[rows].masked_fill_(rows[..., None] < 0, 0)


def _share_repeats(
    ids: Tensor, tokens: Tensor, firsts: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    """The position of each sorted choice, and of each group's first.

    In an expert that would overflow, a token's repeated choices share one position.
    """
    overflows = functional.pad(firsts.diff() > capacity, (0, 1))
    is_repeat = torch.zeros_like(ids, dtype=torch.bool)
    is_repeat[1:] = (ids.diff() == 0) & (tokens.diff() == 0)
    taken = functional.pad((~(is_repeat & overflows[ids])).cumsum(0), (1, 0))
    return taken[1:] - 1, taken[firsts]


def _by_row(values: Tensor, rows: Tensor, num_rows: int, padding: int) -> Tensor:
    """Puts each value in its row. Those of row -1 land in a spare one, which is cut off."""
    return values.new_full((num_rows + 1,), padding).index_put_((rows,), values)[:num_rows]
