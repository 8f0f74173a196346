"""One rank's part of a quantized weight, for any format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile.errors import ArgumentError
from octile.formats import Quantized
from octile.scaled import as_uint8, ceil_div


class Cut(NamedTuple):
    """Which values of a whole weight a shard holds.

    A shard stores its own part of the data. Of the other tensors, it stores its own rows where
    they have one for each of the weight's, and else the whole: it may start inside a block.

    Attributes:
        shape: Of the whole weight's values.
        indices: For each dimension, the positions in the whole that the shard holds.
        by_rows: For each tensor, whether it is split along the first dimension.
    """

    shape: tuple[int, ...]
    indices: tuple[Sequence[int], ...]
    by_rows: tuple[bool, ...]

    @classmethod
    def everything(cls, shape: Sequence[int], stored: Sequence[Tensor]) -> Cut:
        by_rows = [shape[0] > 1 and tensor.shape[:1] == (shape[0],) for tensor in stored[1:]]
        return cls(tuple(shape), tuple([*range(size)] for size in shape), (True, *by_rows))

    def with_rows(self, rows: Sequence[int]) -> Cut:
        return self._replace(indices=(rows, *self.indices[1:]))

    def positions(self, format: type[Quantized], index: int) -> list[Sequence[int]]:
        """For the first dimensions of the format's tensor number `index`, what the shard stores."""
        if index > 0:
            return [self.indices[0]] if self.by_rows[index] else []
        self._check_columns(format.layer_k_multiple)
        (*leading, columns), count = self.indices, format.values_per_item()
        return [*leading, [column // count for column in columns[::count]]]

    def part_of(self, format: type[Quantized], index: int, whole: Tensor) -> Tensor:
        for dim, positions in enumerate(self.positions(format, index)):
            whole = _select(whole, dim, positions)
        return whole

    def operand(self, stored: Sequence[Tensor]) -> list[Tensor]:
        """The stored tensors as those of a weight of the shard's own shape."""
        tensors = [stored[0]]
        for tensor, by_rows in zip(stored[1:], self.by_rows[1:], strict=True):
            grid = tensor.reshape(*tensor.shape, *[1] * (len(self.shape) - tensor.dim()))
            for dim in range(by_rows, grid.dim()):
                if grid.shape[dim] > 1 and len(self.indices[dim]) < self.shape[dim]:
                    grid = _select(grid, dim, self._blocks(dim, grid.shape[dim]))
            tensors.append(grid)
        return tensors

    def _blocks(self, dim: int, count: int) -> list[int]:
        """Which of the `count` blocks along `dim` it takes. A cut block of rows is repeated."""
        size = 1 << (ceil_div(self.shape[dim], count) - 1).bit_length()  # always a power of two
        if dim == len(self.shape) - 1:
            self._check_columns(size)
        step = size if self._takes_whole_blocks(dim, size) else 1
        return [position // size for position in self.indices[dim][::step]]

    def _takes_whole_blocks(self, dim: int, size: int) -> bool:
        starts = [position - position % size for position in self.indices[dim][::size]]
        blocks = [range(start, min(start + size, self.shape[dim])) for start in starts]
        return [position for block in blocks for position in block] == [*self.indices[dim]]

    def _check_columns(self, size: int) -> None:
        if not self._takes_whole_blocks(-1, size):
            raise ArgumentError(
                f"the weight's in_features are split into shards of {len(self.indices[-1])}, which "
                f"cuts its blocks of {size}; shard it by out_features or over fewer ranks, or use "
                "format='per_row'"
            )


def _select(tensor: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """The tensor itself if they are all of it, and else a copy."""
    if [*indices] == [*range(tensor.shape[dim])]:
        return tensor
    index = torch.tensor(indices, dtype=torch.int64, device=tensor.device)
    return as_uint8(tensor).index_select(dim, index).view(tensor.dtype)
