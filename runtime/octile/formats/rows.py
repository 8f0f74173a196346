"""Gives each row of a weight its own scales, so that rows can be moved, and takes that back."""

import torch
from torch import Tensor

from octile.formats import FORMATS, Quantized
from octile.scaled import WHOLE, Block, as_uint8, scale_shape


def by_row(weight: Quantized) -> Quantized:
    """The same values in blocks one row high: every tensor is `[..., N, any]`."""
    weight = weight.unpack().with_scale_grid()
    rows, (height, width) = weight.shape[-2], weight.block
    spread = weight.map(lambda t: t if t.shape[-2] == rows else _for_each_row(t, rows, height))
    return _in_block(spread, (1, width))


def share_scales(weight: Quantized, block: Block) -> Quantized | None:
    """The same values with one scale for each `block`, or None if the rows' scales differ there."""
    weight = by_row(weight)
    rows, scale = weight.shape[-2], weight.scale
    if scale.shape[-1] != scale_shape(weight.shape, block)[-1]:
        return None
    plain = as_uint8(scale)
    firsts = plain[..., :: max(rows, 1) if block[0] == WHOLE else block[0], :].contiguous()
    if not (scale.is_meta or torch.equal(_for_each_row(firsts, rows, block[0]), plain)):
        return None
    return _in_block(weight.replace(scale=firsts.view(scale.dtype)), block)


def _for_each_row(tensor: Tensor, rows: int, height: int) -> Tensor:
    return tensor.repeat_interleave(rows if height == WHOLE else height, -2)[..., :rows, :]


def _in_block(weight: Quantized, block: Block) -> Quantized:
    """In the class that has this block, of those that the library takes for one format."""
    kinds = [kind for kind in FORMATS.values() if kind.record is weight.record]
    kind = next((kind for kind in kinds if block in kind.blocks), type(weight))
    return kind(*weight).with_block(block)
