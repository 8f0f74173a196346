"""`pack` as an operator. A graph's shapes are fixed, so MXFP8 keeps a scale for each 1x128."""

import torch
from torch import Tensor

from octile.ops.pack.launch import Fold, check_weight, contiguous_copy, fold_on_gpu, pack_with
from octile.ops.pack.reference import fold
from octile.ops.registry import as_pair, define
from octile.scaled import Operand, Packed


def pack(weight: Operand) -> Packed:
    return Packed(*torch.ops.octile.pack(*as_pair("weight", weight)))


def _pack_copies(with_fold: Fold, data: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """An operator's results share no memory with its arguments."""
    data, scale = contiguous_copy(data), scale.clone(memory_format=torch.contiguous_format)
    packed = pack_with(with_fold, check_weight((data, scale)), may_synchronize=False)
    return packed.data, packed.scale


define(
    "pack(Tensor data, Tensor scale) -> (Tensor, Tensor)",
    lambda data, scale: _pack_copies(fold_on_gpu if data.is_cuda else fold, data, scale),
    lambda data, scale: _pack_copies(lambda *_: scale.new_empty(()), data, scale),
)
