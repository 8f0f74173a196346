"""NVFP4: E2M1 elements, with an e4m3 scale for each 16 and a float32 one for the whole."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from octile.errors import ArgumentError
from octile.formats.base import check_values, for_each_matrix
from octile.formats.blocks import MANTISSA_MASK
from octile.formats.four_bit import FourBit, PackedFourBit, padding_of
from octile.formats.nibbles import e2m1_byte_values, e2m1_codes, fresh, join_nibbles
from octile.scaled import FP4, Block, scale_shape
from octile_gen.catalog.codes import DTYPES
from octile_gen.catalog.formats import FORMATS

if TYPE_CHECKING:
    from typing_extensions import Self

_SCALE_DTYPE = torch.float8_e4m3fn
_LARGEST_ELEMENT, _LARGEST_SCALE = DTYPES["float4_e2m1fn_x2"].largest, torch.finfo(_SCALE_DTYPE).max


@dataclasses.dataclass(eq=False, repr=False)
class Nvfp4(FourBit):
    """A weight whose values are `element * scale * global_scale`.

    Attributes:
        data: float4_e2m1fn_x2 `[..., N, K / 2]`, with even k in the low nibble.
        scale: e4m3 `[..., N, K / 16]`.
        global_scale: float32, which broadcasts to `[..., N, 1]`.
    """

    global_scale: Tensor

    record = FORMATS["nvfp4"]
    name = record.name
    dtypes: ClassVar = {"global_scale": (torch.float32,)}
    blocks: ClassVar = ((1, record.block_cols),)
    checkpoint_suffixes = ("", "_scale", "_scale_2")  # ModelOpt's, whose last one multiplies
    compressed_tensors = "nvfp4-pack-quantized"

    def check_rest(self, name: str) -> None:
        if (k := self.shape[-1]) % self.k_multiple:
            raise ArgumentError(
                f"{name} has K = {k}, which must be a multiple of {self.k_multiple}; "
                "pad with zeros before quantizing"
            )
        _check_global_scale(name, self.global_scale, self.data)

    def with_scale_grid(self) -> Self:
        return self.replace(global_scale=self.global_scale.expand(*self.data.shape[:-1], 1))

    def packed_class(self) -> type[PackedFourBit]:
        return PackedNvfp4Padded16 if padding_of(self) else PackedNvfp4

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device | str | None = None) -> Self:
        block: Block = cls.blocks[0]
        data = torch.zeros(cls.data_shape(shape, block), dtype=torch.uint8, device=device)
        scale = torch.ones(scale_shape(shape, block), dtype=_SCALE_DTYPE, device=device)
        ones = torch.ones(_global_shape(shape), dtype=torch.float32, device=device)
        return cls(data.view(FP4), scale, ones).with_block(block)

    @classmethod
    def quantize(cls, values: Tensor) -> Self:
        """Rounds to the nearest element. Each matrix gets the smallest power of two that will do as
        its global scale, so that the reciprocal is exact."""
        check_values(values, cls)

        def cast(matrix: Tensor) -> tuple[Tensor, ...]:
            groups = matrix.float().unflatten(-1, (-1, cls.k_multiple))
            needed = groups.abs().amax(-1) * (1 / _LARGEST_ELEMENT)
            least = needed.nan_to_num(0, 0).amax() * (1 / _LARGEST_SCALE)
            bits = least.clamp(min=torch.finfo(torch.float32).tiny).view(torch.int32)
            unit = (bits + MANTISSA_MASK & ~MANTISSA_MASK).view(torch.float32)
            scale = (needed / unit).clamp(max=_LARGEST_SCALE)
            scale = scale.masked_fill(~needed.isfinite(), math.nan).to(_SCALE_DTYPE)
            elements = (groups / (scale.float() * unit)[..., None]).nan_to_num_(0, 0, 0)
            data = join_nibbles(e2m1_codes(elements.flatten(-2)), torch.uint8)
            return data, scale.view(torch.uint8), unit

        data, scale, unit = for_each_matrix(cast, values.detach())
        unit = unit.view(_global_shape(values.shape))
        return cls(data.view(FP4), scale.view(_SCALE_DTYPE), unit).with_block(cls.blocks[0])

    def _byte_values(self) -> Tensor:
        return e2m1_byte_values(self.data.device)

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return super().values(dtype).mul_(self.global_scale.detach().to(dtype))


@dataclasses.dataclass(eq=False, repr=False)
class PackedNvfp4(PackedFourBit):
    """Its global scale has the experts' dimension, so that all tensors can be sliced there."""

    row_exponent: Tensor
    global_scale: Tensor

    published, record, name, blocks = Nvfp4, Nvfp4.record, Nvfp4.name, Nvfp4.blocks
    dtypes: ClassVar = {"row_exponent": (torch.uint8,), "global_scale": (torch.float32,)}

    @classmethod
    def _allocate_rest(cls, weight: Any, grid: tuple[int, ...]) -> list[Tensor]:
        rows = weight.global_scale.shape[-2] if weight.global_scale.dim() > 1 else 1
        global_scale = fresh(weight.global_scale.expand(*grid[:-3], rows, 1))
        return [*super()._allocate_rest(weight, grid), global_scale]

    def _unpack_rest(self) -> list[Tensor]:
        return [*super()._unpack_rest(), self.global_scale]

    def check_rest(self, name: str) -> None:
        super().check_rest(name)
        _check_global_scale(name, self.global_scale, self.data)


class PackedNvfp4Padded16(PackedNvfp4):
    padding = 16


def _global_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], 1, 1) if len(shape) > 2 else ()


def _check_global_scale(name: str, global_scale: Tensor, data: Tensor) -> None:
    given, wanted = tuple(global_scale.shape), (*data.shape[:-1], 1)
    sizes = zip(given[::-1], wanted[::-1], strict=False)
    if len(given) > len(wanted) or any(size != 1 and size != most for size, most in sizes):
        raise ArgumentError(
            f"{name}'s global_scale has shape {given}, but must broadcast to {wanted}; "
            "pass one value, [E, 1, 1] for one an expert, or [..., N, 1] for one a row"
        )
