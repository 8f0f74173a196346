"""Casts and a trainable expert layer as one would write them in PyTorch, for `torch.compile`.

The casts take whole blocks only and skip the care for NaN, both of which spare them work.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0

Pair = tuple[Tensor, Tensor]


def _blockwise(blocks: Tensor, dims: tuple[int, ...], mx: bool) -> Pair:
    blocks = blocks.float()
    amax = blocks.abs().amax(dims, keepdim=True)
    if mx:
        byte = ((amax * (1 / LARGEST)).view(torch.int32) + 0x7FFFFF) >> 23
        ratio, scale = ((254 - byte) << 23).view(torch.float32), byte.to(torch.uint8)
    else:
        ratio = LARGEST / amax.clamp_min(1e-12)
        scale = ratio.reciprocal()
    return (blocks * ratio).to(E4M3), scale.squeeze(dims)


def along_rows(x: Tensor, size: int) -> Pair:
    data, scale = _blockwise(x.unflatten(1, (-1, size)), (2,), mx=size == 32)
    return data.flatten(1), scale


def rms_norm(x: Tensor, weight: Tensor) -> Pair:
    return along_rows(functional.rms_norm(x.float(), weight.shape, weight.float(), 1e-6), 128)


def whole_rows(x: Tensor) -> Pair:
    data, scale = _blockwise(x, (1,), mx=False)
    return data, scale[:, None]


def along_columns(x: Tensor, size: int) -> Pair:
    data, scale = along_rows(x.T.contiguous(), size)
    return data.T, scale.T


def both_ways(x: Tensor, size: int) -> tuple[Pair, Pair]:
    return along_rows(x, size), along_columns(x, size)


def squares(x: Tensor) -> Pair:
    data, scale = _blockwise(x.view(x.shape[0] // 128, 128, -1, 128), (1, 3), mx=False)
    return data.reshape(x.shape), scale


def squares_both_ways(x: Tensor) -> tuple[Pair, Pair]:
    data, scale = squares(x)
    return (data, scale), (data.T.contiguous().T, scale)


def silu_mul(x: Tensor) -> Pair:
    gate, up = x.float().chunk(2, dim=1)
    return along_rows(functional.silu(gate) * up, 128)


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    values = data.float().unflatten(1, (-1, 128)) * scale[:, :, None]
    return values.flatten(1).bfloat16()


def scale_dim0(x: Tensor) -> Pair:
    blocks = x.reshape(-1, 32)
    amax = blocks.abs().amax(1, keepdim=True)
    return (blocks / amax).reshape(x.shape), amax


def scale_dim1(x: Tensor) -> Pair:
    data, amax = scale_dim0(x.T.contiguous())
    return data.T, amax


def grouped_mm_layer(
    x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """In bfloat16. Both passes move rows by gathers, which beat the atomic sums of a scatter."""
    top_k, experts = expert_ids.shape[1], torch.arange(len(gate_up), device=x.device)
    ids, order = expert_ids.flatten().sort()
    ends, rows = torch.searchsorted(ids, experts, right=True).int(), order.argsort()
    sorted_x = _Permute.apply(x.repeat_interleave(top_k, 0), order, rows)
    gate, up = torch._grouped_mm(sorted_x, gate_up.mT, ends).chunk(2, 1)
    inner = (functional.silu(gate) * up * weights.flatten()[order, None]).to(x.dtype)
    y: Tensor = _Permute.apply(torch._grouped_mm(inner, down.mT, ends), rows, order)
    return y.unflatten(0, (-1, top_k)).sum(1)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[order]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy[ctx.saved_tensors[0]], None, None
