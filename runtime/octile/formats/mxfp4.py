"""MXFP4, as it is published and in the packed layout that `formats/mxfp4.cuh` describes."""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from octile.formats.base import Convert, Quantized
from octile.formats.blocks import join
from octile.formats.mx import E8M0_NAN, Mx
from octile.scaled import Block, ceil_div, round_up, scale_shape
from octile_gen.catalog.formats import FORMATS

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8
_BLOCK_BYTES = 16
_MAGNITUDES = 0x77777777
_PUBLISHED_SIGNS = tuple(range(3, 32, 4))  # the bit of each of a word's eight elements
_PACKED_SIGNS = (7, 15, 23, 31, 3, 11, 19, 27)
_DISTANCE_SHIFTS = (0, 5, 10, 15)
_MOST_DISTANCE = 31
_HEADROOM = 6  # powers of two by which the elements grow as they become e4m3
_NAN_WORD = 0x7FC00000


class Mxfp4(Mx):
    """Each byte holds two E2M1 neighbours of a block, the first in its low nibble."""

    record = FORMATS["mxfp4"]
    name = record.name
    blocks: ClassVar[tuple[Block, ...]] = ((1, 32), (32, 1))
    checkpoint_suffixes = ("_packed", "_scale")
    compressed_tensors = "mxfp4-pack-quantized"

    @staticmethod
    def _encode(
        blocks: Tensor, not_finite: Tensor, shape: Sequence[int], block: Block, dtype: torch.dtype
    ) -> Tensor:
        """E2M1 has no NaN, so a block that is not finite holds zeros."""
        values = join(blocks.masked_fill(not_finite, 0), shape)
        codes, magnitudes = values.signbit().to(torch.uint8) * _E2M1_SIGN, values.abs()
        for code, (low, high) in enumerate(itertools.pairwise(_E2M1_VALUES)):
            middle = (low + high) / 2
            codes += magnitudes >= middle if code % 2 else magnitudes > middle  # ties go to even
        if block[1] == 1:
            return codes[..., ::2, :] | codes[..., 1::2, :] << 4
        return codes[..., ::2] | codes[..., 1::2] << 4

    def _byte_values(self) -> Tensor:
        codes = torch.arange(256, device=self.data.device)
        magnitudes = torch.tensor(_E2M1_VALUES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[torch.stack([codes % 16, codes // 16], 1)]

    def pack(
        self, convert: Convert, room: float, may_synchronize: bool, like: Quantized | None
    ) -> Quantized:
        shape = _packed_scale_shape(self.data)
        if self.is_packed or math.prod(shape) > room:
            return self
        packed = PackedMxfp4(self.data.new_empty(self.data.shape), self.scale.new_empty(shape))
        convert(self, packed)
        return packed

    def convert_into(self, packed: Quantized) -> Tensor:
        tensors = (*self.as_bytes(), *packed.as_bytes())
        experts = zip(*tensors, strict=True) if self.data.dim() == 3 else [tensors]
        for data, scale, out_data, out_scale in experts:  # one at a time bounds the memory
            out_data.copy_(_pack_data(data))
            out_scale.zero_()[:, : len(data)] = _pack_scales(data, scale)
        return self.data.new_zeros((), dtype=torch.float32)

    def residue(self, packed: Quantized) -> tuple[Tensor, ...] | None:
        """Packing keeps the elements, and rounds few scales, such as those of blocks of zeros."""
        if not packed.is_packed:
            return ()
        scale = self.scale.view(torch.uint8)
        return self._residue(scale[:0], scale, packed.unpack().scale.view(torch.uint8))

    @classmethod
    def restore(cls, packed: Quantized, residue: Sequence[Tensor]) -> Quantized:
        weight = packed.unpack()
        if residue and packed.is_packed:
            _, rounded_at, rounded_bytes = residue
            weight.scale.view(torch.uint8).view(-1)[rounded_at] = rounded_bytes
        return weight


class PackedMxfp4(Mxfp4):
    """Its scales are `[..., ceil(K / 128), R rounded up to 4, 4]`."""

    blocks = ((1, 32),)
    is_packed = True

    def fits(self, block: Block) -> bool:
        return tuple(self.scale.shape) == _packed_scale_shape(self.data)

    def kernel_scale(self) -> tuple[Tensor, int]:
        scale = self.scale
        stride = scale.stride(-3) if scale.shape[-3] > 1 else scale.shape[-2] * scale.stride(-2)
        return scale[..., 0, :, :] if scale.numel() else scale.flatten(-3, -2), stride

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.unpack().values(dtype)

    def unpack(self) -> Quantized:
        data, scale = self.as_bytes()
        rows, blocks = scale_shape(self.shape, self.block)[-2:]
        by_row = _unpack_scales(scale)[..., :rows, :blocks].contiguous()
        return Mxfp4.from_bytes(_unpack_data(data), by_row)


def _packed_scale_shape(data: Tensor) -> tuple[int, ...]:
    *leading, rows, pairs = data.shape
    return (*leading, ceil_div(2 * pairs, 128), round_up(rows, 4), 4)


def _pack_data(data: Tensor) -> Tensor:
    words = _bytes_by_block(data, (2, 4)).transpose(-3, -2).flatten(-4)
    return _move_signs(words, _PUBLISHED_SIGNS, _PACKED_SIGNS)


def _unpack_data(data: Tensor) -> Tensor:
    words = _move_signs(data, _PACKED_SIGNS, _PUBLISHED_SIGNS)
    return _bytes_by_block(words, (4, 2)).transpose(-3, -2).flatten(-4)


def _pack_scales(data: Tensor, scale: Tensor) -> Tensor:
    """From `[..., R, K / 32]` to `[..., ceil(K / 128), R, 4]`."""

    def in_fours(blocks: Tensor) -> Tensor:
        return functional.pad(blocks.int(), (0, -blocks.shape[-1] % 4)).unflatten(-1, (-1, 4))

    magnitudes = (data & (_MAGNITUDES & 0xFF)).unflatten(-1, (-1, _BLOCK_BYTES)).amax(-1)
    matters = (magnitudes > 0) | (scale == E8M0_NAN)  # a block of zeros may have any scale
    largest = in_fours(scale * matters).amax(-1).clamp_min(_HEADROOM + 1)
    words = (largest - _HEADROOM) << 23
    for block, shift in zip(in_fours(scale).unbind(-1), _DISTANCE_SHIFTS, strict=True):
        words |= (largest - block).clamp(0, _MOST_DISTANCE) << shift
    words = words.masked_fill(largest == E8M0_NAN, _NAN_WORD)
    return _fresh(words.mT).view(torch.uint8).unflatten(-1, (-1, 4))


def _unpack_scales(scale: Tensor) -> Tensor:
    """The inverse of `_pack_scales`, but it leaves the padding of both dimensions."""
    words = _fresh(scale).view(torch.int32).transpose(-3, -2)
    distances = torch.cat([words >> shift & _MOST_DISTANCE for shift in _DISTANCE_SHIFTS], -1)
    scale = (words >> 23) + _HEADROOM - distances
    return scale.masked_fill(words == _NAN_WORD, E8M0_NAN).flatten(-2).to(torch.uint8)


def _bytes_by_block(data: Tensor, quads: tuple[int, int]) -> Tensor:
    return data.unflatten(-1, (data.shape[-1] // _BLOCK_BYTES, *quads, 2))


def _move_signs(data: Tensor, sources: tuple[int, ...], targets: tuple[int, ...]) -> Tensor:
    words = _fresh(data).view(torch.int32)
    moved = words & _MAGNITUDES
    for source, target in zip(sources, targets, strict=True):
        moved |= (words >> source & 1) << target
    return moved.view(torch.uint8)


def _fresh(tensor: Tensor) -> Tensor:
    """A copy with the strides and the offset that a view as another type needs."""
    return tensor.clone(memory_format=torch.contiguous_format)
