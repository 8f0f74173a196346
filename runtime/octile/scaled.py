"""FP8 data with its scales, and the block that their shapes imply."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile.errors import ArgumentError, ArgumentTypeError

Block = tuple[int, int]
Operand = tuple[Tensor, Tensor]

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
# The blocks that each scale dtype may have.
BLOCKS: dict[torch.dtype, tuple[Block, ...]] = {
    torch.float32: ((1, 128), (128, 1), (128, 128)),
    torch.float8_e8m0fnu: ((1, 32), (32, 1)),
}


class Scaled(NamedTuple):
    """FP8 `data [..., R, C]` and one `scale` per block, which multiplies it."""

    data: Tensor
    scale: Tensor

    @property
    def T(self) -> "Scaled":
        """Both tensors with their last two dimensions swapped, without a copy."""
        return Scaled(self.data.mT, self.scale.mT)


torch.serialization.add_safe_globals([Scaled])  # or torch.load refuses a saved one


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of the scales for data of `shape`."""
    return (*shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1]))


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
    """Checks that `operand` is a pair of FP8 data and scales, on one device."""
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise ArgumentTypeError(
            f"{name} must be a pair (data, scale), such as octile.quantize returns, "
            f"not {type(operand).__name__}"
        )
    data, scale = operand
    check_tensor(f"{name}'s data", data, FP8_DTYPES)
    if isinstance(scale, Tensor) and scale.dtype in (torch.bfloat16, torch.float16):
        raise ArgumentTypeError(f"{name}'s scale is {scale.dtype}; convert it with .float()")
    check_tensor(f"{name}'s scale", scale, tuple(BLOCKS))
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
    """The first of `blocks` that fits the two shapes; by default, of all that the dtype allows.

    Several blocks fit only where they mean the same, such as 1x128 and 128x128 for one row.
    """
    data, scale = operand
    blocks = blocks or BLOCKS[scale.dtype]
    for block in blocks:
        if tuple(scale.shape) == scale_shape(data.shape, block):
            return block
    fitting = " or ".join(
        [f"{scale_shape(data.shape, b)} for {b[0]}x{b[1]} blocks" for b in blocks]
    )
    raise ArgumentError(
        f"{name}'s scale has shape {tuple(scale.shape)}, "
        f"but data of shape {tuple(data.shape)} needs {fitting}"
    )
