"""`pack`, which gives a weight the form that runs fastest. Each format decides what that is."""

import math
from ctypes import byref

import torch
from torch import Tensor

from octile._checks import check_bool
from octile._native import abi, launch
from octile._native.memory import is_lazy
from octile.dispatch import contiguous_operand
from octile.errors import ArgumentError
from octile.formats import CLASSES, PAIR_FORMATS, Packed, Quantized, Weight, read_weight
from octile.formats.base import Convert
from octile.formats.four_bit import FourBit
from octile.ops.gemm.operands import check_k, describe_operand
from octile.ops.registry import as_pair, define
from octile.ops.tracing import needs_operator
from octile.scaled import PER_ROW

_MOST_GROWTH = 1.05  # of a weight's memory


def pack(weight: Weight, *, keep_blocks: bool = False) -> Packed | Quantized:
    """The form of `weight` that runs fastest, for any call that takes the weight itself.

    It changes no row by more than 1e-4 in relative L2, and takes at most 1.05 times the memory,
    unless a small 4-bit weight's padding takes more. Only FP8 without MX scales shares its data.

    Call it once, at load time: for MXFP8 it waits for the GPU, to learn whether one scale a row is
    close enough. While a graph is traced or captured it doesn't, and keeps one for each 1x128.

    Args:
        weight: In any weight format, for `[N, K]` or `[E, N, K]`.
        keep_blocks: MXFP8 keeps a scale for each 1x128. Then the result's shapes never depend on
            the values, so new weights can be copied into tensors that a CUDA graph holds.
    """
    check_bool("keep_blocks", keep_blocks)
    if needs_operator("weight", weight):
        return _record(weight)
    return for_caller(pack_weight(check_weight(weight), keep_blocks=keep_blocks))


def _record(weight: Weight) -> Packed | Quantized:
    if isinstance(weight, FourBit) and type(weight) not in PAIR_FORMATS:
        tensors = torch.ops.octile.pack_tensors([*weight.tensors().values()], type(weight).__name__)
        return weight.packed_class()(*tensors)
    if isinstance(weight, Quantized) and weight.is_packed:
        return for_caller(weight)
    return Packed(*torch.ops.octile.pack(*as_pair("weight", weight)))


def reference_pack(weight: Weight, *, keep_blocks: bool = False) -> Packed | Quantized:
    """See `octile.pack`."""
    return for_caller(_pack(_aligned(check_weight(weight)), _convert_in_pytorch, not keep_blocks))


def check_weight(weight: Weight) -> Quantized:
    checked = read_weight("weight", weight)
    if checked.data.dim() > 3:
        raise ArgumentError(
            f"weight has shape {tuple(checked.data.shape)}, but must be [N, K] or [E, N, K]"
        )
    check_k("weight has", checked)
    return checked


def pack_weight(
    weight: Quantized, like: Quantized | None = None, keep_blocks: bool = False
) -> Quantized:
    """`pack` for a checked weight, outside of any tracer.

    `like` is an earlier result for a weight of this format and shape. The result then has its
    class, shapes and types whatever the values are, and the call doesn't wait for the GPU.
    """
    weight = _aligned(weight)
    if weight.data.is_cuda:
        may_wait = not (keep_blocks or torch.cuda.is_current_stream_capturing())
        return _pack(weight, convert_on_gpu, may_wait, like)
    return _pack(weight, _convert_in_pytorch, not (keep_blocks or weight.data.is_meta), like)


def pack_args(weight: Quantized) -> abi.PackArgs:
    *experts, rows, k = weight.shape
    args = abi.PackArgs(rows, k, math.prod(experts))
    args.weight = contiguous_operand(rows, k, weight.block[0])
    args.format = describe_operand(args.weight, weight)
    return args


def convert_on_gpu(weight: Quantized, packed: Quantized) -> Tensor:
    if not isinstance(weight, FourBit) or _is_readable(weight):
        return _launch(weight, packed)
    for matrix, out in zip(weight.matrices(), packed.matrices(), strict=True):
        error = _launch(_copy(matrix), out)  # one expert at a time bounds the memory
    return error


def _is_readable(weight: Quantized) -> bool:
    """Whether the kernel can read a 4-bit weight in place. Zero points need the scales' strides."""
    grids = weight.grids()
    is_aligned = _is_aligned(weight.data, 4 if weight.record.needs_packing else 16)
    is_plain = not any(map(is_lazy, weight))
    return is_aligned and is_plain and grids[0].stride() == grids[-1].stride()


def _launch(weight: Quantized, packed: Quantized) -> Tensor:
    error = packed.scale.new_zeros((), dtype=torch.float32)
    args = pack_args(weight)
    args.keep_blocks = packed.block != PER_ROW
    for field, tensor in packed.tensors().items():
        if field != "global_scale":  # which is not repacked
            setattr(args, field, tensor.data_ptr())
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
    return (
        weight.pack(convert, room, may_synchronize, like)
        if data or weight.record.needs_packing
        else weight
    )


def for_caller(packed: Quantized) -> Packed | Quantized:
    return Packed(*packed) if type(packed) in PAIR_FORMATS else packed


def _aligned(weight: Quantized) -> Quantized:
    """The weight, with a contiguous copy of its data if no kernel could read that in place."""
    if isinstance(weight, FourBit) or _is_aligned(weight.data, 16):  # packing rewrites the former
        return weight
    return weight.replace(data=_copy(weight).data)


def _is_aligned(data: Tensor, multiple: int) -> bool:
    *pitches, step = data.stride()
    offsets = (data.data_ptr(), *(pitch * data.element_size() for pitch in pitches))
    return step == 1 and all(offset % multiple == 0 for offset in offsets)


def _copy(weight: Quantized) -> Quantized:
    return weight.map(lambda each: each.detach().clone(memory_format=torch.contiguous_format))


def _operator(weight: Weight, convert: Convert | None = None) -> list[Tensor]:
    """An operator's results share no memory with its arguments, and their shapes are fixed."""
    checked = check_weight(weight)
    convert = convert or (convert_on_gpu if checked.data.is_cuda else _convert_in_pytorch)
    is_rewritten = isinstance(checked, FourBit) and checked.data.numel()
    return [*_pack(checked if is_rewritten else _copy(checked), convert, may_synchronize=False)]


def _convert_nothing(weight: Quantized, packed: Quantized) -> Tensor:
    return weight.scale.new_empty(())


define(
    "pack(Tensor data, Tensor scale) -> (Tensor, Tensor)",
    lambda *pair: tuple(_operator(pair)),
    lambda *pair: tuple(_operator(pair, _convert_nothing)),
)
define(
    "pack_tensors(Tensor[] weight, str format) -> Tensor[]",
    lambda weight, format: _operator(CLASSES[format](*weight)),
    lambda weight, format: _operator(CLASSES[format](*weight), _convert_nothing),
)
