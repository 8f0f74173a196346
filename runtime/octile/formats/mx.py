"""What the MX formats share: a power-of-two scale, in E8M0, for each 32 elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from octile.formats.base import Quantized
from octile.formats.blocks import MANTISSA_BITS, MANTISSA_MASK, largest_magnitudes, split
from octile.scaled import E8M0, Block
from octile_gen.catalog.codes import DTYPES, DType

if TYPE_CHECKING:
    from typing_extensions import Self

E8M0_NAN = 0xFF
_MOST_ROUNDED = 1 / 512  # of a weight's bytes; each that packing rounds takes 9 bytes of residue


class Mx(Quantized):
    """A packed weight's residue is three tensors: any scales that packing drops, and the positions
    and the old values of the few bytes that it rounds."""

    cast_blocks = ((1, 32), (32, 1))
    scalings = ("rceil", "floor", "ceil", "even")

    @classmethod
    def cast(cls, values: Tensor, block: Block, dtype: torch.dtype, scaling: str | None) -> Self:
        blocks = split(values.detach().float(), block)
        amax = largest_magnitudes(blocks)
        not_finite = ~amax.isfinite()
        element = DTYPES[str(dtype).removeprefix("torch.")]
        byte = _scale_byte(amax.masked_fill(not_finite, 0), element, scaling or "rceil")
        scaled = blocks * _power_of_two(254 - byte)
        data = cls._encode(scaled, not_finite, values.shape, block, dtype)
        scale = byte.masked_fill(not_finite, E8M0_NAN).to(torch.uint8).squeeze((-3, -1))
        return cls(data.view(dtype), scale.view(E8M0)).with_block(block)

    @staticmethod
    def _encode(
        blocks: Tensor, not_finite: Tensor, shape: Sequence[int], block: Block, dtype: torch.dtype
    ) -> Tensor:
        """The data's bytes, from the scaled blocks of values of `shape`."""
        raise NotImplementedError

    def _residue(self, scales: Tensor, old: Tensor, new: Tensor) -> tuple[Tensor, ...] | None:
        (rounded_at,) = (new != old).flatten().nonzero(as_tuple=True)
        if len(rounded_at) > _MOST_ROUNDED * self.data.numel():
            return None
        return scales.clone(), rounded_at, old.flatten()[rounded_at]


def _scale_byte(amax: Tensor, element: DType, scaling: str) -> Tensor:
    """The E8M0 scale of a finite `amax`."""
    if scaling == "rceil":
        bits = (amax * (1 / element.largest)).view(torch.int32)
        byte = (bits + MANTISSA_MASK) >> MANTISSA_BITS
        return byte.masked_fill(bits <= 1 << (MANTISSA_BITS - 1), 0)  # at most 2^-127
    half_step = 1 << (MANTISSA_BITS - element.mantissa_bits - 1)
    carry = {"floor": 0, "ceil": MANTISSA_MASK, "even": half_step}[scaling]
    exponent = (amax.view(torch.int32) + carry) >> MANTISSA_BITS
    return (exponent - int(math.log2(element.largest))).clamp_min(0)


def _power_of_two(biased: Tensor) -> Tensor:
    """2^(biased - 127), which is subnormal for 0."""
    return (biased << MANTISSA_BITS).clamp_min(1 << (MANTISSA_BITS - 1)).view(torch.float32)
