"""The launches that convert a checked weight: from packed 4 bits, and to its transpose."""

import math

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch
from octile.formats import Quantized
from octile.ops.gemm.operands import LEADING, ROWS, by_field, describe_operand, set_strides
from octile.scaled import round_up


def can_dequantize_packed(packed: Quantized) -> bool:
    """Whether the kernel can read it: as `octile.pack` gave it, or sliced by experts."""
    is_aligned = packed.data.data_ptr() % 16 == packed.scale.data_ptr() % 16 == 0
    is_whole = all(each.is_contiguous() for each in packed.tensors().values())
    return is_aligned and is_whole and packed.data.dim() <= 3 and packed.data.numel() > 0


def prepare_dequantize_packed(packed: Quantized, dtype: torch.dtype) -> Launch:
    *leading, rows, k = packed.shape
    args = abi.DequantizePackedArgs(rows, k, math.prod(leading), out_dtype=abi.dtype_code(dtype))
    args.format = describe_operand(args.weight, packed)
    inputs, out = by_field("weight", packed), packed.data.new_empty(packed.shape, dtype=dtype)
    function = abi.library().octile_dequantize_packed
    return Launch(function, args, inputs, {"out": out}, allocates=True)


def empty_transpose(data: Tensor) -> Tensor:
    """Its rows are padded to the multiple that a GEMM needs of K."""
    return data.new_empty((*data.shape[:-2], data.shape[-1], round_up(data.shape[-2], 16)))


def prepare_transpose(data: Tensor, out: Tensor) -> Launch:
    """For the FP8 data of a GEMM's `b`, and its `empty_transpose`. The padding gets zeros."""
    args = abi.TransposeArgs(*data.shape[-2:], math.prod(data.shape[:-2]))
    set_strides(args, data, row_stride=ROWS, batch_stride=LEADING)
    function = abi.library().octile_transpose
    return Launch(function, args, {"data": data}, {"out": out}, allocates=True)
