"""MXFP4's bytes in the packed layout and back. `octile/formats/mxfp4.cuh` describes it."""

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK_BYTES = 16
_MAGNITUDES = 0x77777777
_PUBLISHED_SIGNS = tuple(range(3, 32, 4))  # the bit of each of a word's eight elements
_PACKED_SIGNS = (7, 15, 23, 31, 3, 11, 19, 27)
_DISTANCE_SHIFTS = (0, 5, 10, 15)
_MOST_DISTANCE = 31
_HEADROOM = 6  # powers of two by which the elements grow as they become e4m3
_NAN_BYTE, _NAN_WORD = 255, 0x7FC00000


def pack_data(data: Tensor) -> Tensor:
    words = _bytes_by_block(data, (2, 4)).transpose(-3, -2).flatten(-4)
    return _move_signs(words, _PUBLISHED_SIGNS, _PACKED_SIGNS)


def unpack_data(data: Tensor) -> Tensor:
    words = _move_signs(data, _PACKED_SIGNS, _PUBLISHED_SIGNS)
    return _bytes_by_block(words, (4, 2)).transpose(-3, -2).flatten(-4)


def pack_scales(data: Tensor, scale: Tensor) -> Tensor:
    """From `[..., R, K / 32]` to `[..., ceil(K / 128), R, 4]`."""

    def in_fours(blocks: Tensor) -> Tensor:
        return functional.pad(blocks.int(), (0, -blocks.shape[-1] % 4)).unflatten(-1, (-1, 4))

    magnitudes = (data & (_MAGNITUDES & 0xFF)).unflatten(-1, (-1, _BLOCK_BYTES)).amax(-1)
    counts = (magnitudes > 0) | (scale == _NAN_BYTE)  # a block of zeros may have any scale
    largest = in_fours(scale * counts).amax(-1).clamp_min(_HEADROOM + 1)
    words = (largest - _HEADROOM) << 23
    for block, shift in zip(in_fours(scale).unbind(-1), _DISTANCE_SHIFTS, strict=True):
        words |= (largest - block).clamp(0, _MOST_DISTANCE) << shift
    words = words.masked_fill(largest == _NAN_BYTE, _NAN_WORD)
    return _fresh(words.mT).view(torch.uint8).unflatten(-1, (-1, 4))


def unpack_scales(scale: Tensor) -> Tensor:
    """With the padding of both dimensions."""
    words = _fresh(scale).view(torch.int32).transpose(-3, -2)
    distances = torch.cat([words >> shift & _MOST_DISTANCE for shift in _DISTANCE_SHIFTS], -1)
    scale = (words >> 23) + _HEADROOM - distances
    return scale.masked_fill(words == _NAN_WORD, _NAN_BYTE).flatten(-2).to(torch.uint8)


def _bytes_by_block(data: Tensor, quads: tuple[int, int]) -> Tensor:
    return data.unflatten(-1, (data.shape[-1] // _BLOCK_BYTES, *quads, 2))


def _move_signs(data: Tensor, sources: tuple[int, ...], targets: tuple[int, ...]) -> Tensor:
    words = _fresh(data).view(torch.int32)
    moved = words & _MAGNITUDES
    for source, target in zip(sources, targets, strict=True):
        moved |= (words >> source & 1) << target
    return moved.view(torch.uint8)


def _fresh(tensor: Tensor) -> Tensor:
    """With the strides and the offset that a view as another type needs."""
    return tensor.clone(memory_format=torch.contiguous_format)
