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
from octile._native.memory import overlaps_itself
from octile.activation import SILU, Activation, check_activation
from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats import FORMATS, Quantized, candidates, read
from octile.formats.fp8 import BlockFp8
from octile.scaled import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    PER_ROW,
    Block,
    ceil_div,
    check_devices,
    check_dtype,
    check_shaped,
    check_tensor,
    round_up,
    scale_shape,
)
from octile_gen.catalog.codes import CAST_OPS

# The format of each cast, by its block and the type of its data.
_CASTS = {
    (block, dtype): kind
    for kind in FORMATS.values()
    for block in kind.cast_blocks
    for dtype in kind.dtypes["data"]
}
SCALE_DTYPES = {block: kind.dtypes["scale"][0] for (block, _), kind in _CASTS.items()}
_DATA_DTYPES = tuple(dict.fromkeys(dtype for _, dtype in _CASTS))
_FIXED_BLOCKS = tuple(block for block in SCALE_DTYPES if block != PER_ROW)
NORMALIZE_SIZES = (16, 32, 64, 128)
# `quantize_both` takes a quarter longer if its columns don't start on a multiple of 16 bytes.
_DATA_PITCH = 16
# The GEMM fetches a K block's scales in one copy if they start on a multiple of 16 bytes.
_SCALE_PITCH = 4


class Op(IntEnum):
    """octile_cast_op."""

    QUANTIZE = CAST_OPS.index("quantize")
    QUANTIZE_BOTH = CAST_OPS.index("quantize_both")
    SILU_MUL_QUANTIZE = CAST_OPS.index("silu_mul_quantize")
    DEQUANTIZE = CAST_OPS.index("dequantize")
    NORMALIZE = CAST_OPS.index("normalize")


class Result(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class CastSpec(NamedTuple):
    """A checked call.

    Attributes:
        inputs: The tensors that it reads, by their fields in the library's struct.
        results: The layouts of each cast's data and scale, or of the dequantized tensor.
        out: The caller's tensors for those, if any.
        eps: Of the RMS norm, if one comes before the cast.
    """

    op: Op
    inputs: dict[str, Tensor]
    results: Sequence[Result]
    block: Block
    out: Sequence[Tensor] = ()
    scaling: str | None = None
    format: type[Quantized] = BlockFp8
    activation: Activation = SILU
    eps: float | None = None

    def outputs(self) -> Sequence[Tensor]:
        """The caller's tensors, or else new ones."""
        device = next(iter(self.inputs.values())).device
        return self.out or [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in self.results
        ]


def quantize(
    x: Tensor, out: object, block: Block, dtype: torch.dtype, scaling: object, column_major: object
) -> CastSpec:
    _check_input(x)
    block = _check_block(block, (*_FIXED_BLOCKS, PER_ROW))
    check_dtype("dtype", dtype, _DATA_DTYPES)
    kind = _format_of_cast(x, block, dtype)
    if block == PER_ROW and x.shape[-1] == 0:
        raise ArgumentError(f"x has shape {tuple(x.shape)}, but a row needs a value to get a scale")
    if column_major is not None and not isinstance(column_major, bool):
        raise ArgumentTypeError(f"column_major is {column_major!r}; pass True, False or None")
    by_columns = block[1] == 1 if column_major is None else column_major
    results = _scaled(x.shape, block, dtype, by_columns)
    given = [] if out is None else _check_out("out", out, results, x.device)
    if given and column_major is not None:
        data, along = given[0], -2 if column_major else -1
        if data.shape[along] > 1 and data.stride(along) != 1:
            raise ArgumentError(
                f"column_major is {column_major}, but out's data has strides {data.stride()}; "
                "leave column_major out, since out decides the layout"
            )
    scaling = _check_scaling(scaling, block, kind)
    return CastSpec(Op.QUANTIZE, {"x": x}, results, block, given, scaling, kind)


def quantize_both(
    x: Tensor, out: object, block: Block, dtype: torch.dtype, scaling: object
) -> CastSpec:
    _check_input(x)
    block = _check_block(block, _FIXED_BLOCKS)
    check_dtype("dtype", dtype, FP8_DTYPES)
    first = _scaled(x.shape, block, dtype, column_major=False, paired=True)
    second = _scaled(x.shape, (block[1], block[0]), dtype, column_major=True, paired=True)
    given = []
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise ArgumentTypeError("out must be two pairs (data, scale), one for each cast")
        given += _check_out("out[0]", out[0], first, x.device)
        given += _check_out("out[1]", out[1], second, x.device)
    kind = _CASTS[block, dtype]
    scaling = _check_scaling(scaling, block, kind)
    return CastSpec(Op.QUANTIZE_BOTH, {"x": x}, first + second, block, given, scaling, kind)


def silu_mul_quantize(
    x: Tensor, out: object, scaling: object, activation: object, counts: Tensor | None = None
) -> CastSpec:
    _check_input(x)
    checked = check_activation(activation)
    if x.shape[-1] % checked.parts:
        raise ArgumentError(
            f"x has {x.shape[-1]} columns, but needs an even number: the gate's, then as many of up"
        )
    inputs = {"x": x}
    if counts is not None:
        _check_counts(counts, x)
        inputs["counts"] = counts
    op, block, shape = Op.SILU_MUL_QUANTIZE, (1, 128), (*x.shape[:-1], x.shape[-1] // checked.parts)
    results = _scaled(shape, block, torch.float8_e4m3fn, column_major=False)
    given = [] if out is None else _check_out("out", out, results, x.device)
    scaling = _check_scaling(scaling, block, BlockFp8)
    return CastSpec(op, inputs, results, block, given, scaling, activation=checked)


def rms_norm_quantize(
    x: Tensor,
    out: object,
    eps: float,
    scaling: object,
    weight: Tensor,
    residual: Tensor | None = None,
) -> CastSpec:
    spec = quantize(x, out, (1, 128), torch.float8_e4m3fn, scaling, None)
    check_float("eps", eps, 0, torch.finfo(torch.float32).max, "; pass the model's, such as 1e-6")
    check_shaped("weight", weight, FLOAT_DTYPES, x.shape[-1:], "one value for each column of x")
    inputs = {"x": x, "weight": weight}
    if residual is not None:
        check_shaped("residual", residual, FLOAT_DTYPES, x.shape, "that of x")
        _check_not_expanded("residual", residual)
        inputs["residual"] = residual
    check_devices("x", inputs)
    return spec._replace(inputs=inputs, eps=eps)


def dequantize(operand: object, dtype: torch.dtype) -> CastSpec:
    q = read("q", operand)
    _check_device("q", q.data)
    check_dtype("dtype", dtype, FLOAT_DTYPES)
    by_columns = q.data.stride(-1) != 1 and q.data.stride(-2) == 1
    result = _matrices(q.shape, dtype, by_columns)
    return CastSpec(Op.DEQUANTIZE, q.tensors(), (result,), q.block, format=type(q))


def normalize(x: Tensor, out: None, block_size: int, dim: int) -> CastSpec:
    """scale_dim0 or scale_dim1, which take no `out`."""
    _check_input(x)
    if not isinstance(block_size, int) or block_size not in NORMALIZE_SIZES:
        raise ArgumentError(f"block_size is {block_size!r}, but must be {_either(NORMALIZE_SIZES)}")
    block = (block_size, 1) if dim else (1, block_size)
    count = ceil_div(x.shape[-2], block[0]) * ceil_div(x.shape[-1], block[1])
    data = _matrices(x.shape, x.dtype, column_major=bool(dim))
    maxima = _matrices((*x.shape[:-2], count, 1), x.dtype, column_major=False)
    return CastSpec(Op.NORMALIZE, {"x": x}, (data, maxima), block)


def maxima_by_block(maxima: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """The flat maxima of `normalize`, viewed in the shape of scales."""
    *leading, rows, columns = scale_shape(shape, block)
    if block[0] == 1:
        return maxima.view(*leading, rows, columns)
    return maxima.view(*leading, columns, rows).mT


def _matrices(
    shape: Sequence[int], dtype: torch.dtype, column_major: bool, multiple: int = 1
) -> Result:
    """Each column of a column-major matrix is padded to a `multiple` of elements."""
    rows, columns = shape[-2:]
    if not column_major:
        return _stacked(shape, dtype, (columns, 1), rows * columns)
    pitch = rows if multiple == 1 or rows == 1 else round_up(rows, multiple)
    return _stacked(shape, dtype, (1, pitch), pitch * columns)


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
        # quantize_both writes whole memory sectors only if both casts' MX scales are transposed.
        scale = _matrices(scales, scale_dtype, block == ((1, 32) if paired else (32, 1)))
    data_shape = _CASTS[block, dtype].data_shape(shape, block)
    return _matrices(data_shape, dtype, column_major, _DATA_PITCH), scale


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


def _format_of_cast(x: Tensor, block: Block, dtype: torch.dtype) -> type[Quantized]:
    if (block, dtype) not in _CASTS:
        blocks = [each for each, its_dtype in _CASTS if its_dtype == dtype]
        raise ArgumentError(f"block is {block}, but {dtype} takes {_either(blocks)}")
    kind = _CASTS[block, dtype]
    name, size = ("rows", x.shape[-2]) if block[1] == 1 else ("columns", x.shape[-1])
    if (together := kind.values_per_item()) > 1 and size % together:
        raise ArgumentError(
            f"x has {size} {name}, but {dtype} holds {together} of them in each item; "
            f"pad x to a multiple of {together}"
        )
    return kind


def _check_block(block: object, blocks: Sequence[Block]) -> Block:
    if not isinstance(block, (tuple, list)) or tuple(block) not in blocks:
        raise ArgumentError(f"block is {block!r}, but must be {_either(blocks)}")
    return int(block[0]), int(block[1])


def _check_scaling(scaling: object, block: Block, kind: type[Quantized]) -> str:
    scalings = kind.scalings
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


def _check_out(
    name: str, out: object, results: Sequence[Result], device: torch.device
) -> list[Tensor]:
    """Returns out's data and scale."""
    given = candidates(name, out)[0]
    if (its := given.data.device) != device:
        raise ArgumentError(f"{name} is on {its}; allocate it on x's device, {device}")
    for (part, tensor), result in zip(given.tensors().items(), results, strict=True):
        check_dtype(f"{name}'s {part}", tensor.dtype, (result.dtype,))
        if tuple(tensor.shape) != result.shape:
            raise ArgumentError(
                f"{name}'s {part} has shape {tuple(tensor.shape)}, but must have {result.shape}"
            )
        _check_not_expanded(f"{name}'s {part}", tensor)
    return [*given]


def _check_not_expanded(name: str, written: Tensor) -> None:
    if overlaps_itself(written):
        raise ArgumentError(
            f"{name} has strides {written.stride()}, under which its elements share memory; "
            "pass a tensor that is not expanded"
        )
