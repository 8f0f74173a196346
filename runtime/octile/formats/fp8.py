"""FP8 with a scale for each block of 128, for each row, or for the whole matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from octile.formats.base import Convert, Quantized
from octile.formats.blocks import MANTISSA_MASK, join, largest_magnitudes, split, to_fp8
from octile.scaled import (
    FP8_DTYPES,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Block,
    round_up,
    scale_shape,
)
from octile_gen.catalog.formats import FP8

if TYPE_CHECKING:
    from typing_extensions import Self

_SMALLEST_AMAX = 1e-12


class Fp8(Quantized):
    """The tensor cores read its data as it is, so packing only rewrites the scales."""

    record = FP8
    dtypes: ClassVar = {"data": FP8_DTYPES}
    scalings = ("amax", "pow2")
    for_inputs = True

    @classmethod
    def cast(cls, values: Tensor, block: Block, dtype: torch.dtype, scaling: str | None) -> Self:
        blocks = split(values.detach().float(), block)
        amax = largest_magnitudes(blocks)
        not_finite = ~amax.isfinite()
        # A Python number divided by a tensor would round twice, through the reciprocal.
        ratio = torch.full_like(amax, torch.finfo(dtype).max) / amax.clamp_min(_SMALLEST_AMAX)
        if scaling == "pow2":
            ratio = (ratio.view(torch.int32) & ~MANTISSA_MASK).view(torch.float32)
        data = join(to_fp8(blocks * ratio, not_finite, dtype), values.shape).view(dtype)
        scale = ratio.reciprocal().masked_fill(not_finite, torch.nan).squeeze((-3, -1))
        return cls(data, scale).with_block(block)

    @classmethod
    def with_fast_scales(cls, data: Tensor, block: Block, room: float) -> Self | None:
        """With unwritten float32 scales in the layout that loads fastest, if they fit in `room`."""
        *experts, rows, columns = shape = scale_shape(data.shape, block)
        by_columns = block == (1, 128)
        if by_columns:
            shape = (*experts, columns, round_up(rows, 4))
        if 4 * math.prod(shape) > room:
            return None
        memory = data.new_zeros(shape, dtype=torch.float32)
        return cls(data, memory.mT[..., :rows, :] if by_columns else memory).with_block(block)

    def pack(
        self, convert: Convert, room: float, may_synchronize: bool, like: Quantized | None
    ) -> Quantized:
        if packed := self.with_fast_scales(self.data, self.block, room):
            packed.scale.copy_(self.with_scale_grid().scale)
        return packed or self


class BlockFp8(Fp8):
    """DeepSeek-V3's format: 128x128 blocks for weights, and 1x128 for activations."""

    name = "block"
    blocks = ((128, 128), (1, 128), (128, 1))
    cast_blocks = ((1, 128), (128, 1), (128, 128))
    checkpoint_suffixes = ("", "_scale_inv")  # it multiplies, despite its name


class PerRow(Fp8):
    """One scale for each token or output channel. Its transpose has one for each column."""

    name = "per_row"
    blocks = (PER_ROW, PER_COLUMN)
    cast_blocks = (PER_ROW,)
    compressed_tensors = "float-quantized"


class PerTensor(Fp8):
    """One scale in any shape, or for E matrices one each, as `[E]`, `[E, 1]` or `[E, 1, 1]`."""

    name = "per_tensor"
    blocks = (PER_TENSOR,)
    compressed_tensors = "float-quantized"

    def fits(self, block: Block) -> bool:
        grid = scale_shape(self.data.shape, block)
        return self.scale.numel() == 1 or tuple(self.scale.shape) in (grid, grid[:-1], grid[:-2])

    def wanted_scale(self, block: Block) -> str:
        grid = scale_shape(self.data.shape, block)
        return "a single value" + (f" or {grid} for one scale a matrix" if grid[:-2] else "")

    def with_scale_grid(self) -> Self:
        grid = scale_shape(self.data.shape, PER_TENSOR)
        return self.replace(
            scale=self.scale.view(() if self.scale.numel() == 1 else grid).expand(grid)
        )

    def kernel_scale(self) -> tuple[Tensor, int]:
        return self.with_scale_grid().scale.expand(*self.data.shape[:-1], 1), 0

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str | None = None) -> Self:
        return super().zeros(shape, device)._as_in_checkpoints()

    @classmethod
    def cast(cls, values: Tensor, block: Block, dtype: torch.dtype, scaling: str | None) -> Self:
        """No kernel has this cast, so it runs on large weights, and makes few copies of them."""
        values = values.detach()
        amax = torch.linalg.vector_norm(values, torch.inf, (-2, -1), keepdim=True).float()
        scale = (amax / torch.finfo(dtype).max).clamp_(min=torch.finfo(torch.float32).tiny)
        return cls((values.float() / scale).to(dtype), scale)._as_in_checkpoints()

    def _as_in_checkpoints(self) -> Self:
        return self.replace(scale=self.scale.view(1)) if self.data.dim() == 2 else self
