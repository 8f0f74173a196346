"""MXFP4, as it is published and packed. `formats/mxfp4.cuh` describes the packed scale words."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from octile.formats.base import Quantized
from octile.formats.blocks import join
from octile.formats.four_bit import FourBit, PackedFourBit
from octile.formats.mx import E8M0_NAN, Mx
from octile.formats.nibbles import e2m1_byte_values, e2m1_codes, retyped
from octile.scaled import E8M0, Block
from octile_gen.catalog.formats import FORMATS

_BLOCK_BYTES = 16
_MAGNITUDES = 0x77
_DISTANCE_SHIFTS = (0, 5, 10, 15)
_MOST_DISTANCE = 31
_HEADROOM = 6  # powers of two by which the elements grow as they become e4m3
_NAN_WORD = 0x7FC00000


class Mxfp4(Mx, FourBit):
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
        codes = e2m1_codes(join(blocks.masked_fill(not_finite, 0), shape))
        if block[1] == 1:
            return codes[..., ::2, :] | codes[..., 1::2, :] << 4
        return codes[..., ::2] | codes[..., 1::2] << 4

    def _byte_values(self) -> Tensor:
        return e2m1_byte_values(self.data.device)

    def packed_class(self) -> type[PackedFourBit]:
        return PackedMxfp4

    def chunked_grids(self) -> list[Tensor]:
        return [_pack_scales(*self.as_bytes())]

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


class PackedMxfp4(PackedFourBit):
    """A chunk's four bytes are one word. It stays a pair: the row exponents start a last chunk."""

    published, record, name = Mxfp4, Mxfp4.record, Mxfp4.name
    blocks = ((1, 32),)
    extra_chunks = 1

    @classmethod
    def _allocate_rest(cls, weight: Any, grid: tuple[int, ...]) -> list[Tensor]:
        return []

    def row_exponents(self) -> Tensor:
        return self.scale.view(torch.uint8)[..., -1, :, :].flatten(-2)[..., : self.scale.shape[-2]]

    def check_rest(self, name: str) -> None:
        """It has no other tensors."""

    def _unpack_rest(self) -> list[Tensor]:
        return [self._unchunked(unpack_scales(self.scale.view(torch.uint8))).view(E8M0)]


def _pack_scales(data: Tensor, scale: Tensor) -> Tensor:
    """From `[..., R, K / 32]` to `[..., ceil(K / 128), R, 4]`."""

    def in_fours(blocks: Tensor) -> Tensor:
        return functional.pad(blocks.int(), (0, -blocks.shape[-1] % 4)).unflatten(-1, (-1, 4))

    magnitudes = (data & _MAGNITUDES).unflatten(-1, (-1, _BLOCK_BYTES)).amax(-1)
    matters = (magnitudes > 0) | (scale == E8M0_NAN)  # a block of zeros may have any scale
    largest = in_fours(scale * matters).amax(-1).clamp_min(_HEADROOM + 1)
    words = (largest - _HEADROOM) << 23
    for block, shift in zip(in_fours(scale).unbind(-1), _DISTANCE_SHIFTS, strict=True):
        words |= (largest - block).clamp(0, _MOST_DISTANCE) << shift
    words = words.masked_fill(largest == E8M0_NAN, _NAN_WORD)
    return retyped(words.mT[..., None], torch.uint8)


def unpack_scales(scale: Tensor) -> Tensor:
    """Each word's four E8M0 bytes, in its place."""
    words = retyped(scale, torch.int32)
    distances = torch.cat([words >> shift & _MOST_DISTANCE for shift in _DISTANCE_SHIFTS], -1)
    scale = (words >> 23) + _HEADROOM - distances
    return scale.masked_fill(words == _NAN_WORD, E8M0_NAN).to(torch.uint8)
