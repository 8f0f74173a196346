"""Turns a layer's tensors into GEMM operands."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

import octile
from octile.errors import ArgumentError
from octile.formats import CLASSES, Quantized, from_stored
from octile.ops.pack import pack_weight
from octile.ops.registry import define
from octile.ops.tracing import PLAIN_TYPES, check_local, is_tracing
from octile.options import Options
from octile.scaled import FLOAT_DTYPES, Scaled, ceil_div, check_tensor, round_up, scale_shape

K_MULTIPLE = 16


def typed(weight: Sequence[Tensor], layout: str | None) -> Quantized:
    """A weight from an operator's arguments: its tensors, and its class's name unless a pair."""
    return CLASSES[layout].from_bytes(*weight) if layout else from_stored("weight", *weight)


def runnable(weight: Sequence[Tensor], layout: str | None) -> Quantized:
    """`typed`, packed for this one call if it is a layer's 4-bit weight that isn't packed yet.

    FSDP2 and offloading deliver those. Packing costs far less than that delivery did.
    """
    given = typed(weight, layout)
    return pack_weight(given) if layout and given.bits == 4 and not given.is_packed else given


def without_promise(options: Options | None) -> Options | None:
    """For a weight that the launch just before has packed, which is not constant."""
    return options and dataclasses.replace(options, constant_b=False)


def features_of(data: Tensor, layout: str | None) -> int:
    """K. In a pair, anything but FP8 holds two FP4 values in a byte."""
    if layout:
        return CLASSES[layout].columns_of(data)
    return data.shape[-1] * (1 if data.dtype == torch.float8_e4m3fn else 2)


def transposes_exactly(weight: Sequence[Tensor]) -> bool:
    """Whether it is FP8 in 128x128 blocks, the only weight whose transpose is a weight too."""
    data, scale = weight[:2]
    is_fp8 = data.dtype == torch.float8_e4m3fn and scale.is_floating_point() and len(weight) == 2
    return is_fp8 and scale.shape == scale_shape(data.shape, (128, 128))


def as_matrix(x: Tensor, weight: Tensor, in_features: int) -> Tensor:
    """A layer's input, with one token a row."""
    check_input(x, weight, in_features)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def check_input(x: Tensor, weight: Tensor, in_features: int) -> None:
    check_tensor("x", x, FLOAT_DTYPES)
    check_local("x", x)
    if x.device != weight.device:
        raise ArgumentError(
            f"x is on {x.device} but the weight is on {weight.device}; move them to one device"
            + (", and load the weight first" if weight.is_meta else "")
        )
    check_features(x, in_features)


def check_features(x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, but must end in the layer's {in_features} in_features"
        )


def result_dtype(x: Tensor) -> torch.dtype:
    """What `torch.nn.Linear` would return: autocast's type where that is on, else x's."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def cast(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    """The data and scale of `x`, if `plain`, then of `x.T` if `transposed`, from one read.

    Each operand's K is padded with zeros to the GEMM's multiple, which adds no block. With 1x128
    blocks, the scale of `x.T` is flat, for `sum_over_tokens`: as a matrix it would have one column
    up to 128 tokens, and PyTorch compiles a separate graph for a dimension of size 1.
    """
    # One operator, so that no graph depends on whether there is padding.
    if is_tracing() or type(x) not in PLAIN_TYPES:
        tensors: list[Tensor] = torch.ops.octile.cast_operands(x, block_rows, plain, transposed)
        return tensors
    return _cast(x, block_rows, plain, transposed)


def _cast(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    tensors = _allocate(x, block_rows, plain, transposed)
    block, (rows, columns) = (block_rows, 128), x.shape
    if plain and transposed:
        out = _unpadded(*tensors[:2], k=columns), _unpadded(*tensors[2:], k=rows).T
        octile.quantize_both(x, block, out=out)
    elif plain:
        octile.quantize(x, block, out=_unpadded(*tensors, k=columns))
    elif transposed:
        octile.quantize(x, (128, block_rows), out=_unpadded(*tensors, k=rows).T)
    return tensors


def sum_over_tokens(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """The product of two transposed casts with 1x128 blocks."""
    if is_tracing():
        product: Tensor = torch.ops.octile.sum_over_tokens(a, a_scale, b, b_scale, dtype)
        return product
    return octile.gemm(_operand(a, a_scale), _operand(b, b_scale), out_dtype=dtype)


def _allocate(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    tensors = []
    for is_transposed in [False] * plain + [True] * transposed:
        rows, k = x.shape[::-1] if is_transposed else x.shape
        tensors.append(x.new_empty((rows, round_up(k, K_MULTIPLE)), dtype=torch.float8_e4m3fn))
        shape = (ceil_div(rows, block_rows), ceil_div(k, 128))
        if block_rows > 1:
            tensors.append(x.new_empty(shape, dtype=torch.float32))
        elif is_transposed:
            tensors.append(x.new_empty(shape[0] * shape[1], dtype=torch.float32))
        else:  # the layout that the GEMM loads fastest
            tensors.append(x.new_empty_strided(shape, (1, round_up(rows, 4)), dtype=torch.float32))
    return tensors


def _operand(data: Tensor, scale: Tensor) -> Scaled:
    if scale.dim() == 1:
        scale = scale.view(ceil_div(data.shape[1], 128), data.shape[0]).T
    return Scaled(data, scale)


def _unpadded(*operand: Tensor, k: int) -> Scaled:
    """Zeroes an operand's padding, and returns the rest."""
    data, scale = _operand(*operand)
    if data.shape[1] > k:
        data[:, k:].zero_()
        data = data[:, :k]
    return Scaled(data, scale)


define(
    "cast_operands(Tensor x, int block_rows, bool plain, bool transposed) -> Tensor[]",
    _cast,
    _allocate,
)
define(
    "sum_over_tokens(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, ScalarType dtype)"
    " -> Tensor",
    sum_over_tokens,
    lambda a, a_scale, b, b_scale, dtype: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
)
