"""How a model's own class lays out its experts' weights, where that differs from Octile's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Arrangement(NamedTuple):
    """Octile's own order is `[E, N, K]`, with all of the gate's rows before those of up."""

    transposed: bool = False
    interleaved: bool = False  # the rows of the gate and of up take turns

    def of_weight(self, name: str) -> Arrangement:
        """That of the named weight or bias. Only gate_up has rows to interleave."""
        return Arrangement(self.transposed, self.interleaved and name.startswith("gate_up"))

    def sorted_rows(self, name: str, tensor: Tensor) -> Tensor:
        """A weight, its scales for each row or its bias, with the gate's rows first."""
        if not self.of_weight(name).interleaved:
            return tensor
        return tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)

    def own_rows(self, name: str, tensor: Tensor) -> Tensor:
        """The inverse of `sorted_rows`."""
        if not self.of_weight(name).interleaved:
            return tensor
        return tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def turned(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed else tensor

    def turned_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else tuple(shape)
