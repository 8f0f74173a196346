"""Turns the tensors of a checked cast into the library's argument struct."""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from octile._cast.spec import CastSpec, Op, maxima_by_block
from octile._native import abi
from octile.activation import pack_activation

TENSOR_FIELDS = ("x", "data", "scale", "second_data", "second_scale")

# A leading dimension: its size, and its stride in each tensor.
Dimension = tuple[int, list[int]]


def leading_dimensions(tensors: Sequence[Tensor]) -> list[Dimension]:
    """Two or more, merged where every tensor allows it. The library takes the last two."""
    merged: list[Dimension] = []
    for axis, size in enumerate(tensors[0].shape[:-2]):
        strides = [tensor.stride(axis) for tensor in tensors]
        if merged and merged[-1][1] == [size * stride for stride in strides]:
            merged[-1] = (merged[-1][0] * size, strides)
        elif size != 1:
            merged.append((size, strides))
    return [(1, [0] * len(tensors))] * (2 - len(merged)) + merged


def cast_args(spec: CastSpec, tensors: Sequence[Tensor]) -> tuple[abi.CastArgs, list[Dimension]]:
    """The struct without its pointers, and the leading dimensions that it has no room for."""
    shape = tensors[1].shape
    if spec.op == Op.NORMALIZE:
        tensors = [*tensors[:2], maxima_by_block(tensors[2], shape, spec.block)]
    *others, outer, batch = leading_dimensions(tensors)
    args = abi.CastArgs(ctypes.sizeof(abi.CastArgs), shape[-2], shape[-1], batch[0], outer[0])
    args.op, args.scaling = spec.op, abi.SCALING_CODES[spec.scaling]
    args.block_rows, args.block_cols = spec.block
    args.activation = pack_activation(spec.activation)
    for i, tensor in enumerate(tensors):
        strides = (*tensor.stride()[-2:], batch[1][i], outer[1][i])
        setattr(
            args, TENSOR_FIELDS[i], abi.CastTensor(None, *strides, abi.dtype_code(tensor.dtype))
        )
    return args, others
