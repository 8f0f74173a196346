"""A trainable bfloat16 expert layer on `torch._grouped_mm`."""

from typing import Any

import torch
from torch import Tensor, nn


def grouped_mm_layer(
    x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """Both passes move rows by gathers, which are faster than the atomic sums of a scatter."""
    top_k, experts = expert_ids.shape[1], torch.arange(len(gate_up), device=x.device)
    ids, order = expert_ids.flatten().sort()
    ends, rows = torch.searchsorted(ids, experts, right=True).int(), order.argsort()
    sorted_x = _Permute.apply(x.repeat_interleave(top_k, 0), order, rows)
    gate, up = torch._grouped_mm(sorted_x, gate_up.mT, ends).chunk(2, 1)
    inner = (nn.functional.silu(gate) * up * weights.flatten()[order, None]).to(x.dtype)
    y: Tensor = _Permute.apply(torch._grouped_mm(inner, down.mT, ends), rows, order)
    return y.unflatten(0, (-1, top_k)).sum(1)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[order]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy[ctx.saved_tensors[0]], None, None
