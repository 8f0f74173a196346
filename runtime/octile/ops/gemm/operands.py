"""The formats that a GEMM's operands may have, and how the library is told of each."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile.errors import ArgumentError, ArgumentTypeError
from octile.scaled import (
    FP4,
    MX_BLOCKS,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
    Block,
    Operand,
    Scaled,
    as_scaled,
    check_dtype,
    has_packed_scales,
    scale_grid,
)

# Where several blocks fit, as 1x128 and 128x128 do one row, the first is taken.
ROW_BLOCKS = ((1, 128), (1, 32), PER_ROW, PER_TENSOR)
INPUT_BLOCKS = ((1, 128), (128, 128), (1, 32), (32, 32), PER_ROW, PER_TENSOR)
WEIGHT_BLOCKS = ((128, 128), (1, 128), (1, 32), (32, 32), PER_ROW, PER_TENSOR)

ROWS = slice(-2, -1)
LEADING = slice(0, -2)
LEADING_AND_ROWS = slice(0, -1)
NO_DIMS = slice(0, 0)


def as_input(name: str, operand: object) -> Scaled:
    scaled = as_scaled(name, operand)
    if scaled.data.dtype == FP4:
        raise ArgumentTypeError(f"{name} is MXFP4, which only a weight may be; quantize it to FP8")
    return scaled


def as_weight(name: str, operand: object) -> Scaled:
    scaled = as_scaled(name, operand)
    check_dtype(f"{name}'s data", scaled.data.dtype, (torch.float8_e4m3fn, FP4))
    return scaled


def check_k(subject: str, k: int, weight: Tensor) -> None:
    """Rows start on 16 bytes."""
    multiple = 32 if weight.dtype == FP4 else 16
    if k % multiple:
        raise ArgumentError(
            f"{subject} K = {k}, which must be a multiple of {multiple}; "
            "pad with zeros before quantizing"
        )


def with_row_scales(operand: Operand, block: Block) -> Scaled:
    """A view in which one scale a tensor is repeated for every row."""
    data, scale = operand
    if block == PER_TENSOR:
        scale = scale_grid(Scaled(data, scale), block).expand(*data.shape[:-1], 1)
    return Scaled(data, scale)


def _steps(tensor: Tensor, dims: slice) -> Sequence[tuple[int, int]]:
    """(size, stride) of those of `dims` whose stride matters."""
    pairs = zip(tensor.shape[dims], tensor.stride()[dims], strict=True)
    return [pair for pair in pairs if pair[0] > 1] if tensor.numel() else []


def merges(tensor: Tensor, dims: slice) -> bool:
    """Whether one stride walks all of `dims`."""
    pairs = itertools.pairwise(_steps(tensor, dims))
    return all(outer == size * inner for (_, outer), (size, inner) in pairs)


def set_strides(target: abi.Operand | abi.Output, tensor: Tensor, **fields: slice) -> None:
    """Strides that don't matter are left as they are, since PyTorch's may be anything."""
    for name, dims in fields.items():
        if steps := _steps(tensor, dims):
            setattr(target, name, steps[-1][1])


def describe_operand(
    target: abi.Operand,
    operand: Operand,
    block: Block,
    rows: slice = ROWS,
    batches: slice = LEADING,
    by_row: bool = False,
) -> abi.Format:
    """Fills a `target` that holds the default strides. `by_row` asks for one row to a block."""
    data, scale = with_row_scales(operand, block)
    described = abi.Format(abi.SCALE_TYPE_CODES[abi.dtype_name(scale.dtype)])
    if block in MX_BLOCKS:
        described.block_cols = 32
    if has_packed_scales(operand):
        described.scale_block_stride = scale.shape[-2] * scale.stride(-2)
        if scale.shape[-3] > 1:
            described.scale_block_stride = scale.stride(-3)
        scale = scale[..., 0, :, :] if scale.numel() else scale.flatten(-3, -2)
    target.data, target.scale = data.data_ptr(), scale.data_ptr()
    target.dtype, target.block_rows = abi.dtype_code(data.dtype), max(block[0], 1)
    if block[1] == WHOLE:
        target.scale_row_stride, target.scale_k_stride = int(block == PER_ROW), 0
    set_strides(target, data, row_stride=rows, batch_stride=batches)
    set_strides(
        target,
        scale,
        scale_row_stride=rows,
        scale_k_stride=slice(-1, None),
        scale_batch_stride=batches,
    )
    if block == PER_TENSOR and target.scale_row_stride == 0 and not by_row:
        target.block_rows = 128
    return described
