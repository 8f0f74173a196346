"""The packed layout that the 4-bit formats share. `formats/packed.hpp` describes it to the kernels.

With K32 for K rounded up to 32, and N16 for N rounded up to 16:

- `data` is `[..., N, K32 / 2 bytes]`. In each block of 32 elements, word j has element 8r + 2j in
  nibble r, and element 8r + 2j + 1 in nibble 4 + r. That is the order of the MMA's fragments.
- `scale` and any zero points are `[..., chunks, N16, c]`, with c values for each chunk of 128
  columns. One scale a row makes one chunk.
- The row exponents are `[..., N16]`: the exponent field of each row's largest float32 magnitude,
  within 1 to 253, or 255 if that is not finite. The kernels divide it out of the scales.

All padding is 0, except that of the row exponents, which is 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from octile.errors import ArgumentError
from octile.formats.base import Convert, Quantized
from octile.formats.blocks import MANTISSA_BITS
from octile.formats.nibbles import fresh, retyped
from octile.scaled import WHOLE, Block, as_uint8, ceil_div, round_up, scale_shape

if TYPE_CHECKING:
    from typing_extensions import Self

CHUNK_COLUMNS = 128
_BLOCK_COLUMNS = 32
_ROW_MULTIPLE = 16
_LARGEST_EXPONENT, _NOT_FINITE = 253, 255
_ELEMENTS_AT_A_TIME = 2**20  # bounds the reference's float32 copies


class FourBit(Quantized):
    """A published 4-bit format. Packing always gives the shared layout, whatever the room."""

    def packed_class(self) -> type[PackedFourBit]:
        raise NotImplementedError

    def pack(
        self, convert: Convert, room: float, may_synchronize: bool, like: Quantized | None
    ) -> Quantized:
        packed = self.packed_class().allocate_for(self)
        if self.data.numel():
            convert(self, packed)
        return packed

    def convert_into(self, packed: PackedFourBit) -> Tensor:
        rows, k = self.shape[-2:]
        step = ceil_div(_ELEMENTS_AT_A_TIME, k)
        for matrix, out in zip(self.matrices(), packed.matrices(), strict=True):
            grids = [as_uint8(grid).zero_() for grid in out.grids()]
            exponents = out.row_exponents().fill_(1)
            for start in range(0, rows, step):
                at = slice(start, min(start + step, rows))
                part = matrix.map(itemgetter(at))
                out.data.view(torch.uint8)[at] = _interleave(retyped(part.data, torch.uint8))
                for grid, chunks in zip(grids, part.chunked_grids(), strict=True):
                    grid[: len(chunks), at] = chunks
                exponents[at] = _exponents(Quantized.values(part))  # without a global scale
        return self.data.new_zeros((), dtype=torch.float32)

    def chunked_grids(self) -> list[Tensor]:
        """A matrix's `grids` as `[chunks, N, c]`. Those of one byte come as uint8."""
        per_chunk = _scales_per_chunk(self.block)
        return [
            functional.pad(as_uint8(grid), (0, -grid.shape[-1] % per_chunk))
            .unflatten(-1, (-1, per_chunk))
            .transpose(0, 1)
            for grid in self.grids()
        ]


class PackedFourBit(Quantized):
    """A 4-bit weight in the shared layout.

    Attributes:
        published: The class that it was packed from.
        padding: The columns of padding in `data`. Each amount has a class of its own, so that K is
            known wherever the tensors go with their class's name, as into operators and layers.
        extra_chunks: The chunks of `scale` that follow those of the scales.
    """

    is_packed = True
    published: ClassVar[type[FourBit]]
    padding: ClassVar[int] = 0
    extra_chunks: ClassVar[int] = 0

    @classmethod
    def allocate_for(cls, weight: Quantized) -> Self:
        """With unwritten tensors, for `Convert` to fill."""
        *leading, rows, k = weight.shape
        items = (k + cls.padding) // cls.values_per_item()
        grid = cls._grid_shape(weight.shape, weight.block)
        data, scale = weight.data.new_empty((*leading, rows, items)), weight.scale.new_empty(grid)
        return cls(data, scale, *cls._allocate_rest(weight, grid)).with_block(weight.block)

    @classmethod
    def _allocate_rest(cls, weight: Any, grid: tuple[int, ...]) -> list[Tensor]:
        """The tensors after `scale`."""
        return [weight.data.new_empty((*grid[:-3], grid[-2]), dtype=torch.uint8)]

    @classmethod
    def _grid_shape(cls, shape: Sequence[int], block: Block) -> tuple[int, ...]:
        *leading, rows, k = shape
        chunks = cls.extra_chunks + (1 if block[1] == WHOLE else ceil_div(k, CHUNK_COLUMNS))
        return (*leading, chunks, round_up(rows, _ROW_MULTIPLE), _scales_per_chunk(block))

    @classmethod
    def columns_of(cls, data: Tensor) -> int:
        return super().columns_of(data) - cls.padding

    def row_exponents(self) -> Tensor:
        exponents: Tensor = self.tensors()["row_exponent"]
        return exponents

    def fits(self, block: Block) -> bool:
        shape = self._value_shape(block)
        is_whole = (shape[-1] + self.padding) % _BLOCK_COLUMNS == 0 and shape[-1] % block[1] == 0
        return is_whole and tuple(self.scale.shape) == self._grid_shape(shape, block)

    def check_rest(self, name: str) -> None:
        grid = self.scale.shape
        is_whole = self.row_exponents().shape == (*grid[:-3], grid[-2])
        if not is_whole or any(each.shape != grid for each in self.grids()):
            raise ArgumentError(
                f"{name} is {self!r}, which octile.pack doesn't give; "
                "slice a packed weight only by expert, and all of its tensors alike"
            )

    def kernel_scale(self) -> tuple[Tensor, int]:
        scale = self.scale
        stride = scale.stride(-3) if scale.shape[-3] > 1 else math.prod(scale.shape[-2:])
        return scale[..., 0, :, :] if scale.numel() else scale.flatten(-3, -2), stride

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.unpack().values(dtype)

    def unpack(self) -> Quantized:
        pairs = _deinterleave(retyped(self.data, torch.uint8))[..., : self.shape[-1] // 2]
        data = retyped(pairs.contiguous(), self.data.dtype)
        return self.published(data, *self._unpack_rest()).with_block(self.block)

    def _unpack_rest(self) -> list[Tensor]:
        """The published tensors after `data`."""
        return [self._unchunked(grid) for grid in self.grids()]

    def _unchunked(self, grid: Tensor) -> Tensor:
        rows, groups = scale_shape(self.shape, self.block)[-2:]
        by_row = as_uint8(grid).transpose(-3, -2).flatten(-2)
        return fresh(by_row[..., :rows, :groups]).view(grid.dtype)


def padding_of(weight: Quantized) -> int:
    return -weight.columns_of(weight.data) % _BLOCK_COLUMNS


def _scales_per_chunk(block: Block) -> int:
    return 1 if block[1] == WHOLE else CHUNK_COLUMNS // block[1]


def _exponents(values: Tensor) -> Tensor:
    largest = values.abs_().amax(-1)
    fields = (largest.view(torch.int32) >> MANTISSA_BITS).clamp(1, _LARGEST_EXPONENT)
    return fields.masked_fill(~largest.isfinite(), _NOT_FINITE)


def _interleave(pairs: Tensor) -> Tensor:
    padded = functional.pad(pairs, (0, -pairs.shape[-1] % 16))
    blocks = padded.unflatten(-1, (padded.shape[-1] // 16, 2, 2, 4))
    return _transpose_nibbles(blocks).transpose(-3, -1).flatten(-4)


def _deinterleave(pairs: Tensor) -> Tensor:
    blocks = pairs.unflatten(-1, (pairs.shape[-1] // 16, 4, 2, 2))
    return _transpose_nibbles(blocks.transpose(-3, -1)).flatten(-4)


def _transpose_nibbles(pairs: Tensor) -> Tensor:
    """Of the two bytes along dimension -2, the first gets both low nibbles, and the second both
    high ones."""
    first, second = pairs.unbind(-2)
    return torch.stack([first & 0x0F | second << 4, first >> 4 | second & 0xF0], -2)
