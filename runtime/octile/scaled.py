"""The pair that a cast returns, the shapes of its blocks, and the checks of tensor arguments."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile.errors import ArgumentError, ArgumentTypeError

Block = tuple[int, int]
Operand = tuple[Tensor, Tensor]

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)

WHOLE = -1  # as a block's side: all of that dimension
PER_ROW, PER_COLUMN, PER_TENSOR = (1, WHOLE), (WHOLE, 1), (WHOLE, WHOLE)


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


def as_uint8(tensor: Tensor) -> Tensor:
    """A view as uint8 if its type has one byte, since PyTorch has few operations on FP8 and FP4."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of the scales for values of `shape`."""
    rows = 1 if block[0] == WHOLE else ceil_div(shape[-2], block[0])
    columns = 1 if block[1] == WHOLE else ceil_div(shape[-1], block[1])
    return (*shape[:-2], rows, columns)


def check_tensor(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> None:
    """Raises unless `tensor` is a strided tensor of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ArgumentTypeError(f"{name} has layout {tensor.layout}; pass a dense tensor")
    check_dtype(name, tensor.dtype, dtypes)


def check_shaped(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int], meaning: str
) -> None:
    """`check_tensor` for a tensor that must have `shape`. The message explains it by `meaning`."""
    check_tensor(name, tensor, dtypes)
    if tuple(tensor.shape) != tuple(shape):
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but must have shape {tuple(shape)}: {meaning}"
        )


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
