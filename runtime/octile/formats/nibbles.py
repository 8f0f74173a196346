"""Four-bit codes in bytes and words, and the values of E2M1's."""

import itertools

import torch
from torch import Tensor

_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8


def fresh(tensor: Tensor) -> Tensor:
    """A copy with the strides and the offset that a view as another type needs."""
    return tensor.clone(memory_format=torch.contiguous_format)


def retyped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row as items of `dtype`, whatever the tensor's strides are."""
    if tensor.element_size() == dtype.itemsize:
        return tensor.view(dtype)
    *leading, items = tensor.shape
    flat = fresh(tensor).view(-1).view(dtype)
    return flat.view(*leading, items * tensor.element_size() // dtype.itemsize)


def split_nibbles(data: Tensor) -> Tensor:
    """The codes along the last dimension, lowest nibble first, each in a uint8."""
    pairs = retyped(data, torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `split_nibbles`."""
    return retyped(codes[..., ::2] | codes[..., 1::2] << 4, dtype)


def e2m1_codes(values: Tensor) -> Tensor:
    """The nearest codes, as uint8. Ties go to even, and large values saturate."""
    codes, magnitudes = values.signbit().to(torch.uint8) * _E2M1_SIGN, values.abs()
    for code, (low, high) in enumerate(itertools.pairwise(_E2M1_VALUES)):
        middle = (low + high) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle
    return codes


def e2m1_byte_values(device: torch.device) -> Tensor:
    """`[256, 2]`. It is computed on the device, since a CUDA graph can't copy from the host."""
    codes = split_nibbles(torch.arange(256, device=device).to(torch.uint8)[:, None]).int()
    exponent, mantissa = codes >> 1 & 3, codes & 1
    magnitudes = torch.where(exponent == 0, 2 * mantissa, (2 + mantissa) << exponent) / 4
    return torch.where(codes < _E2M1_SIGN, magnitudes, -magnitudes)
