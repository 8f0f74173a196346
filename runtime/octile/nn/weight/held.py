"""A checkpoint's weight in the form that runs fastest, with what it takes to give it back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile.formats import CLASSES, Quantized
from octile.formats.earlier import is_earlier_mxfp4, unpack_earlier_mxfp4
from octile.nn.weight import published as layouts
from octile.nn.weight.cut import Cut
from octile.nn.weight.linked import unlinked
from octile.ops.pack import pack_weight
from octile.ops.tracing import is_tracing
from octile.scaled import E8M0, as_uint8

_ALIGNMENT_BYTES = 16
_HOST = torch.device("cpu")


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """The stored tensors are the checkpoint's, in its types and shapes. Pickles name this class.

    Attributes:
        format, layout: The names of the stored weight's class, and of the multiplied one's.
        tensors: What the kernels read, with FP4 and E8M0 as bytes.
        shape: Of their values.
        forms: The type and shape of each stored tensor.
        names: The stored tensors' names, or None for the usual ones of the format.
        residue: What the format's `restore` needs.
        kept: By their number, the stored tensors that can't be rebuilt from the others. Beside
            a packed weight no call reads them, so they wait in host memory.
        cut: Where this is one rank's shard, its place in the whole weight.
        is_blank: Whether no whole weight has been loaded yet, so that the layout is still open.
        published: The outline of the tensors that were loaded, if the stored ones are a translation
            of those. A shard has none.
    """

    format: str
    layout: str
    tensors: tuple[Tensor, ...]
    shape: tuple[int, ...]
    forms: tuple[tuple[torch.dtype, tuple[int, ...]], ...] = ()
    names: tuple[str, ...] | None = None
    residue: tuple[Tensor, ...] = ()
    kept: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    cut: Cut | None = None
    is_blank: bool = False
    published: layouts.Stored | None = None

    @classmethod
    def of(
        cls,
        format: type[Quantized],
        stored: Sequence[Tensor],
        names: tuple[str, ...] | None = None,
        cut: Cut | None = None,
        *,
        pack: bool = True,
        like: Held | None = None,
    ) -> Held:
        """Takes over the tensors. With `like`, it has that one's layout, whatever that costs."""
        stored = [_readable(tensor) for tensor in stored]
        weight = packed = _weight(format, stored, cut)
        kept = dict(list(enumerate(stored))[1:]) if cut else {}
        residue: Sequence[Tensor] | None = ()
        if pack and weight.data.numel() and not (weight.data.is_meta or is_tracing()):
            packed = pack_weight(weight, like=like.operand() if like else None)
            residue = weight.residue(packed)
        if residue is None and like:
            kept = dict(enumerate(stored))
        elif residue is None:
            packed = weight
        if packed.is_packed:
            kept = {index: copied(tensor, _HOST) for index, tensor in kept.items()}
        forms = tuple((tensor.dtype, tuple(tensor.shape)) for tensor in stored)
        shape = tuple(map(len, cut.indices)) if cut else weight.shape
        return cls(
            *(format.__name__, type(packed).__name__, packed.as_bytes(), shape, forms),
            *(names, tuple(residue or ()), kept, cut, weight.data.is_meta),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold an earlier release's packed MXFP4. Its residue still holds."""
        vars(self).update(state)
        if self.layout == "PackedMxfp4" and is_earlier_mxfp4(*self.tensors):
            vars(self)["tensors"] = pack_weight(unpack_earlier_mxfp4(*self.tensors)).as_bytes()

    def with_stored(self, stored: Sequence[Tensor], cut: Cut | None, pack: bool) -> Held:
        """Other tensors of the same format and names."""
        held = Held.of(CLASSES[self.format], stored, self.names, cut, pack=pack)
        is_blank, published = held.is_blank or self.is_blank, None if cut else self.published
        return dataclasses.replace(held, is_blank=is_blank, published=published)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def operand(self) -> Quantized:
        return CLASSES[self.layout].from_bytes(*self.tensors)

    def quantized(self) -> Quantized:
        """The stored weight, or a shard's own part of it."""
        return _weight(CLASSES[self.format], self.stored(), self.cut)

    def stored(self) -> list[Tensor]:
        """The tensors that `of` was given, bit for bit. Some are views of those that it holds."""
        kept = self.kept
        if self._keeps_on_host:
            kept = {index: copied(tensor, self.device) for index, tensor in kept.items()}
        if len(kept) == len(self.forms):
            return [*kept.values()]
        restored = CLASSES[self.format].restore(self.operand(), self.residue).as_bytes()
        return [
            kept[index] if index in kept else _in_form(tensor, *form)
            for index, (tensor, form) in enumerate(zip(restored, self.forms, strict=True))
        ]

    def state(self) -> list[Tensor]:
        """The tensors that were loaded: the stored ones, or those of the published layout."""
        if not self.published:
            return self.stored()
        return [*layouts.write(self.quantized(), self.published).values()]

    def translated(self, state: Sequence[Tensor]) -> tuple[Sequence[Tensor], layouts.Stored | None]:
        """The stored tensors and `published`, for other tensors in the place of `state`'s."""
        if not self.published:
            return state, None
        given = dict(zip(self.published, map(unlinked, state), strict=True))
        return layouts.read(given).as_bytes(), layouts.outline(given)

    def memory(self) -> list[Tensor]:
        """All the tensors that it holds on its device."""
        return [*self.tensors, *self.residue, *(() if self._keeps_on_host else self.kept.values())]

    @property
    def _keeps_on_host(self) -> bool:
        """A tracer's weight keeps the very tensors that the kernels read."""
        return self.layout != self.format and CLASSES[self.layout].is_packed

    def has_layout_of(self, other: Held) -> bool:
        ours, theirs = ([(t.shape, t.dtype) for t in each.tensors] for each in (self, other))
        return self.layout == other.layout and ours == theirs

    def map(self, function: Callable[[Tensor], Tensor]) -> Held:
        """With `function` applied to its tensors, which may move, copy or empty them."""
        tensors = tuple(map(function, self.tensors))
        if tensors[0].is_meta:  # what comes back from there is garbage, which no residue fits
            empty = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in self.forms]
            return self.with_stored(empty, self.cut, pack=False)
        return dataclasses.replace(
            self,
            tensors=tensors,
            residue=tuple(each.to(tensors[0].device) for each in self.residue),  # never written
            kept={i: t if self._keeps_on_host else function(t) for i, t in self.kept.items()},
        )


def _weight(format: type[Quantized], stored: Sequence[Tensor], cut: Cut | None) -> Quantized:
    data, *others = cut.operand(stored) if cut else stored
    grids = [each.view(*each.shape, *[1] * (data.dim() - each.dim())) for each in others]
    return format.from_bytes(data, *grids)


def _readable(tensor: Tensor) -> Tensor:
    """A tensor in a mapped file may start at any address, which the kernels don't take."""
    tensor = unlinked(tensor).detach()
    if tensor.is_contiguous() and (is_tracing() or tensor.data_ptr() % _ALIGNMENT_BYTES == 0):
        return tensor
    return copied(tensor, tensor.device)


def copied(tensor: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy."""
    plain = as_uint8(tensor)
    return plain.to(device, copy=True, memory_format=torch.contiguous_format).view(tensor.dtype)


def _in_form(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Packing may have widened a scale, and repeated a single one for each expert."""
    if tensor.element_size() > 1 and tensor.dtype != dtype:
        tensor = tensor.to(E8M0 if dtype.itemsize == 1 else dtype)
    count = torch.Size(shape).numel()
    return tensor.contiguous().view(dtype).view(-1)[:count].view(shape)
