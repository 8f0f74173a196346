"""Turns a layer's tensors into GEMM operands."""

import math

import torch
from torch import Tensor

import octile
from octile._traced.registry import define, is_tracing
from octile.errors import ArgumentError
from octile.scaled import FLOAT_DTYPES, Scaled, ceil_div, check_tensor, round_up

K_MULTIPLE = 16


def as_matrix(x: Tensor, in_features: int) -> Tensor:
    """A layer's input, with one token a row."""
    check_tensor("x", x, FLOAT_DTYPES)
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, but must end in the layer's {in_features} in_features"
        )
    return x.reshape(math.prod(x.shape[:-1]), in_features)


def result_dtype(x: Tensor) -> torch.dtype:
    """What `torch.nn.Linear` would return: autocast's type where that is on, else x's."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def cast(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    """The data and scale of `x`, then of `x.T`, as far as asked for, from one read of `x`.

    Each operand's K is padded with zeros to the GEMM's multiple, which adds no block.
    """
    if is_tracing():  # one operator, so that no graph depends on whether there is padding
        tensors: list[Tensor] = torch.ops.octile.cast_operands(x, block_rows, plain, transposed)
        return tensors
    tensors = _allocate(x, block_rows, plain, transposed)
    block = (block_rows, 128)
    if plain and transposed:
        out = _unpadded(tensors[:2], x.shape[1]), _unpadded(tensors[2:], x.shape[0]).T
        octile.quantize_both(x, block, out=out)
    elif plain:
        octile.quantize(x, block, out=_unpadded(tensors, x.shape[1]))
    elif transposed:
        octile.quantize(x, (128, block_rows), out=_unpadded(tensors, x.shape[0]).T)
    return tensors


def _allocate(x: Tensor, block_rows: int, plain: bool, transposed: bool) -> list[Tensor]:
    tensors = []
    for rows, k in [x.shape] * plain + [x.shape[::-1]] * transposed:
        shape = (ceil_div(rows, block_rows), ceil_div(k, 128))
        # The layouts that the GEMM loads fastest.
        strides = (1, round_up(rows, 4)) if block_rows == 1 else (shape[1], 1)
        tensors.append(x.new_empty((rows, round_up(k, K_MULTIPLE)), dtype=torch.float8_e4m3fn))
        tensors.append(x.new_empty_strided(shape, strides, dtype=torch.float32))
    return tensors


def _unpadded(operand: list[Tensor], k: int) -> Scaled:
    """Zeroes an operand's padding, and returns the rest."""
    data, scale = operand
    if data.shape[1] == k:
        return Scaled(data, scale)
    data[:, k:].zero_()
    return Scaled(data[:, :k], scale)


define(
    "cast_operands(Tensor x, int block_rows, bool plain, bool transposed) -> Tensor[]",
    cast,
    _allocate,
)
