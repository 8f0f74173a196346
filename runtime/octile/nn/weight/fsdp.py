"""Lets FSDP2 shard and gather a weight without dequantizing it.

FSDP2 makes a shard with `new_zeros` and `copy_`, and gathers it through the two methods of its
extension for tensor subclasses. The shards stay as they were stored, since packing mixes rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import UnsupportedError
from octile.nn.weight.contents import Contents
from octile.nn.weight.cut import Cut
from octile.nn.weight.held import Held, copied
from octile.nn.weight.tensor import QuantizedWeight, held_by, wrap
from octile.scaled import ceil_div


def empty_shard(weight: QuantizedWeight, size: Sequence[int], **options: Any) -> Any:
    """`new_zeros` for some rows of the weight: a shard that has none of them yet, and padding."""
    held, is_same = held_by(weight), options.get("dtype") in (None, weight.dtype)
    if not (held and is_same and "device" not in options and tuple(size[1:]) == weight.shape[1:]):
        return NotImplemented
    contents = Contents(_rows(held, 0, 0), weight.contents.arrangement)
    contents.padded_rows = size[0]
    return wrap(contents, weight.dtype, size)


def fill_shard(target: QuantizedWeight, source: QuantizedWeight) -> bool:
    """`copy_` from a range of a weight's rows to the start of an `empty_shard`, if it is that."""
    contents, held = target.contents, source.contents.held
    is_empty = contents.held and contents.shape[0] == 0 and target.extent == source.shape
    is_rows = source.is_contiguous() and source.shape[1:] == source.contents.shape[1:]
    if not (held and is_empty and is_rows and target.numel()):
        return False
    start, rest = divmod(int(source.storage_offset()), math.prod(source.shape[1:]))
    if rest or start + len(source) > held.shape[0]:
        return False
    contents.replace(_rows(held, start, start + len(source)))
    return True


def _rows(held: Held, start: int, stop: int) -> Held:
    stored = held.stored()
    cut = held.cut or Cut.everything(held.shape, stored)
    parts = [
        copied(tensor[start:stop] if by_rows else tensor, held.device)
        for tensor, by_rows in zip(stored, cut.by_rows, strict=True)
    ]
    return held.with_stored(parts, cut.with_rows(cut.indices[0][start:stop]), pack=False)


def to_send(shard: QuantizedWeight, mesh: Any, size: torch.Size) -> tuple[list[Tensor], Any]:
    """The bytes of the tensors that are split by rows, and what `assemble` needs besides."""
    held = held_by(shard)
    if not (held and held.cut and shard.shape[1:] == size[1:]):
        raise UnsupportedError("FSDP2 can gather a quantized weight only from Shard(0)")
    if held.residue or held.layout != held.format:  # a load has packed it
        held = held.with_stored(held.stored(), held.cut, pack=False)
        shard.contents.replace(held)
    assert held.cut
    stored, rows = held.stored(), ceil_div(size[0], mesh.size())
    sent = [_row_bytes(stored[index]) for index in _sent(held.cut, mesh)]
    if size[0] % mesh.size():  # FSDP2 then takes only tensors of the padded shard's shape
        width = math.prod(size[1:])
        pads = [(0, width - each.shape[1], 0, rows - len(each)) for each in sent]
        sent = [each.view(rows, *size[1:]) for each in map(torch.nn.functional.pad, sent, pads)]
    return sent, (held, stored, size[0], mesh)


def assemble(
    shard: QuantizedWeight, received: Sequence[Tensor], metadata: Any, dtype: torch.dtype, out: Any
) -> tuple[QuantizedWeight, list[Tensor]] | None:
    """The gathered weight, and its tensors that FSDP2 has to free. With `out`, it refills those."""
    held, stored, rows, mesh = metadata
    for index, tensor in zip(_sent(held.cut, mesh), received, strict=True):
        stored[index] = _from_row_bytes(tensor, rows, stored[index])
    if out is not None:
        contents = getattr(out, "_local_tensor", out).contents
        gathered = held.with_stored(stored, contents.held.cut, pack=False)
        for own, tensor in zip(contents.held.memory(), gathered.memory(), strict=True):
            if own.data_ptr() != tensor.data_ptr():
                own.data.copy_(tensor)  # autograd may have saved it, and must see no write
        return None
    cut = held.cut.with_rows(_gathered_rows(held.cut, rows, mesh))
    contents = Contents(held.with_stored(stored, cut, pack=False), shard.contents.arrangement)
    memory = {each.untyped_storage().data_ptr() for each in received}
    copies: list[Tensor] = []

    def own_copy(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() in memory:
            return tensor
        copies.append(copied(tensor, tensor.device))
        return copies[-1]

    return wrap(contents.map(own_copy), dtype), copies


def _sent(cut: Cut, mesh: Any) -> list[int]:
    """The numbers of the tensors to gather. On a single rank, FSDP2 passes on only the first."""
    return [index for index, split in enumerate(cut.by_rows) if split] if mesh.size() > 1 else [0]


def _gathered_rows(cut: Cut, rows: int, mesh: Any) -> Sequence[int]:
    """Their positions in the whole weight, which tensor parallelism may have split too."""
    if rows == cut.shape[0]:
        return range(rows)
    by_rank: list[Any] = [None] * mesh.size()
    torch.distributed.all_gather_object(by_rank, cut.indices[0], mesh.get_group())
    return [row for some in by_rank for row in some]


def _row_bytes(tensor: Tensor) -> Tensor:
    width = math.prod(tensor.shape[1:]) * tensor.element_size()
    return tensor.view(-1).view(torch.uint8).view(len(tensor), width)


def _from_row_bytes(received: Tensor, rows: int, like: Tensor) -> Tensor:
    matrix = received.flatten(1)[:rows, : math.prod(like.shape[1:]) * like.element_size()]
    return matrix.contiguous().view(-1).view(like.dtype).view(rows, *like.shape[1:])
