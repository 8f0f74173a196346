"""From a router's choices to a grouped layout and back, without reading them on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_choice, check_int
from octile.errors import ArgumentError
from octile.groups import INDICES_ALIGNMENTS, Groups, Indices, Masked, Offsets
from octile.scaled import FLOAT_DTYPES, check_tensor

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

        Dropped choices add nothing, and padding rows may hold anything.
        """
        check_tensor("y", y, FLOAT_DTYPES)
        check_tensor("weights", weights, FLOAT_DTYPES)
        if y.shape[:-1] != self.tokens.shape or weights.shape != self.rows.shape:
            raise ArgumentError(
                f"y and weights have shapes {tuple(y.shape)} and {tuple(weights.shape)}, but this "
                f"routing has {tuple(self.tokens.shape)} rows and {tuple(self.rows.shape)} choices"
            )
        dropped = self.rows < 0
        chosen = y.flatten(0, -2)[self.rows].masked_fill_(dropped[..., None], 0)
        return (chosen * weights.float().masked_fill(dropped, 0)[..., None]).sum(dim=1).to(y.dtype)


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
    tokens have filled its expert's capacity.
    """
    _check_arguments(expert_ids, num_experts, layout, alignment, capacity)
    alignment = alignment or _DEFAULT_ALIGNMENTS[layout]
    num_tokens, top_k = expert_ids.shape
    num_choices, device = num_tokens * top_k, expert_ids.device
    capacity = num_tokens if capacity is None else capacity

    # Invalid ids form one more group, after the last expert's.
    ids = expert_ids.flatten()
    ids, choices = ids.masked_fill(ids < 0, num_experts).clamp(max=num_experts).sort(stable=True)
    experts = torch.arange(num_experts + 1, dtype=ids.dtype, device=device)
    firsts = torch.searchsorted(ids, experts)
    counts = firsts.diff()
    ranks = torch.arange(num_choices, device=device) - firsts[ids]
    kept = ids < num_experts

    if layout == "masked":
        num_rows, starts = num_experts * capacity, experts.long() * capacity
        kept &= ranks < capacity
    else:
        most_padding = torch.sym_min(num_choices, num_experts) * (alignment - 1)
        num_rows = (num_choices + most_padding) // alignment * alignment
        starts = torch.nn.functional.pad((counts + -counts % alignment).cumsum(0), (1, 0))
    sorted_rows = torch.where(kept, starts[ids] + ranks, -1)
    rows = torch.empty_like(sorted_rows).scatter_(0, choices, sorted_rows).view(num_tokens, top_k)
    tokens = _by_row(choices // top_k, sorted_rows, num_rows, padding=0)

    if layout == "offsets":
        return Routing(Offsets((starts[:-1] + counts).int(), alignment), tokens, rows)
    if layout == "indices":
        m_indices = _by_row(ids.int(), sorted_rows, num_rows, padding=-1)
        return Routing(Indices(m_indices, alignment), tokens, rows)
    groups = Masked(counts.clamp(max=capacity).int())
    return Routing(groups, tokens.view(num_experts, capacity), rows)


def _by_row(values: Tensor, rows: Tensor, num_rows: int, padding: int) -> Tensor:
    """Puts each value in its row. Those of row -1 land in a spare one, which is cut off."""
    return values.new_full((num_rows + 1,), padding).index_put_((rows,), values)[:num_rows]


def _check_arguments(
    expert_ids: Tensor, num_experts: int, layout: str, alignment: int | None, capacity: int | None
) -> None:
    check_tensor("expert_ids", expert_ids, (torch.int32, torch.int64))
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
