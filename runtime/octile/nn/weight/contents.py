"""The memory behind a `QuantizedWeight`, which all of its views share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

import octile
from octile.errors import ArgumentError, UnsupportedError
from octile.formats import CLASSES
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.cut import Cut
from octile.nn.weight.held import Held, copied
from octile.nn.weight.published import Stored

if TYPE_CHECKING:
    from octile.nn.weight.parts import Parts

PARTS = tuple(f"part{index}" for index in range(6))  # more tensors than any format has


class Contents:
    """A quantized weight or, once other values have been written to it, those values.

    Pickles name this class and its attributes.

    Attributes:
        held, plain: One of the two is None.
        part0, part1 and so on: Each of `tensors` by itself, for tracers.
        arrangement: The order in which `values` and `plain` have the rows and columns.
        shape: Of the values, in that order.
        ready_shape: `shape` if the kernels can run on `held`, and else None.
        padded_rows: Zeros follow the values up to this first dimension, as FSDP2 asks.
        is_captured: Whether a CUDA graph has the addresses of the held tensors.
        pending: Stored tensors by their number, with their names, which wait for the others.
        joined, spare: As for `Parts`.
        before_merge, merges: The quantized weight that `plain` came from, in host memory, and a
            fingerprint of each update that has been added to it since.
    """

    held: Held | None = None
    plain: Tensor | None = None
    padded_rows = 0
    is_captured = False
    pending: dict[int, tuple[str, Tensor]] | None = None
    joined: tuple[int, ...] = ()
    spare: dict[int, tuple[str, Tensor]] | None = None
    before_merge: Held | None = None
    merges: tuple[Tensor, ...] = ()

    def __init__(self, weight: Held | Tensor, arrangement: Arrangement) -> None:
        self.arrangement = arrangement
        self.replace(weight)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"is_captured": False}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        vars(self).update(zip(PARTS, self.tensors, strict=False))  # `held` may have repacked them

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        if self.held:
            return self.held.tensors
        assert self.plain is not None
        return (self.plain,)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (max(self.padded_rows, self.shape[0]), *self.shape[1:])

    def values(self, dtype: torch.dtype) -> Tensor:
        """A contiguous tensor. It is new, unless it is `plain` itself."""
        self.check_complete()
        if not self.held:
            return self.tensors[0].to(dtype)
        if self.held.device.type == "meta" or 0 in self.shape:
            return torch.zeros(self.padded_shape, dtype=dtype, device=self.held.device)
        is_narrow = dtype in (torch.bfloat16, torch.float16)
        values = octile.dequantize(self.held.operand(), dtype if is_narrow else torch.float32)
        values = self.arrangement.turned(self.arrangement.own_rows("gate_up", values))
        if missing := self.padded_shape[0] - self.shape[0]:
            values = functional.pad(values, (0, 0) * (values.dim() - 1) + (0, missing))
        return values.contiguous().to(dtype)

    def check_complete(self) -> None:
        if self.pending:
            names = " and ".join(name for name, _ in self.pending.values())
            raise ArgumentError(
                f"the layer has loaded {names} but not the weight's other tensors; "
                "load the checkpoint's other shards too. If zero points came alone before, load "
                "the weight's tensors again in one call"
            )

    def prepare(
        self,
        format: str,
        stored: Sequence[Tensor],
        names: tuple[str, ...] | None,
        cut: Cut | None,
        published: Stored | None = None,
    ) -> Held:
        """A copy of a stored weight for `replace`: in the present layout, if it is in this format.

        A layout that followed the values would move the tensors from under a CUDA graph.
        """
        held, stored = self.held, [copied(each, self.tensors[0].device) for each in stored]
        is_settled = held and (self.is_captured or not held.is_blank) and held.format == format
        sizes = [each.numel() for each in stored]
        is_alike = held and sizes == [math.prod(shape) for _, shape in held.forms]
        like = held if is_settled and is_alike else None
        prepared = Held.of(CLASSES[format], stored, names, cut, like=like)
        return dataclasses.replace(prepared, published=published)

    def check_replaceable(self, weight: Held | Tensor) -> None:
        """Raises if `replace` would leave a CUDA graph or the other ranks with the old weight."""
        if self.is_captured and not self._fits(weight):
            raise UnsupportedError(
                "a CUDA graph has captured this weight, and would miss new values in another "
                "format, as from a merge; change a copy.deepcopy of the model, or load with "
                "assign=True, and capture again"
            )
        is_shard = self.held and self.held.cut and 0 not in self.shape
        if is_shard and isinstance(weight, Tensor):
            raise UnsupportedError(
                "the quantized weight is sharded, so no values can be written to it, and no "
                "adapter merged; save the adapter, and merge it into a model that is not sharded"
            )

    def replace(self, weight: Held | Tensor) -> None:
        """Takes over another weight. One in the same layout is copied to the present addresses."""
        self.check_replaceable(weight)
        if self._fits(weight) and isinstance(weight, Held):
            for own, tensor in zip(self.tensors, weight.tensors, strict=True):
                own.copy_(tensor)
            weight = dataclasses.replace(weight, tensors=self.tensors)
        elif self._fits(weight) and isinstance(weight, Tensor):
            weight = self.tensors[0].copy_(weight)
        self.held, self.plain = (weight, None) if isinstance(weight, Held) else (None, weight)
        vars(self).update(dict.fromkeys(PARTS), **dict(zip(PARTS, self.tensors, strict=False)))
        self.shape = tuple(weight.shape)
        if self.held:
            self.shape = self.arrangement.turned_shape(self.shape)
        self.ready_shape = self.shape if self.held else None
        self.pending, self.joined, self.spare = None, (), None
        self.before_merge, self.merges = None, ()

    def note_parts(self, parts: Parts | Contents) -> None:
        """Remembers how far a load over several calls has come."""
        self.pending, self.joined, self.spare = parts.pending, parts.joined, parts.spare
        if self.pending:
            self.ready_shape = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Contents:
        """Other contents, with `function` applied to the tensors."""
        weight = self.held.map(function) if self.held else function(self.tensors[0])
        result = Contents(weight, self.arrangement)
        result.padded_rows = self.padded_rows
        result.before_merge, result.merges = self.before_merge, self.merges
        result.note_parts(self)
        return result

    def _fits(self, weight: Held | Tensor) -> bool:
        if isinstance(weight, Held):
            same = self.held is not None and self.held.has_layout_of(weight)
        else:
            form = weight.shape, weight.dtype
            same = self.plain is not None and (self.plain.shape, self.plain.dtype) == form
        return same and weight.device == self.tensors[0].device
