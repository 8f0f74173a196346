"""What the kernels need of an operand, and how the library is told its format and its strides."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile._native.memory import is_unit_stride, pitches
from octile.errors import ArgumentError
from octile.formats import Quantized
from octile.scaled import PER_ROW, PER_TENSOR, WHOLE, check_devices

ROWS = slice(-2, -1)
LEADING = slice(0, -2)
LEADING_AND_ROWS = slice(0, -1)
NO_DIMS = slice(0, 0)


def check_k(subject: str, weight: Quantized) -> None:
    """Each row must start on a multiple of 16 bytes."""
    if (k := weight.shape[-1]) % weight.k_multiple:
        raise ArgumentError(
            f"{subject} K = {k}, which must be a multiple of {weight.k_multiple}; "
            "pad with zeros before quantizing"
        )


def check_memory(
    first: str, inputs: dict[str, Tensor], operands: dict[str, Quantized], out: Tensor | None
) -> None:
    """Raises unless all tensors are on one usable device, and a kernel can read the `operands`."""
    check_devices(first, {**inputs, "out": out})
    if (device := next(iter(inputs.values())).device).type not in ("cuda", "cpu"):
        raise ArgumentError(f"{first} is on {device}; move the tensors to a CUDA device or the CPU")
    for name, operand in operands.items():
        if operand.is_packed:
            _check_as_packed(name, operand)
        if operand.is_packed or not operand.record.needs_packing:  # else no kernel reads it
            _check_data(name, operand.data)


def _check_as_packed(name: str, operand: Quantized) -> None:
    """The library is told one set of strides for the scales and the zero points."""
    strides = [_steps(grid, slice(None)) for grid in operand.grids()]
    if strides[0] != strides[-1] or not is_unit_stride(
        getattr(operand, "row_exponent", operand.data)
    ):
        raise ArgumentError(
            f"{name}'s tensors don't have the strides that octile.pack gave them; "
            "make each of them contiguous"
        )


def _check_data(name: str, data: Tensor) -> None:
    if data.numel() == 0:
        return
    if not is_unit_stride(data):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but must be contiguous along K, its last "
            "dimension; cast it in that layout or call .contiguous()"
        )
    if any(pitch % 16 for pitch in pitches(data)):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but all except the last must be "
            "multiples of 16 bytes; call .contiguous()"
        )
    if data.data_ptr() % 16:
        raise ArgumentError(
            f"{name}'s data starts {data.data_ptr() % 16} bytes past a 16-byte aligned address; "
            "slice it at a multiple of 16 columns or call .clone()"
        )


def by_field(name: str, operand: Quantized) -> dict[str, Tensor]:
    """Its tensors by their paths in the library's struct, such as "b.scale"."""
    return {f"{name}.{part}": tensor for part, tensor in operand.tensors().items()}


def for_messages(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    return {field.replace(".", "'s "): tensor for field, tensor in fields.items()}


def _steps(tensor: Tensor, dims: slice) -> Sequence[tuple[int, int]]:
    """(size, stride) of those of `dims` whose stride matters."""
    pairs = zip(tensor.shape[dims], tensor.stride()[dims], strict=True)
    return [pair for pair in pairs if pair[0] > 1] if tensor.numel() else []


def merges(tensor: Tensor, dims: slice) -> bool:
    """Whether `dims` could be flattened into one dimension without a copy."""
    pairs = itertools.pairwise(_steps(tensor, dims))
    return all(outer == size * inner for (_, outer), (size, inner) in pairs)


def has_even_rows(tensor: Tensor) -> bool:
    """Whether it is a matrix with one row stride, once its leading dimensions are flattened."""
    return is_unit_stride(tensor) and merges(tensor, LEADING_AND_ROWS)


def aligned_rows(x: Tensor) -> Tensor:
    """`x`, or a copy of it if its rows don't all start on 16 bytes, one stride apart."""
    row_bytes = x.shape[-1] * x.element_size()
    aligned = x.data_ptr() % 16 == 0 and all(p % 16 == 0 and p >= row_bytes for p in pitches(x))
    if x.numel() == 0 or (aligned and has_even_rows(x)):
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def set_strides(target: abi.Operand | abi.Output, tensor: Tensor, **fields: slice) -> None:
    """Strides that don't matter are left as they are, since PyTorch's may be anything."""
    for name, dims in fields.items():
        if steps := _steps(tensor, dims):
            setattr(target, name, steps[-1][1])


def describe_operand(
    target: abi.Operand,
    operand: Quantized,
    rows: slice = ROWS,
    batches: slice = LEADING,
    by_row: bool = False,
) -> abi.Format:
    """Fills a `target` that holds the default strides. `by_row` asks for blocks one row high."""
    data, block, (scale, block_stride) = operand.data, operand.block, operand.kernel_scale()
    for field, tensor in operand.tensors().items():
        setattr(target, field, tensor.data_ptr())
    record = operand.record
    target.dtype = abi.dtype_code(data.dtype if operand.bits == 8 else record.dtype)
    target.block_rows = max(block[0], 1)
    if operand.bits == 4:
        _describe_4_bits(target, operand, scale)
    elif block[1] == WHOLE:
        target.scale_row_stride, target.scale_k_stride = int(block == PER_ROW), 0
    for field, dims in (("row_stride", rows), ("batch_stride", batches)):
        if steps := _steps(data, dims):
            setattr(target, field, steps[-1][1] * data.element_size())
    set_strides(
        target,
        scale,
        scale_row_stride=rows,
        scale_k_stride=slice(-1, None),
        scale_batch_stride=batches,
    )
    if block == PER_TENSOR and target.scale_row_stride == 0 and not by_row:
        target.block_rows = 128
    scale_type = abi.SCALE_TYPE_CODES[abi.dtype_name(scale.dtype)]
    group = block[1] if block[1] in record.groups else record.block_cols
    return abi.Format(scale_type, group, block_stride)


def _describe_4_bits(target: abi.Operand, weight: Quantized, scale: Tensor) -> None:
    """The further tensors' strides, and defaults for dimensions of size 1."""
    rows, items = weight.data.shape[-2:]
    target.row_stride = items * weight.data.element_size()
    target.scale_row_stride, target.scale_k_stride = scale.shape[-1], 1
    if target.batch_stride:
        target.batch_stride = rows * target.row_stride
        target.scale_batch_stride = math.prod(weight.scale.shape[weight.data.dim() - 2 :])
    tensors = weight.tensors()
    if (exponents := tensors.get("row_exponent")) is not None:
        set_strides(target, exponents[..., None], row_exponent_batch_stride=LEADING)
    if (global_scale := tensors.get("global_scale")) is not None:
        grid = global_scale.expand(*weight.data.shape[:-1], 1)
        set_strides(target, grid, global_scale_row_stride=ROWS, global_scale_batch_stride=LEADING)
