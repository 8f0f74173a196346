"""The formats that a layer can be made in, or quantized to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile.errors import ArgumentError
from octile.nn._checkpoint import BLOCK, block_of
from octile.nn._operands import K_MULTIPLE
from octile.scaled import FP4, MX_BLOCKS, PER_ROW, PER_TENSOR, Block, Operand, scale_shape

_MX_BLOCK = (1, 32)
_E8M0_ONE = 127


class Format(NamedTuple):
    """With the tensor names of DeepSeek-V3 for 128x128 blocks, and else of compressed-tensors."""

    block: Block
    dtype: torch.dtype = torch.float8_e4m3fn
    names: tuple[str, str] = ("weight", "weight_scale")

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> "Format":
        """That of a stored weight and its scale. No cast gives 32x32 blocks, so they turn 1x32."""
        (weight_name, weight), (scale_name, scale) = state.items()
        block = block_of(weight, scale)
        dtype = weight.dtype if weight.dtype == torch.float8_e4m3fn else FP4
        return cls(_MX_BLOCK if block in MX_BLOCKS else block, dtype, (weight_name, scale_name))

    @property
    def k_multiple(self) -> int:
        return _MX_BLOCK[1] if self.block == _MX_BLOCK else K_MULTIPLE

    def zeros(self, size: Sequence[int], device: torch.device | str | None) -> dict[str, Tensor]:
        """Of a weight `[N, K]` or `[E, N, K]`."""
        *leading, k = size
        columns, dtype = (k // 2, torch.uint8) if self.dtype == FP4 else (k, self.dtype)
        shape = scale_shape(size, self.block)
        shape = (1,) if self.block == PER_TENSOR and len(size) == 2 else shape
        if self.block == _MX_BLOCK:
            scale = torch.full(shape, _E8M0_ONE, dtype=torch.uint8, device=device)
        else:
            scale = torch.ones(shape, dtype=torch.float32, device=device)
        return self._state((torch.zeros(*leading, columns, dtype=dtype, device=device), scale))

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        if self.block != PER_TENSOR:
            return self._state(octile.quantize(weight, self.block, dtype=self.dtype))
        largest = torch.linalg.vector_norm(weight, torch.inf, (-2, -1), keepdim=True).float()
        largest = largest.reshape(1) if weight.dim() == 2 else largest
        scale = (largest / torch.finfo(self.dtype).max).clamp_(min=torch.finfo().tiny)
        return self._state(((weight.float() / scale).to(self.dtype), scale))

    def _state(self, pair: Operand) -> dict[str, Tensor]:
        """FP4 and E8M0 are published as bytes."""
        data, scale = pair
        data = data.view(torch.uint8) if self.dtype == FP4 else data
        scale = scale.view(torch.uint8) if self.block == _MX_BLOCK else scale
        return dict(zip(self.names, (data, scale), strict=True))


_FORMATS = {
    "block": Format(BLOCK, names=("weight", "weight_scale_inv")),
    "per_row": Format(PER_ROW),
    "per_tensor": Format(PER_TENSOR),
    "mxfp8": Format(_MX_BLOCK),
    "mxfp4": Format(_MX_BLOCK, FP4, ("weight_packed", "weight_scale")),
}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in _FORMATS:
        raise ArgumentError(f"format is {name!r}; use one of {', '.join(map(repr, _FORMATS))}")
    return _FORMATS[name]
