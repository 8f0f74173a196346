"""Steps that the reference casts of several formats share."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from octile.scaled import WHOLE, Block, scale_shape

MANTISSA_BITS = 23  # of float32
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
_FP8_NAN = 0x7F


def split(x: Tensor, block: Block) -> Tensor:
    """[..., R, C] as [..., row blocks, block rows, column blocks, block columns], zero-padded."""
    *leading, rows, columns = scale_shape(x.shape, block)
    height = x.shape[-2] if block[0] == WHOLE else block[0]
    width = x.shape[-1] if block[1] == WHOLE else block[1]
    if x.numel() == 0:  # PyTorch 2.8 can't pad an empty tensor
        return x.new_zeros(*leading, rows, height, columns, width)
    padded = functional.pad(x, (0, columns * width - x.shape[-1], 0, rows * height - x.shape[-2]))
    return padded.reshape(*leading, rows, height, columns, width)


def join(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `split`."""
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def largest_magnitudes(blocks: Tensor) -> Tensor:
    return blocks.abs().amax((-3, -1), keepdim=True)


def to_fp8(blocks: Tensor, not_finite: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of scaled blocks, which saturate. A block that was not finite is all NaN."""
    largest = torch.finfo(dtype).max
    codes = blocks.clamp(-largest, largest).to(dtype).view(torch.uint8)
    return codes.masked_fill(not_finite, _FP8_NAN)
