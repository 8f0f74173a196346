"""A checkpoint's weight in the form that runs fastest, with what it takes to give it back."""

from typing import NamedTuple

import torch
from torch import Tensor

import octile
from octile.nn._checkpoint import as_operand, block_of
from octile.scaled import E8M0, FP4, MX_BLOCKS, Scaled, unpack

_ALIGNMENT_BYTES = 16
_MOST_ROUNDED = 1 / 512  # of the elements; each takes 9 bytes to note


class Layout(NamedTuple):
    """How the checkpoint stored the two tensors. The default is version 1."""

    weight_name: str = "weight"
    scale_name: str = "weight_scale_inv"
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32
    scale_shape: tuple[int, ...] | None = None  # where it is not a matrix


class Residue(NamedTuple):
    """What packing takes from MX.

    From MXFP8, its scales and the few tiny elements that it rounds. From MXFP4, only the few scales
    that it rounds, such as those of blocks of zeros.
    """

    mx_scale: Tensor
    rounded_at: Tensor
    rounded_bytes: Tensor


def hold(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Residue | None]:
    """FP4 and E8M0 come back as bytes, which PyTorch can copy and compile around."""
    weight = _as_bytes(weight).contiguous()
    # A tensor in a mapped file may start at any address.
    weight = weight.clone() if weight.data_ptr() % _ALIGNMENT_BYTES else weight
    pair = as_operand(weight, _as_bytes(scale).contiguous())
    try:
        block = block_of(*pair)
    except octile.OctileError:  # a later shard holds the other tensor
        return weight, _as_bytes(pair.scale), None
    if block not in MX_BLOCKS:
        return weight, pair.scale.float(), None
    if not weight.is_meta and weight.numel():
        packed = Scaled(*octile.pack(pair))
        if _is_packed(*packed) and (residue := _residue(pair, packed)):
            return _as_bytes(packed.data), _as_bytes(packed.scale), residue
    return weight, _as_bytes(pair.scale), None


def give_back(
    weight: Tensor, scale: Tensor, residue: Residue | None, layout: Layout
) -> tuple[Tensor, Tensor]:
    """The tensors that `hold` was given, bit for bit."""
    if scale.dim() > weight.dim() and weight.dtype == torch.uint8:
        weight, scale = (_as_bytes(each).contiguous() for each in unpack(as_operand(weight, scale)))
        if residue:
            scale.view(-1)[residue.rounded_at] = residue.rounded_bytes
    elif residue and _is_packed(weight, scale):
        weight = _unfolded(Scaled(weight, scale), residue.mx_scale)
        weight.view(-1)[residue.rounded_at] = residue.rounded_bytes
        scale = residue.mx_scale
    if scale.dtype == torch.uint8:
        scale = scale.view(layout.scale_dtype)
    elif scale.dtype != layout.scale_dtype:
        scale = _narrowed(scale, layout.scale_dtype)
    shape = scale.shape if layout.scale_shape is None else layout.scale_shape
    return weight.view(layout.weight_dtype), scale.reshape(shape)


def _residue(published: Scaled, packed: Scaled) -> Residue | None:
    """None if it would be large."""
    data, mx_scale = published.data.view(torch.uint8), _as_bytes(published.scale)
    if published.data.dtype == FP4:
        wanted, given_back, kept = mx_scale, _as_bytes(unpack(packed).scale), mx_scale[:0]
    else:
        wanted, given_back, kept = data, _unfolded(packed, mx_scale), mx_scale
    (rounded_at,) = (given_back != wanted).flatten().nonzero(as_tuple=True)
    if len(rounded_at) > _MOST_ROUNDED * data.numel():
        return None
    return Residue(kept.clone(), rounded_at, wanted.view(-1)[rounded_at])


def _is_packed(weight: Tensor, mx_scale: Tensor) -> bool:
    """A loader may have put a checkpoint's own tensors in place of the packed ones."""
    return mx_scale.dtype == torch.float32 or mx_scale.dim() > weight.dim()


def _unfolded(packed: Scaled, mx_scale: Tensor) -> Tensor:
    """The bytes of the packed values under these scales. Every device gives the same."""
    if mx_scale.dim() > 2:  # an expert at a time, since the values pass through float32
        experts = zip(*packed, mx_scale, strict=True)
        return torch.stack([_unfolded(Scaled(data, scale), mx) for data, scale, mx in experts])
    rows, k = packed.data.shape

    def spread(exponents: Tensor, block: tuple[int, int]) -> Tensor:
        grid = exponents.short().repeat_interleave(block[0], 0)[:rows]
        return grid.repeat_interleave(block[1], 1)[:, :k]

    packed_exponents = packed.scale.view(torch.int32) >> 23
    shift = spread(packed_exponents, (1, k if packed.scale.shape[1] == 1 else 128))
    shift = shift - spread(mx_scale, (1 if len(mx_scale) == rows else 32, 32))
    factor = ((shift.clamp(-32, 32).int() + 127) << 23).view(torch.float32)
    values = (packed.data.float() * factor).nan_to_num_().clamp_(-448, 448)
    return values.to(packed.data.dtype).view(torch.uint8)


def _narrowed(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """In the checkpoint's type, unless they have been overwritten with values that it lacks."""
    narrow = scale.to(E8M0 if dtype == torch.uint8 else dtype)
    fits = scale.is_meta or torch.allclose(narrow.float(), scale, 0, 0, equal_nan=True)
    return narrow.view(dtype) if fits else scale


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in (FP4, E8M0, torch.int8) else tensor
