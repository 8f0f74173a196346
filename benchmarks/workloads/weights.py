"""Random weights in each published format."""

import torch
from torch import Tensor

from benchmarks.report.format_classes import MXFP4, MXFP8, PER_CHANNEL
from octile import reference
from octile.scaled import Scaled

BYTES_PER_WEIGHT = {MXFP4: 1 / 2 + 1 / 32, MXFP8: 1 + 1 / 32, PER_CHANNEL: 1.0}


def random_weight(format: str, n: int, k: int, device: str) -> Scaled:
    """A cast of normal rows that differ in size, and keep a unit deviation on average."""
    draw = torch.Generator(device).manual_seed(n + k)
    values = torch.randn(n, k, device=device, generator=draw)
    values *= (torch.rand(n, 1, device=device, generator=draw) + 0.5) / k**0.5
    block = (1, -1) if format == PER_CHANNEL else (1, 32)
    dtype = torch.float4_e2m1fn_x2 if format == MXFP4 else torch.float8_e4m3fn
    return Scaled(*map(clone, reference.quantize(values, block, dtype=dtype)))


def random_experts(format: str, experts: int, n: int, k: int, device: str) -> Scaled:
    """Each starts a row further into one matrix, which is far quicker than casting them all."""

    def windows(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).unfold(0, n, 1).mT.contiguous().view(tensor.dtype)

    return Scaled(*map(windows, random_weight(format, n + experts - 1, k, device)))


def clone(tensor: Tensor) -> Tensor:
    """A contiguous copy. PyTorch has few kernels for FP4 and E8M0, so these move as bytes."""
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return bits.clone(memory_format=torch.contiguous_format).view(tensor.dtype)
