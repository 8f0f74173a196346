"""Quantized data with its scales, and the format that their shapes and types imply."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile._packed_mxfp4 import unpack_data, unpack_scales
from octile.errors import ArgumentError, ArgumentTypeError

Block = tuple[int, int]
Operand = tuple[Tensor, Tensor]

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, E8M0)

WHOLE = -1  # as a block's side: all of that dimension
PER_ROW, PER_COLUMN, PER_TENSOR = (1, WHOLE), (WHOLE, 1), (WHOLE, WHOLE)
MX_BLOCKS = ((1, 32), (32, 1), (32, 32))
_FP4_BLOCKS = ((1, 32), (32, 1))
_ALL_BLOCKS = ((1, 128), (128, 1), (128, 128), *MX_BLOCKS, PER_ROW, PER_COLUMN, PER_TENSOR)
_BLOCK_NAMES = {
    PER_ROW: "one scale a row",
    PER_COLUMN: "one scale a column",
    PER_TENSOR: "one scale a matrix",
}
# The blocks that the casts give each scale dtype.
BLOCKS: dict[torch.dtype, tuple[Block, ...]] = {
    torch.float32: ((1, 128), (128, 1), (128, 128)),
    torch.float8_e8m0fnu: ((1, 32), (32, 1)),
}


class Scaled(NamedTuple):
    """FP8 or FP4 `data [..., R, C]` and one `scale` per block, which multiplies it."""

    data: Tensor
    scale: Tensor

    @property
    def T(self) -> "Scaled":
        """Both tensors with their last two dimensions swapped, without a copy."""
        per_tensor = self.scale.dim() < self.data.dim()
        return Scaled(self.data.mT, self.scale if per_tensor else self.scale.mT)


torch.serialization.add_safe_globals([Scaled])  # or torch.load refuses a saved one


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of the scales for values of `shape`."""
    rows = 1 if block[0] == WHOLE else ceil_div(shape[-2], block[0])
    columns = 1 if block[1] == WHOLE else ceil_div(shape[-1], block[1])
    return (*shape[:-2], rows, columns)


def value_shape(data: Tensor, block: Block = (1, 32)) -> tuple[int, ...]:
    """The shape of the values in `data`. FP4 holds two in each byte, along its blocks."""
    *leading, rows, columns = data.shape
    if data.dtype != FP4:
        return (*leading, rows, columns)
    return (*leading, 2 * rows, columns) if block[1] == 1 else (*leading, rows, 2 * columns)


def packed_scale_shape(data: Tensor) -> tuple[int, ...]:
    """Of packed MXFP4: four bytes for each 128 columns, for row after row."""
    *leading, rows, k = value_shape(data)
    return (*leading, ceil_div(k, 128), round_up(rows, 4), 4)


def has_packed_scales(operand: Operand) -> bool:
    """Only MXFP4 is packed into a layout of its own. Operators see it as two plain tensors."""
    data, scale = operand
    return data.dtype == FP4 and tuple(scale.shape) == packed_scale_shape(data)


def unpack(operand: Operand) -> Scaled:
    """`operand` in a published format. Only packed MXFP4 takes a copy."""
    data, scale = operand
    if not has_packed_scales(operand):
        return Scaled(data, scale)
    rows, blocks = scale_shape(value_shape(data), (1, 32))[-2:]
    by_row = unpack_scales(scale.view(torch.uint8))[..., :rows, :blocks]
    return Scaled(unpack_data(data.view(torch.uint8)).view(FP4), by_row.view(E8M0))


def check_tensor(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> None:
    """Raises unless `tensor` is a strided tensor of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ArgumentTypeError(f"{name} has layout {tensor.layout}; pass a dense tensor")
    check_dtype(name, tensor.dtype, dtypes)


def check_dtype(name: str, dtype: object, dtypes: Sequence[torch.dtype]) -> None:
    if dtype not in dtypes:
        allowed = " or ".join([str(allowed) for allowed in dtypes])
        raise ArgumentTypeError(f"{name} is {dtype!r}, but must be {allowed}")


def check_devices(first: str, tensors: Mapping[str, Tensor | None]) -> None:
    """Raises unless all are on the device of the first, which the message calls `first`."""
    devices = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, device in devices[1:]:
        if device != devices[0][1]:
            raise ArgumentError(
                f"{name} is on {device} but {first} is on {devices[0][1]}; move them to one device"
            )


def as_scaled(name: str, operand: object) -> Scaled:
    """Checks that `operand` is a pair of quantized data and scales, on one device."""
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise ArgumentTypeError(
            f"{name} must be a pair (data, scale), such as octile.quantize returns, "
            f"not {type(operand).__name__}"
        )
    data, scale = operand
    for part, tensor, dtypes in (
        ("data", data, (*FP8_DTYPES, FP4)),
        ("scale", scale, SCALE_DTYPES),
    ):
        if isinstance(tensor, Tensor) and tensor.dtype in (torch.uint8, torch.int8):
            raise ArgumentTypeError(
                f"{name}'s {part} is {tensor.dtype}; if those are the bytes of "
                f"{'MXFP4' if part == 'data' else 'E8M0'} values, pass .view({dtypes[-1]})"
            )
        check_tensor(f"{name}'s {part}", tensor, dtypes)
    if data.dtype == FP4 and scale.dtype != E8M0:
        raise ArgumentTypeError(f"{name}'s scale is {scale.dtype}, but MXFP4 data needs {E8M0}")
    if data.dim() < 2:
        raise ArgumentError(
            f"{name}'s data has shape {tuple(data.shape)}, but needs two dimensions or more; "
            "for one row, index the data and the scale with [None]"
        )
    if scale.device != data.device:
        raise ArgumentError(
            f"{name}'s data is on {data.device} but its scale is on {scale.device}; "
            "move them to one device"
        )
    return Scaled(data, scale)


def infer_block(name: str, operand: Scaled, blocks: Sequence[Block] | None = None) -> Block:
    """The first of `blocks`, by default of all, that fits the two types and shapes.

    Several blocks fit only where they mean the same, such as 1x128 and 128x128 for one row.
    """
    data, scale = operand
    blocks = blocks or _ALL_BLOCKS
    if has_packed_scales(operand) and (1, 32) in blocks:
        return 1, 32
    if data.dtype == FP4:
        blocks = [block for block in blocks if block in _FP4_BLOCKS]
    for block in blocks:
        if _fits(operand, block) and (block not in MX_BLOCKS or scale.dtype == E8M0):
            return block
    raise ArgumentError(
        f"{name}'s scale has shape {tuple(scale.shape)} and type {scale.dtype}, but "
        f"{'MXFP4 ' if data.dtype == FP4 else ''}data of shape {tuple(data.shape)} needs "
        + " or ".join([_describe(data, block) for block in blocks])
    )


def scale_grid(operand: Scaled, block: Block) -> Tensor:
    """A view of unpacked scales in `scale_shape`, which one value a tensor may lack."""
    data, scale = operand
    if block != PER_TENSOR:
        return scale
    leading = data.shape[:-2]
    return scale.view(() if scale.numel() == 1 else (*leading, 1, 1)).expand(*leading, 1, 1)


def _fits(operand: Scaled, block: Block) -> bool:
    data, scale = operand
    wanted = scale_shape(value_shape(data, block), block)
    if block != PER_TENSOR:
        return tuple(scale.shape) == wanted
    return scale.numel() == 1 or tuple(scale.shape) in (wanted, wanted[:-1], wanted[:-2])


def _describe(data: Tensor, block: Block) -> str:
    shape = scale_shape(value_shape(data, block), block)
    if block == PER_TENSOR:
        return "a single value" + (f" or {shape} for {_BLOCK_NAMES[block]}" if shape[:-2] else "")
    meaning = _BLOCK_NAMES.get(block, f"{block[0]}x{block[1]} blocks")
    return f"{shape} for {meaning}" + (" in E8M0" if block in MX_BLOCKS else "")
