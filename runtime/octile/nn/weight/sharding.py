"""A quantized weight as a DTensor, whose local tensor is a `QuantizedWeight` of the shard.

`torch.distributed.tensor` is slow to import, and some builds lack it, so only functions that were
given a mesh or a DTensor import it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError, UnsupportedError
from octile.formats import CLASSES
from octile.nn.weight.contents import Contents
from octile.nn.weight.cut import Cut
from octile.nn.weight.held import Held, copied
from octile.nn.weight.tensor import QuantizedWeight, held_by, wrap
from octile.ops.tracing import is_distributed


def local(weight: Any) -> Any:
    return weight._local_tensor if is_distributed(weight) else weight


def with_local(weight: Any, shard: Tensor) -> Any:
    """`shard`, as a DTensor like `weight` if that is one."""
    if not is_distributed(weight):
        return shard
    return _from_local(shard, weight.device_mesh, weight.placements, weight.shape)


def distribute(whole: QuantizedWeight, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """Each rank cuts its own shard from its own copy, with no communication."""
    held, arrangement = held_by(whole), whole.contents.arrangement
    if not held or held.cut:
        raise ArgumentError("the weight is unquantized or sharded already; pass a whole one")
    if any(arrangement) and any(getattr(each, "dim", 0) % whole.dim() for each in placements):
        raise UnsupportedError("transposed or interleaved experts can be sharded only by expert")
    stored, format = held.stored(), CLASSES[held.format]
    indices = tuple(_indices(held.shape, dim, mesh, placements) for dim in range(whole.dim()))
    cut = Cut.everything(held.shape, stored)._replace(indices=indices)
    parts = [cut.part_of(format, index, tensor) for index, tensor in enumerate(stored)]
    device = held.device if whole.is_meta else torch.device(mesh.device_type)
    shard = held.with_stored([copied(each, device) for each in parts], cut, pack=True)
    return _from_local(
        wrap(Contents(shard, arrangement), whole.dtype), mesh, placements, whole.shape
    )


def gather(weight: Any) -> Any:
    """The inverse of `distribute`. All ranks must call it."""
    contents, mesh = local(weight).contents, weight.device_mesh
    if not contents.held:  # it was merged before it was sharded
        return weight.full_tensor()
    held, format, stored = contents.held, CLASSES[contents.held.format], []
    for index, part in enumerate(held.stored()):
        # It sums the ranks' parts, since PyTorch 2.10's `full_tensor` takes no strided shards.
        (placements, shape), size = _placed(weight, held, index), part.element_size()
        whole = torch.zeros(*shape, size, dtype=torch.uint8, device=mesh.device_type)
        positions = [torch.tensor(each).long() for each in held.cut.positions(format, index)]
        own = part.view(-1).view(torch.uint8).view(*part.shape, size)
        whole[torch.meshgrid(positions, indexing="ij") if positions else ...] = own.to(whole.device)
        for axis, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(whole, group=mesh.get_group(axis))
        stored.append(whole.view(-1).view(part.dtype).view(shape))
    whole_held = held.with_stored(stored, None, pack=False)
    return wrap(Contents(whole_held, contents.arrangement), weight.dtype)


def as_distributed(weight: Any, stored: Sequence[Tensor]) -> list[Any]:
    """A shard's stored tensors, as DTensors in the checkpoint's shapes."""
    held: Held = local(weight).contents.held
    return [
        _from_local(tensor, weight.device_mesh, *_placed(weight, held, index))
        for index, tensor in enumerate(stored)
    ]


def own_part(weight: Any, index: int, name: str, given: Any) -> Tensor:
    """What this rank stores of a state's tensor, which is a DTensor or the whole."""
    held: Held = local(weight).contents.held
    assert held.cut
    (placements, shape), (dtype, own_shape) = _placed(weight, held, index), held.forms[index]
    part = None
    if is_distributed(given):
        part = given.to_local()
        if given.placements != placements:  # as bytes, since gloo has no collectives for FP8
            plain = with_local(given, part.view(torch.uint8)) if part.itemsize == 1 else given
            part = plain.redistribute(placements=placements).to_local().view(given.dtype)
    elif given.shape == shape:
        part = held.cut.part_of(CLASSES[held.format], index, given)
    are_floats = min(given.dtype.itemsize, dtype.itemsize) > 1 and given.is_floating_point()
    if part is None or part.shape != own_shape or not (given.dtype == dtype or are_floats):
        raise ArgumentError(
            f"{name} is {given.dtype} of shape {tuple(given.shape)}, but the sharded layer holds "
            f"{dtype} of shape {shape}; load the checkpoint before sharding"
        )
    return part


def _placed(weight: Any, held: Held, index: int) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The placements and the whole shape of a stored tensor."""
    from torch.distributed.tensor import Replicate

    assert held.cut
    format, shape = CLASSES[held.format], held.forms[index][1]
    if index == 0:
        return weight.placements, format.data_shape(held.cut.shape, format.blocks[0])
    if not held.cut.by_rows[index]:
        return (Replicate(),) * weight.device_mesh.ndim, shape
    return _along(0, weight.dim(), weight.placements), (held.cut.shape[0], *shape[1:])


def _along(dim: int, dims: int, placements: Sequence[Any]) -> tuple[Any, ...]:
    """The placements that split `dim`, with `Replicate` for all others."""
    from torch.distributed.tensor import Replicate

    return tuple(
        each if hasattr(each, "dim") and each.dim % dims == dim else Replicate()
        for each in placements
    )


def _indices(shape: Sequence[int], dim: int, mesh: Any, placements: Sequence[Any]) -> list[int]:
    """The positions along `dim` that this rank gets. DTensor itself splits their numbers."""
    from torch.distributed.tensor import distribute_tensor

    sizes = [size if other == dim else 1 for other, size in enumerate(shape)]
    numbers = torch.arange(shape[dim], device=mesh.device_type).view(sizes)
    split = distribute_tensor(
        numbers, mesh, _along(dim, len(shape), placements), src_data_rank=None
    )
    return split.to_local().flatten().tolist()


@torch.no_grad()
def _from_local(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """`DTensor.from_local` would move a shard that FSDP2 keeps in host memory."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    like = torch.empty(tuple(shape), device="meta")
    placed = tuple(Shard(p.dim % like.dim()) if type(p) is Shard else p for p in placements)
    spec = DTensorSpec(mesh, placed, TensorMeta(like.shape, like.stride(), shard.dtype))
    return DTensor(shard, spec, requires_grad=False)
