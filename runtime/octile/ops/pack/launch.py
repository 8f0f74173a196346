"""What `pack` makes of a weight in each format, and the launch that converts MX."""

import math
from collections.abc import Callable
from ctypes import byref, sizeof
from typing import NamedTuple

import torch
from torch import Tensor

from octile._native import abi, launch
from octile.dispatch import packed_operand
from octile.errors import ArgumentError
from octile.ops.gemm.operands import WEIGHT_BLOCKS, as_weight, check_k, describe_operand
from octile.scaled import (
    FP4,
    MX_BLOCKS,
    PER_ROW,
    Block,
    Operand,
    Packed,
    Scaled,
    has_packed_scales,
    infer_block,
    packed_scale_shape,
    round_up,
    scale_grid,
    scale_shape,
    value_shape,
)

MOST_ERROR = 1e-4  # of a row, in relative L2
MOST_GROWTH = 1.05

# Writes MXFP8 of a block into FP8 of another, and returns the largest change of a row. MXFP4 keeps
# its block, and is only laid out anew.
Fold = Callable[[Scaled, Block, Scaled, Block], Tensor]


class Weight(NamedTuple):
    """A checked weight."""

    scaled: Scaled
    block: Block


def check_weight(weight: Operand) -> Weight:
    scaled = as_weight("weight", weight)
    if scaled.data.dim() > 3:
        raise ArgumentError(
            f"weight has shape {tuple(scaled.data.shape)}, but must be [N, K] or [E, N, K]"
        )
    check_k("weight has", value_shape(scaled.data)[-1], scaled.data)
    return Weight(scaled, infer_block("weight", scaled, WEIGHT_BLOCKS))


@torch.no_grad()
def pack_with(fold: Fold, weight: Weight, may_synchronize: bool) -> Packed:
    """Only the host can tell whether one scale a row is close enough, so that takes a wait."""
    (data, scale), block = weight
    source = Scaled(data.detach(), scale.detach())
    if data.numel() == 0 or has_packed_scales(source):
        return Packed(*source)
    room = MOST_GROWTH * _bytes(source) - data.numel()
    if data.dtype == FP4:
        if math.prod(shape := packed_scale_shape(data)) > room:
            return Packed(*source)
        packed = Scaled(data.new_empty(data.shape), scale.new_empty(shape))
        fold(source, block, packed, block)
        return Packed(*packed)
    if block not in MX_BLOCKS:
        floats, size = _empty_scales(data, block)
        fits = size <= room
        return Packed(
            source.data, floats.copy_(scale_grid(source, block)) if fits else source.scale
        )
    folded = data.new_empty(data.shape)
    for target in (PER_ROW, (1, 128)) if may_synchronize else ((1, 128),):
        floats, size = _empty_scales(data, target)
        if size <= room:
            error = fold(source, block, Scaled(folded, floats), target)
            if target != PER_ROW or float(error) <= MOST_ERROR:
                return Packed(folded, floats)
    return Packed(*source)


def aligned(weight: Weight) -> Weight:
    """With a contiguous copy of data that no kernel could read as it lies."""
    data, scale = weight.scaled
    *pitches, step = data.stride()
    if step == 1 and all(at % 16 == 0 for at in (data.data_ptr(), *pitches)):
        return weight
    return weight._replace(scaled=Scaled(contiguous_copy(data), scale))


def contiguous_copy(data: Tensor) -> Tensor:
    """Through bytes, since PyTorch has few operations on FP4."""
    copy = data.detach().view(torch.uint8).clone(memory_format=torch.contiguous_format)
    return copy.view(data.dtype)


def pack_args(weight: Scaled, block: Block) -> abi.PackArgs:
    *experts, rows, k = value_shape(weight.data)
    args = abi.PackArgs(sizeof(abi.PackArgs), rows, k, math.prod(experts))
    args.weight = packed_operand(rows, k, block[0])
    args.format = describe_operand(args.weight, weight, block)
    return args


def fold_on_gpu(weight: Scaled, block: Block, out: Scaled, target: Block) -> Tensor:
    error = out.scale.new_zeros((), dtype=torch.float32)
    args = pack_args(weight, block)
    args.keep_blocks = target != PER_ROW
    args.data, args.scale = out.data.data_ptr(), out.scale.data_ptr()
    args.worst_error = error.data_ptr()
    args.stream = launch.current_stream(error.get_device())
    with torch.cuda.device(error.get_device()):
        abi.check(abi.library().octile_pack(byref(args), byref(abi.Operand()), byref(abi.Format())))
    return error


def _bytes(operand: Scaled) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in operand)


def _empty_scales(data: Tensor, block: Block) -> tuple[Tensor, int]:
    """Floats in the layout that loads fastest, and the bytes that they take."""
    *experts, rows, columns = shape = scale_shape(data.shape, block)
    if block == (1, 128):
        memory = data.new_zeros((*experts, columns, round_up(rows, 4)), dtype=torch.float32)
        return memory.mT[..., :rows, :], 4 * memory.numel()
    return data.new_empty(shape, dtype=torch.float32), 4 * math.prod(shape)
