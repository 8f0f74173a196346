"""`pack` in plain PyTorch, on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from octile._packed_mxfp4 import pack_data, pack_scales
from octile.ops.gemm.reference import float64_values
from octile.ops.pack.launch import aligned, check_weight, pack_with
from octile.scaled import FP4, PER_ROW, Block, Operand, Packed, Scaled

_ROWS_AT_A_TIME = 1024  # bounds the float64 copies; a multiple of every block's rows


def pack(weight: Operand) -> Packed:
    """See `octile.pack`."""
    return pack_with(fold, aligned(check_weight(weight)), may_synchronize=True)


def fold(weight: Scaled, block: Block, out: Scaled, target: Block) -> Tensor:
    """Writes MX in its packed form, and returns the largest change of a row of MXFP8."""
    if weight.data.dim() == 3:
        experts = zip(*weight, *out, strict=True)
        return torch.stack(
            [fold(Scaled(*e[:2]), block, Scaled(*e[2:]), target) for e in experts]
        ).max()
    if weight.data.dtype == FP4:
        return _interleave(*(tensor.view(torch.uint8) for tensor in (*weight, *out)))
    k, errors = weight.data.shape[-1], []
    width = k if target == PER_ROW else target[1]
    parts = (
        *(weight.data.split(_ROWS_AT_A_TIME), weight.scale.split(_ROWS_AT_A_TIME // block[0])),
        *(out.data.split(_ROWS_AT_A_TIME), out.scale.split(_ROWS_AT_A_TIME)),
    )
    for data, scale, out_data, out_scale in zip(*parts, strict=True):
        values = functional.pad(float64_values((data, scale), block), (0, -k % width))
        values = values.unflatten(-1, (-1, width))
        unit = _unit(values.abs().amax(-1, keepdim=True))
        folded = (values / unit).float().to(out_data.dtype)
        out_data.copy_(folded.flatten(-2)[:, :k])
        out_scale.copy_(unit[..., 0])
        change = (folded.double() * unit - values).norm(dim=(1, 2)) / values.norm(dim=(1, 2))
        errors.append(change.nan_to_num(0).max())  # rows of zeros, and rows that hold NaN
    return torch.stack(errors).max()


def _interleave(data: Tensor, scale: Tensor, out_data: Tensor, out_scale: Tensor) -> Tensor:
    out_data.copy_(pack_data(data))
    out_scale.zero_()[:, : len(data)] = pack_scales(data, scale)
    return data.new_zeros((), dtype=torch.float32)


def _unit(amax: Tensor) -> Tensor:
    """The smallest E8M0 value that brings `amax` within e4m3's 448 = 0.875 * 2^9."""
    mantissa, exponent = amax.frexp()
    byte = (exponent - 9 + (mantissa > 0.875) + 127).clamp_min(0)
    byte = byte.masked_fill(amax == 0, 0).masked_fill(amax.isnan(), 255)
    return byte.to(torch.uint8).view(torch.float8_e8m0fnu).double()
