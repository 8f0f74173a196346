"""MXFP8. Packing folds its scales into the elements, which leaves plain FP8."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from octile.formats.base import Convert, Quantized
from octile.formats.blocks import MANTISSA_BITS, join, to_fp8
from octile.formats.fp8 import BlockFp8, PerRow
from octile.formats.mx import E8M0_NAN, Mx
from octile.scaled import E8M0, FP8_DTYPES, PER_ROW, Block
from octile_gen.catalog.formats import FORMATS

_MOST_ERROR = 1e-4  # by which packing may change a row, in relative L2
_ROWS_AT_A_TIME = 1024  # bounds the float64 copies; a multiple of every block's rows


class Mxfp8(Mx):
    record = FORMATS["mxfp8"]
    name = record.name
    dtypes: ClassVar = {"data": FP8_DTYPES}
    blocks = ((1, 32), (32, 1), (32, 32))
    for_inputs = True
    compressed_tensors = "mxfp8-quantized"

    @staticmethod
    def _encode(
        blocks: Tensor, not_finite: Tensor, shape: Sequence[int], block: Block, dtype: torch.dtype
    ) -> Tensor:
        return join(to_fp8(blocks, not_finite, dtype), shape)

    def pack(
        self, convert: Convert, room: float, may_synchronize: bool, like: Quantized | None
    ) -> Quantized:
        """Only the host can decide whether one scale a row is close enough, which takes a wait."""
        if isinstance(like, Mxfp8):
            return self
        folded = self.data.new_empty(self.data.shape)
        tries_rows = may_synchronize if like is None else isinstance(like, PerRow)
        per_row = PerRow.with_fast_scales(folded, PER_ROW, room) if tries_rows else None
        if per_row:
            error = convert(self, per_row)
            if like or float(error) <= _MOST_ERROR:
                return per_row
        if in_blocks := BlockFp8.with_fast_scales(folded, (1, 128), room):
            convert(self, in_blocks)
        return in_blocks or self

    def convert_into(self, packed: Quantized) -> Tensor:
        if self.data.dim() == 3:
            experts = zip(self.matrices(), packed.matrices(), strict=True)
            return torch.stack([own.convert_into(out) for own, out in experts]).max()
        k, errors = self.data.shape[-1], []
        width = k if packed.block == PER_ROW else packed.block[1]
        parts = (
            self.data.split(_ROWS_AT_A_TIME),
            self.scale.split(_ROWS_AT_A_TIME // self.block[0]),
            *(tensor.split(_ROWS_AT_A_TIME) for tensor in packed),
        )
        for data, scale, out_data, out_scale in zip(*parts, strict=True):
            values = self.replace(data=data, scale=scale).values(torch.float64)
            values = functional.pad(values, (0, -k % width)).unflatten(-1, (-1, width))
            unit = _smallest_scale(values.abs().amax(-1, keepdim=True))
            folded = (values / unit).float().to(out_data.dtype)
            out_data.copy_(folded.flatten(-2)[:, :k])
            out_scale.copy_(unit[..., 0])
            change = (folded.double() * unit - values).norm(dim=(1, 2)) / values.norm(dim=(1, 2))
            errors.append(change.nan_to_num(0).max())  # it is NaN for a row of zeros or with a NaN
        return torch.stack(errors).max()

    def residue(self, packed: Quantized) -> tuple[Tensor, ...] | None:
        if isinstance(packed, Mxfp8):
            return ()
        data, scale = (tensor.view(torch.uint8) for tensor in self)
        return self._residue(scale, data, _unfolded(packed, scale))

    @classmethod
    def restore(cls, packed: Quantized, residue: Sequence[Tensor]) -> Quantized:
        if not residue:
            return packed
        scale, rounded_at, rounded_bytes = residue
        data = _unfolded(packed, scale)
        data.view(-1)[rounded_at] = rounded_bytes
        return cls(data.view(packed.data.dtype), scale.view(E8M0))


def _smallest_scale(amax: Tensor) -> Tensor:
    """The smallest E8M0 value that brings `amax` within e4m3's 448 = 0.875 * 2^9."""
    mantissa, exponent = amax.frexp()
    byte = (exponent - 9 + (mantissa > 0.875) + 127).clamp_min(0)
    byte = byte.masked_fill(amax == 0, 0).masked_fill(amax.isnan(), E8M0_NAN)
    return byte.to(torch.uint8).view(E8M0).double()


def _unfolded(packed: Quantized, mx_scale: Tensor) -> Tensor:
    """The bytes that give the packed values under the MX scales. Every device gives the same."""
    if mx_scale.dim() > 2:  # an expert at a time, since the values pass through float32
        return torch.stack([*map(_unfolded, packed.matrices(), mx_scale)])
    rows, k = packed.data.shape

    def spread(exponents: Tensor, block: Block) -> Tensor:
        grid = exponents.short().repeat_interleave(block[0], 0)[:rows]
        return grid.repeat_interleave(block[1], 1)[:, :k]

    packed_exponents = packed.scale.view(torch.int32) >> MANTISSA_BITS
    shift = spread(packed_exponents, (1, k if packed.scale.shape[1] == 1 else 128))
    shift = shift - spread(mx_scale, (1 if len(mx_scale) == rows else 32, 32))
    factor = ((shift.clamp(-32, 32).int() + 127) << MANTISSA_BITS).view(torch.float32)
    values = (packed.data.float() * factor).nan_to_num_().clamp_(-448, 448)
    return values.to(packed.data.dtype).view(torch.uint8)
