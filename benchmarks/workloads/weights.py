"""Random weights in each format, as a checkpoint would hold them."""

import torch
from torch import Tensor

from benchmarks.workloads.layer import BLOCK
from octile import Scaled, reference

_DEVIATION = 100.0  # of FP8 elements, about as after a cast of normal values
_SHIFT = 48  # elements from one expert's weights to the next one's, in the values they share


def format_label(format: str) -> str:
    return "per-channel" if format == "per_row" else format.upper()


def random_weight(format: str, n: int, k: int, device: str) -> Scaled:
    """A cast of normal rows that differ in size, and keep a unit deviation on average."""
    draw = torch.Generator(device).manual_seed(n + k)
    values = torch.randn(n, k, device=device, generator=draw)
    values *= (torch.rand(n, 1, device=device, generator=draw) + 0.5) / k**0.5
    block = (1, -1) if format == "per_row" else (1, 32)
    dtype = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
    return Scaled(*map(clone, reference.quantize(values, block, dtype=dtype)))


def random_experts(format: str, experts: int, n: int, k: int, device: str) -> Scaled:
    """The experts are overlapping windows on one matrix, which is far quicker than casting all."""
    if format == "block":
        return _block_experts(experts, n, k, device)

    def windows(tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8).unfold(0, n, 1).mT.contiguous().view(tensor.dtype)

    return Scaled(*map(windows, random_weight(format, n + experts - 1, k, device)))


def dequantized_expert(weights: Scaled, expert: int) -> Tensor:
    return reference.dequantize(Scaled(*(each[expert] for each in weights)), torch.float32)


def clone(tensor: Tensor) -> Tensor:
    """A contiguous copy. PyTorch has few kernels for FP4 and E8M0, so these move as bytes."""
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return bits.clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def _block_experts(experts: int, n: int, k: int, device: str) -> Scaled:
    """A window of rows would cut through blocks of 128 rows, so the scales are drawn apart."""
    draw = torch.Generator(device).manual_seed(n + k)
    values = torch.empty(n * k + experts * _SHIFT, dtype=torch.bfloat16, device=device)
    values = values.normal_(0, _DEVIATION, generator=draw).clamp_(-448, 448)
    shared = values.to(torch.float8_e4m3fn).view(torch.uint8)
    data = shared.as_strided((experts, n, k), (_SHIFT, k, 1)).contiguous()
    scale = torch.rand(experts, n // BLOCK, k // BLOCK, device=device, generator=draw)
    return Scaled(data.view(torch.float8_e4m3fn), (scale + 0.5) / (_DEVIATION * k**0.5))
