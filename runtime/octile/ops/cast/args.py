"""Turns the tensors of a checked cast into the library's argument struct."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from octile._native import abi
from octile.activation import pack_activation
from octile.ops.cast.spec import CastSpec, Op, maxima_by_block
from octile.scaled import WHOLE, scale_shape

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


def shifts(loops: Sequence[Dimension], fields: Sequence[tuple[int, Tensor]]) -> Iterator[list[int]]:
    """For each index of the dimensions that a struct has no room for, each field's offset in bytes.

    A field is its tensor's place among the strides of `loops`, and the tensor.
    """
    for index in itertools.product(*(range(size) for size, _ in loops)) if loops else ():
        pairs = list(zip(index, loops, strict=True))
        yield [
            sum(at * strides[i] for at, (_, strides) in pairs) * tensor.element_size()
            for i, tensor in fields
        ]


def cast_args(spec: CastSpec, tensors: Sequence[Tensor]) -> tuple[abi.CastArgs, list[Dimension]]:
    """The struct without its pointers, and the leading dimensions that it has no room for."""
    block, shape = spec.block, tensors[1 if spec.op == Op.SILU_MUL_QUANTIZE else 0].shape
    if spec.op == Op.NORMALIZE:
        tensors = [*tensors[:2], maxima_by_block(tensors[2], shape, block)]
    elif block[0] == WHOLE:
        # The library reads the scale of a column or a matrix as blocks' scales, with strides of 0.
        grid = spec.format(*tensors[1:]).with_block(block).with_scale_grid().scale
        block = (128, 128 if block[1] == WHOLE else 1)
        tensors = [*tensors[:2], grid.expand(scale_shape(shape, block))]
    *others, outer, batch = leading_dimensions(tensors)
    args = abi.CastArgs(ctypes.sizeof(abi.CastArgs), shape[-2], shape[-1], batch[0], outer[0])
    args.op, args.scaling = spec.op, abi.SCALING_CODES[spec.scaling]
    args.block_rows, args.block_cols = block
    args.activation = pack_activation(spec.activation)
    for i, tensor in enumerate(tensors):
        strides = (*tensor.stride()[-2:], batch[1][i], outer[1][i])
        setattr(
            args, TENSOR_FIELDS[i], abi.CastTensor(None, *strides, abi.dtype_code(tensor.dtype))
        )
    return args, others
