"""Runs a checked cast through the library, with everything but the pointers worked out once."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import Structure, c_int32, c_int64, c_void_p

from torch import Tensor

from octile._cast.spec import CastSpec, Op, maxima_by_block
from octile._native import abi
from octile._native import launch as _launch

SCALING_CODES = {None: 0, "amax": 1, "pow2": 2, "rceil": 3, "floor": 4, "ceil": 5, "even": 6}
TENSOR_FIELDS = ("x", "data", "scale", "second_data", "second_scale")


class CastTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        *abi.fields(c_int64, "row_stride col_stride batch_stride outer_stride"),
        *abi.fields(c_int32, "dtype reserved"),
    )


class CastArgs(Structure):
    _fields_ = (
        *abi.fields(c_int64, "size rows cols batch outer"),
        *abi.fields(c_int32, "op scaling block_rows block_cols"),
        *abi.fields(CastTensor, " ".join(TENSOR_FIELDS)),
        *abi.fields(c_void_p, "counts stream"),
    )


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


def cast_args(spec: CastSpec, tensors: Sequence[Tensor]) -> tuple[CastArgs, list[Dimension]]:
    """The struct without its pointers, and the leading dimensions that it has no room for."""
    shape = tensors[1].shape
    if spec.op == Op.NORMALIZE:
        tensors = [*tensors[:2], maxima_by_block(tensors[2], shape, spec.block)]
    *others, outer, batch = leading_dimensions(tensors)
    args = CastArgs(ctypes.sizeof(CastArgs), shape[-2], shape[-1], batch[0], outer[0])
    args.op, args.scaling = spec.op, SCALING_CODES[spec.scaling]
    args.block_rows, args.block_cols = spec.block
    for i, tensor in enumerate(tensors):
        strides = (*tensor.stride()[-2:], batch[1][i], outer[1][i])
        setattr(args, TENSOR_FIELDS[i], CastTensor(None, *strides, abi.dtype_code(tensor.dtype)))
    return args, others


class CastLauncher:
    """Launches one kind of call on tensors laid out like `tensors`, in TENSOR_FIELDS' order."""

    def __init__(self, spec: CastSpec, tensors: Sequence[Tensor]) -> None:
        self.allocate = spec.allocate
        self._device = spec.device.index
        self._function = abi.library().octile_cast
        args, self._others = cast_args(spec, tensors)
        if not tensors[1].numel():
            args.batch, self._others = 0, []
        pointers = [f"{name}.data" for name in TENSOR_FIELDS[: len(tensors)]]
        self._fill = abi.Template(args, [*pointers, "counts", "stream"]).fill

    def __call__(self, tensors: Sequence[Tensor], counts: Tensor | None = None) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        rest = (0 if counts is None else counts.data_ptr(), _launch.current_stream(self._device))
        if not self._others:
            _launch.call(self._device, self._function, self._fill((*addresses, *rest)))
            return
        for index in itertools.product(*(range(size) for size, _ in self._others)):
            moved = addresses.copy()
            for position, (_, strides) in zip(index, self._others, strict=True):
                for i, tensor in enumerate(tensors):
                    moved[i] += position * strides[i] * tensor.element_size()
            _launch.call(self._device, self._function, self._fill((*moved, *rest)))
