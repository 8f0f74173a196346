"""`pack`, which gives a weight the form that runs fastest. Each format decides what that is."""

import math
from ctypes import byref

import torch
from torch import Tensor

from octile._native import abi, launch
from octile.dispatch import contiguous_operand
from octile.errors import ArgumentError
from octile.formats import PAIR_FORMATS, Packed, Quantized, Weight, read_weight
from octile.formats.base import Convert
from octile.ops.gemm.operands import check_k, describe_operand
from octile.ops.registry import as_pair, define
from octile.ops.tracing import needs_operator
from octile.scaled import PER_ROW

_MOST_GROWTH = 1.05  # of a weight's memory


def pack(weight: Weight) -> Packed | Quantized:
    """The form of `weight` that runs fastest, for any call that takes the weight itself.

    It changes no row by more than 1e-4 in relative L2, and takes at most 1.05 times the memory.
    It shares the weight's data, except in the MX formats.

    Call it once, at load time: for MXFP8 it waits for the GPU, to learn whether one scale a row is
    close enough. While a graph is traced or captured it doesn't, and keeps one for each 1x128.

    Args:
        weight: `(data, scale)` in any weight format, for `[N, K]` or `[E, N, K]`.
    """
    if needs_operator("weight", weight):
        return Packed(*torch.ops.octile.pack(*as_pair("weight", weight)))
    return for_caller(pack_weight(check_weight(weight)))


def reference_pack(weight: Weight) -> Packed | Quantized:
    """See `octile.pack`."""
    return for_caller(_pack(_aligned(check_weight(weight)), _convert_in_pytorch, True))


def check_weight(weight: Weight) -> Quantized:
    checked = read_weight("weight", weight)
    if checked.data.dim() > 3:
        raise ArgumentError(
            f"weight has shape {tuple(checked.data.shape)}, but must be [N, K] or [E, N, K]"
        )
    check_k("weight has", checked)
    return checked


def pack_weight(weight: Quantized, like: Quantized | None = None) -> Quantized:
    """`pack` for a checked weight, outside of any tracer.

    `like` is an earlier result for a weight of this format and shape. The result then has its
    class, shapes and types whatever the values are, and the call doesn't wait for the GPU.
    """
    weight = _aligned(weight)
    if weight.data.is_cuda:
        return _pack(weight, convert_on_gpu, not torch.cuda.is_current_stream_capturing(), like)
    return _pack(weight, _convert_in_pytorch, not weight.data.is_meta, like)


def pack_args(weight: Quantized) -> abi.PackArgs:
    *experts, rows, k = weight.shape
    args = abi.PackArgs(rows, k, math.prod(experts))
    args.weight = contiguous_operand(rows, k, weight.block[0])
    args.format = describe_operand(args.weight, weight)
    return args


def convert_on_gpu(weight: Quantized, packed: Quantized) -> Tensor:
    error = packed.scale.new_zeros((), dtype=torch.float32)
    args = pack_args(weight)
    args.keep_blocks = packed.block != PER_ROW
    args.data, args.scale = packed.data.data_ptr(), packed.scale.data_ptr()
    args.worst_error = error.data_ptr()
    args.stream = launch.current_stream(error.get_device())
    with torch.cuda.device(error.get_device()):
        abi.check(abi.library().octile_pack(byref(args), byref(abi.Operand()), byref(abi.Format())))
    return error


def _convert_in_pytorch(weight: Quantized, packed: Quantized) -> Tensor:
    return weight.convert_into(packed)


@torch.no_grad()
def _pack(
    weight: Quantized, convert: Convert, may_synchronize: bool, like: Quantized | None = None
) -> Quantized:
    weight = weight.replace(**{name: each.detach() for name, each in weight.tensors().items()})
    data, *others = (each.numel() * each.element_size() for each in weight)
    room = _MOST_GROWTH * (data + sum(others)) - data
    return weight.pack(convert, room, may_synchronize, like) if data else weight


def for_caller(packed: Quantized) -> Packed | Quantized:
    return Packed(*packed) if type(packed) in PAIR_FORMATS else packed


def _aligned(weight: Quantized) -> Quantized:
    """The weight, with a contiguous copy of its data if no kernel could read that in place."""
    data = weight.data
    *pitches, step = data.stride()
    offsets = (data.data_ptr(), *(pitch * data.element_size() for pitch in pitches))
    if step == 1 and all(offset % 16 == 0 for offset in offsets):
        return weight
    return weight.replace(data=_copy(weight).data)


def _copy(weight: Quantized) -> Quantized:
    return weight.map(lambda each: each.detach().clone(memory_format=torch.contiguous_format))


def _operator(convert: Convert, data: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    """An operator's results share no memory with its arguments, and their shapes are fixed."""
    return (*_pack(_copy(check_weight((data, scale))), convert, may_synchronize=False),)


define(
    "pack(Tensor data, Tensor scale) -> (Tensor, Tensor)",
    lambda data, scale: _operator(
        convert_on_gpu if data.is_cuda else _convert_in_pytorch, data, scale
    ),
    lambda data, scale: _operator(lambda *_: scale.new_empty(()), data, scale),
)
