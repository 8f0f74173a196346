"""Packed MXFP4 as earlier releases laid it out. Their pickles hold it, as do states from FSDP2."""

import torch
from torch import Tensor

from octile.formats.mxfp4 import Mxfp4, unpack_scales
from octile.formats.nibbles import retyped
from octile.scaled import ceil_div, round_up

_MAGNITUDES = 0x77777777
_SIGNS = (7, 15, 23, 31, 3, 11, 19, 27)  # the bit of each of a word's eight elements


def is_earlier_mxfp4(data: Tensor, scale: Tensor) -> bool:
    """Packed scales now have one more chunk, and published ones have one dimension less."""
    if data.dim() < 2 or data.dtype not in (torch.uint8, *Mxfp4.dtypes["data"]):
        return False
    *leading, rows, pairs = data.shape
    return tuple(scale.shape) == (*leading, ceil_div(2 * pairs, 128), round_up(rows, 4), 4)


def unpack_earlier_mxfp4(data: Tensor, scale: Tensor) -> Mxfp4:
    """Word q of a block held its elements 4q to 4q + 3, and the same of the block's second half."""
    rows, blocks = data.shape[-2], data.shape[-1] // 16
    words = retyped(data.view(torch.uint8), torch.int32)
    moved = words & _MAGNITUDES
    for element, sign in enumerate(_SIGNS):
        moved |= (words >> sign & 1) << 4 * element + 3
    pairs = retyped(moved, torch.uint8).unflatten(-1, (blocks, 4, 2, 2)).transpose(-3, -2)
    scales = unpack_scales(scale.view(torch.uint8)).transpose(-3, -2).flatten(-2)
    return Mxfp4.from_bytes(pairs.flatten(-4), scales[..., :rows, :blocks].contiguous())
