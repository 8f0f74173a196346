"""The casts as one would write them in PyTorch, for `torch.compile` to speed up.

They take whole blocks only and skip the care for NaN, both of which spare them work.
"""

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
