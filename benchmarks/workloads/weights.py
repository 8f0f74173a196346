"""Random weights in each format, as a checkpoint would hold them."""

import torch

from benchmarks.workloads.layer import BLOCK
from octile.formats import FORMATS, Quantized

_DEVIATION = 100.0  # of FP8 elements, about as after a cast of normal values
_SHIFT = 48  # elements from one expert's weights to the next one's, in the values they share


def format_label(format: str) -> str:
    return "per-channel" if format == "per_row" else format.upper()


def random_weight(format: str, n: int, k: int, device: str) -> Quantized:
    """A cast of normal rows that differ in size, and keep a unit deviation on average."""
    draw = torch.Generator(device).manual_seed(n + k)
    values = torch.randn(n, k, device=device, generator=draw)
    values *= (torch.rand(n, 1, device=device, generator=draw) + 0.5) / k**0.5
    return FORMATS[format].quantize(values).map(torch.Tensor.contiguous)


def random_experts(format: str, experts: int, n: int, k: int, device: str) -> Quantized:
    """The experts are overlapping windows on one matrix, which is far quicker than casting all."""
    if format != "block":
        tall = random_weight(format, n + experts - 1, k, device)
        return tall.map(lambda tensor: tensor.unfold(0, n, 1).mT.contiguous())
    # A window of rows would cut through blocks of 128 rows, so here the scales are drawn apart.
    draw = torch.Generator(device).manual_seed(n + k)
    values = torch.empty(n * k + experts * _SHIFT, dtype=torch.bfloat16, device=device)
    values = values.normal_(0, _DEVIATION, generator=draw).clamp_(-448, 448)
    shared = values.to(torch.float8_e4m3fn).view(torch.uint8)
    data = shared.as_strided((experts, n, k), (_SHIFT, k, 1)).contiguous()
    scale = torch.rand(experts, n // BLOCK, k // BLOCK, device=device, generator=draw)
    return FORMATS[format](data.view(torch.float8_e4m3fn), (scale + 0.5) / (_DEVIATION * k**0.5))
