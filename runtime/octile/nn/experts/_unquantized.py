"""An expert layer on plain weights, as LoRA or a merge leaves them, with PyTorch's own products.

Casting such weights to FP8 would round most of an adapter's effect away.
"""

import torch
from torch import Tensor
from torch.nn import functional

from octile.activation import Activation
from octile.ops.cast.activation_reference import activate


def unquantized_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    projections: list[tuple[Tensor, Tensor | None]],
    activation: Activation | None,
) -> Tensor:
    """`projections` has the weight and the bias of gate_up, and of down, in Octile's order."""
    (gate_up, gate_up_bias), (down, down_bias) = projections
    experts, hidden, top_k = len(down), x.shape[-1], expert_ids.shape[-1]
    ids = expert_ids.flatten().long()
    ids, order = ids.where((ids >= 0) & (ids < experts), experts).sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts, device=x.device), right=True).int()
    is_kept = (ids < experts)[:, None]  # choices of no expert come last, and are dropped

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Dropped rows of a product are not written, in the forward pass or in the backward one.
        y = _grouped(rows.to(x.dtype).where(is_kept, 0), weight.to(x.dtype), ends).where(is_kept, 0)
        return y.float() if bias is None else y.float() + bias[ids.clamp(max=experts - 1)]

    inner = project(x.reshape(-1, hidden)[order // top_k], gate_up, gate_up_bias)
    activation = activation or Activation()
    y = project(activate(activation, *inner.chunk(activation.parts, -1)), down, down_bias)
    y = y * weights.flatten()[order, None].where(is_kept, 0)
    return y[order.argsort()].view(*expert_ids.shape, hidden).sum(-2).to(x.dtype)


def _grouped(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if rows.is_cuda and rows.dtype == torch.bfloat16 and hasattr(functional, "grouped_mm"):
        return functional.grouped_mm(rows, weight.mT, offs=ends)
    *groups, dropped = rows.tensor_split(ends.tolist())
    products = [group @ matrix.T for group, matrix in zip(groups, weight, strict=True)]
    return torch.cat([*products, products[0].new_zeros(len(dropped), weight.shape[1])])
