"""Checks a cast's arguments and lays out its results, for the kernels and the reference alike.

Nothing here reads a tensor's values or address, and sizes may be symbolic.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_float
from octile.activation import SILU, Activation, check_activation
from octile.errors import ArgumentError, ArgumentTypeError
from octile.scaled import (
    BLOCKS,
    FLOAT_DTYPES,
    FP4,
    FP8_DTYPES,
    INDEX_DTYPES,
    MX_BLOCKS,
    PER_ROW,
    Block,
    as_scaled,
    ceil_div,
    check_devices,
    check_dtype,
    check_tensor,
    infer_block,
    round_up,
    scale_shape,
    value_shape,
)

# The scalings of each scale dtype, the default first.
SCALINGS = {
    torch.float32: ("amax", "pow2"),
    torch.float8_e8m0fnu: ("rceil", "floor", "ceil", "even"),
}
_FIXED_BLOCKS = {block: dtype for dtype, blocks in BLOCKS.items() for block in blocks}
SCALE_DTYPES = _FIXED_BLOCKS | {PER_ROW: torch.float32}
NORMALIZE_SIZES = (16, 32, 64, 128)
# The GEMM fetches a K block's scales in one copy if they start on a multiple of 16 bytes.
_SCALE_PITCH = 4


class Op(IntEnum):
    """octile_cast_op."""

    QUANTIZE = 0
    QUANTIZE_BOTH = 1
    SILU_MUL_QUANTIZE = 2
    DEQUANTIZE = 3
    NORMALIZE = 4


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class CastSpec(NamedTuple):
    """A checked call. `results` are each cast's data and scale, or the dequantized tensor."""

    op: Op
    block: Block
    scaling: str | None
    results: tuple[Result, ...]
    device: torch.device
    activation: Activation = SILU

    def allocate(self) -> list[Tensor]:
        device = self.device
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self.results
        ]


def quantize(
    x: Tensor, out: object, block: Block, dtype: torch.dtype, scaling: object, column_major: object
) -> CastSpec:
    _check_input(x)
    block = _check_block(block, tuple(SCALE_DTYPES))
    check_dtype("dtype", dtype, (*FP8_DTYPES, FP4))
    if dtype == FP4:
        _check_pairs(x, block)
    if block == PER_ROW and x.shape[-1] == 0:
        raise ArgumentError(f"x has shape {tuple(x.shape)}, but a row needs a value to get a scale")
    if column_major is not None and not isinstance(column_major, bool):
        raise ArgumentTypeError(f"column_major is {column_major!r}; pass True, False or None")
    by_columns = block[1] == 1 if column_major is None else column_major
    results = _scaled(x.shape, block, dtype, by_columns)
    if out is not None:
        data = _check_out("out", out, results, x.device)
        along = -2 if by_columns else -1
        if column_major is not None and data.shape[along] > 1 and data.stride(along) != 1:
            raise ArgumentError(
                f"column_major is {column_major}, but out's data has strides {data.stride()}; "
                "leave column_major out, since out decides the layout"
            )
    return CastSpec(Op.QUANTIZE, block, _check_scaling(scaling, block), results, x.device)


def quantize_both(
    x: Tensor, out: object, block: Block, dtype: torch.dtype, scaling: object
) -> CastSpec:
    _check_input(x)
    block = _check_block(block, tuple(_FIXED_BLOCKS))
    check_dtype("dtype", dtype, FP8_DTYPES)
    first = _scaled(x.shape, block, dtype, column_major=False, paired=True)
    second = _scaled(x.shape, (block[1], block[0]), dtype, column_major=True, paired=True)
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise ArgumentTypeError("out must be two pairs (data, scale), one for each cast")
        _check_out("out[0]", out[0], first, x.device)
        _check_out("out[1]", out[1], second, x.device)
    scaling = _check_scaling(scaling, block)
    return CastSpec(Op.QUANTIZE_BOTH, block, scaling, first + second, x.device)


def silu_mul_quantize(
    x: Tensor, out: object, counts: Tensor | None, scaling: object, activation: object = None
) -> CastSpec:
    _check_input(x)
    if x.shape[-1] % 2:
        raise ArgumentError(
            f"x has {x.shape[-1]} columns, but needs an even number: the gate's, then as many of up"
        )
    if counts is not None:
        _check_counts(counts, x)
    block = (1, 128)
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    results = _scaled(shape, block, torch.float8_e4m3fn, column_major=False)
    if out is not None:
        _check_out("out", out, results, x.device)
    scaling, activation = _check_scaling(scaling, block), check_activation(activation)
    return CastSpec(Op.SILU_MUL_QUANTIZE, block, scaling, results, x.device, activation)


def rms_norm_quantize(
    x: Tensor, out: object, weight: Tensor, eps: float, residual: Tensor | None, scaling: object
) -> CastSpec:
    spec = quantize(x, out, (1, 128), torch.float8_e4m3fn, scaling, None)
    check_float("eps", eps, 0, torch.finfo(torch.float32).max, "; pass the model's, such as 1e-6")
    check_tensor("weight", weight, FLOAT_DTYPES)
    if weight.shape != x.shape[-1:]:
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}, but must have {tuple(x.shape[-1:])}: "
            "one value for each column of x"
        )
    if residual is not None:
        check_tensor("residual", residual, FLOAT_DTYPES)
        if residual.shape != x.shape:
            raise ArgumentError(
                f"residual has shape {tuple(residual.shape)}, but must have x's, {tuple(x.shape)}"
            )
        if _overlaps_itself(residual):
            raise ArgumentError(
                f"residual has strides {residual.stride()}, under which its elements share memory; "
                "pass a tensor that is not expanded"
            )
    check_devices("x", {"x": x, "weight": weight, "residual": residual})
    return spec


def dequantize(q: object, dtype: torch.dtype) -> CastSpec:
    q = as_scaled("q", q)
    _check_device("q", q.data)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    by_columns = q.data.stride(-1) != 1 and q.data.stride(-2) == 1
    block = infer_block("q", q)
    result = _matrices(value_shape(q.data, block), dtype, by_columns)
    return CastSpec(Op.DEQUANTIZE, block, None, (result,), q.data.device)


def normalize(x: Tensor, block_size: int, dim: int) -> CastSpec:
    """scale_dim0 or scale_dim1."""
    _check_input(x)
    if not isinstance(block_size, int) or block_size not in NORMALIZE_SIZES:
        raise ArgumentError(f"block_size is {block_size!r}, but must be {_either(NORMALIZE_SIZES)}")
    block = (block_size, 1) if dim else (1, block_size)
    count = ceil_div(x.shape[-2], block[0]) * ceil_div(x.shape[-1], block[1])
    data = _matrices(x.shape, x.dtype, column_major=bool(dim))
    maxima = _matrices((*x.shape[:-2], count, 1), x.dtype, column_major=False)
    return CastSpec(Op.NORMALIZE, block, None, (data, maxima), x.device)


def maxima_by_block(maxima: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """The flat maxima of `normalize`, viewed in the shape of scales."""
    *leading, rows, columns = scale_shape(shape, block)
    if block[0] == 1:
        return maxima.view(*leading, rows, columns)
    return maxima.view(*leading, columns, rows).mT


def _matrices(shape: Sequence[int], dtype: torch.dtype, column_major: bool) -> Result:
    rows, columns = shape[-2:]
    strides = (1, rows) if column_major else (columns, 1)
    return _stacked(shape, dtype, strides, rows * columns)


def _stacked(
    shape: Sequence[int], dtype: torch.dtype, strides: tuple[int, ...], step: int
) -> Result:
    """Matrices with `strides` that start `step` elements apart."""
    for size in reversed(shape[:-2]):
        strides, step = (step, *strides), step * size
    return Result(tuple(shape), strides, dtype)


def _scaled(
    shape: Sequence[int], block: Block, dtype: torch.dtype, column_major: bool, paired: bool = False
) -> tuple[Result, Result]:
    scales, scale_dtype = scale_shape(shape, block), SCALE_DTYPES[block]
    rows, columns = scales[-2:]
    if block == (1, 128):  # the leading dimensions join the rows, as they do in the GEMM
        pitch = round_up(math.prod(scales[:-1]), _SCALE_PITCH)
        scale = _stacked(scales, scale_dtype, (1, pitch), rows)
    elif block == (128, 1):
        pitch = round_up(columns, _SCALE_PITCH)
        scale = _stacked(scales, scale_dtype, (pitch, 1), rows * pitch)
    else:
        # No walk over the tiles writes a pair's MX scales in whole sectors, unless both are turned.
        scale = _matrices(scales, scale_dtype, block == ((1, 32) if paired else (32, 1)))
    if dtype == FP4:
        *leading, height, width = shape
        shape = (*leading, height // 2, width) if block[1] == 1 else (*leading, height, width // 2)
    return _matrices(shape, dtype, column_major), scale


def _either(choices: Sequence[object]) -> str:
    return ", ".join([repr(choice) for choice in choices[:-1]]) + f" or {choices[-1]!r}"


def _check_device(name: str, tensor: Tensor) -> None:
    if tensor.device.type not in ("cuda", "cpu", "meta"):
        raise ArgumentError(f"{name} is on {tensor.device}; move it to a CUDA device or the CPU")


def _check_input(x: Tensor) -> None:
    check_tensor("x", x, FLOAT_DTYPES)
    _check_device("x", x)
    if x.dim() < 2:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, but needs two dimensions or more; "
            "for one row, pass x[None]"
        )


def _check_pairs(x: Tensor, block: Block) -> None:
    if block not in MX_BLOCKS:
        raise ArgumentError(f"block is {block}, but {FP4} takes (1, 32) or (32, 1)")
    name, size = ("rows", x.shape[-2]) if block[1] == 1 else ("columns", x.shape[-1])
    if size % 2:
        raise ArgumentError(
            f"x has {size} {name}, but {FP4} holds two of them in each byte; "
            "pad x to an even number"
        )


def _check_block(block: object, blocks: Sequence[Block]) -> Block:
    if not isinstance(block, (tuple, list)) or tuple(block) not in blocks:
        raise ArgumentError(f"block is {block!r}, but must be {_either(blocks)}")
    return int(block[0]), int(block[1])


def _check_scaling(scaling: object, block: Block) -> str:
    scalings = SCALINGS[SCALE_DTYPES[block]]
    if scaling is not None and scaling not in scalings:
        raise ArgumentError(f"scaling is {scaling!r}, but block {block} takes {_either(scalings)}")
    return str(scaling or scalings[0])


def _check_counts(counts: Tensor, x: Tensor) -> None:
    check_tensor("counts", counts, INDEX_DTYPES)
    if x.dim() != 3 or counts.shape != x.shape[:1]:
        raise ArgumentError(
            f"counts has shape {tuple(counts.shape)} and x has {tuple(x.shape)}, "
            "but they must be [G] and [G, M, 2H]"
        )
    if counts.device != x.device:
        raise ArgumentError(f"counts is on {counts.device}; move it to x's device, {x.device}")
    if not counts.is_contiguous():
        raise ArgumentError(f"counts has stride {counts.stride(0)}; pass counts.contiguous()")


def _check_out(name: str, out: object, results: Sequence[Result], device: torch.device) -> Tensor:
    """Returns out's data."""
    out = as_scaled(name, out)
    if out.data.device != device:
        raise ArgumentError(f"{name} is on {out.data.device}; allocate it on x's device, {device}")
    for part, tensor, result in zip(out._fields, out, results, strict=True):
        check_dtype(f"{name}'s {part}", tensor.dtype, (result.dtype,))
        if tuple(tensor.shape) != result.shape:
            raise ArgumentError(
                f"{name}'s {part} has shape {tuple(tensor.shape)}, but must have {result.shape}"
            )
        if _overlaps_itself(tensor):
            raise ArgumentError(
                f"{name}'s {part} has strides {tensor.stride()}, under which its elements share "
                "memory; pass a tensor that is not expanded"
            )
    return out.data


def _overlaps_itself(tensor: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return tensor.numel() > 0
        span += stride * (size - 1)
    return False
