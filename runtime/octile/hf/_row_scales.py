"""Gives each row of a weight its own scales and takes that back, so that rows can be moved."""

import torch
from torch import Tensor

from octile.scaled import ceil_div


def rows_per_scale(rows: int, scale_rows: int) -> int:
    if scale_rows == rows:
        return 1
    return next((step for step in (128, 32) if ceil_div(rows, step) == scale_rows), rows)


def as_grid(weight: Tensor, scale: Tensor) -> Tensor:
    """With as many dimensions as the weight. Checkpoints drop the last ones where those are 1."""
    if scale.numel() == 1:
        return scale.reshape([1] * weight.dim()).expand(*weight.shape[:-2], 1, 1)
    return scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))


def for_each_row(scale: Tensor, rows: int) -> Tensor:
    step = rows_per_scale(rows, scale.shape[-2])
    return scale[..., torch.arange(rows, device=scale.device) // step, :]


def shared(scale: Tensor, step: int) -> Tensor | None:
    """One row of scales for every `step`, or None if those rows' scales differ."""
    firsts = scale[..., ::step, :]
    again = firsts[..., torch.arange(scale.shape[-2], device=scale.device) // step, :]
    return firsts.contiguous() if scale.is_meta or torch.equal(again, scale) else None


def as_plain(tensor: Tensor) -> Tensor:
    """One-byte types as bytes, on which PyTorch has every operation."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
