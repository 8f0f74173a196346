"""The casts in plain PyTorch, on any device. The kernels give the same bits in the same layouts."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from octile.activation import Activation
from octile.errors import ArgumentError
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.spec import CastSpec
from octile.scaled import E8M0, FP4, WHOLE, Block, Operand, Scaled, scale_grid, scale_shape, unpack

_SMALLEST_AMAX = 1e-12
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_FP8_NAN = 0x7F
_E8M0_NAN = 0xFF
# Each format's largest value, that value's exponent, and its mantissa bits.
_FORMATS = {
    torch.float8_e4m3fn: (448.0, 8, 3),
    torch.float8_e5m2: (57344.0, 15, 2),
    FP4: (6.0, 2, 1),
}
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8


def quantize(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    column_major: bool | None = None,
    out: Operand | None = None,
) -> Scaled:
    """See `octile.quantize`."""
    spec = cast_spec.quantize(x, out, block, dtype, scaling, column_major)
    result = _result(spec, x, out)
    _quantize_into(result, x, spec.block, spec.scaling)
    return result


def quantize_both(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    out: tuple[Operand, Operand] | None = None,
) -> tuple[Scaled, Scaled]:
    """See `octile.quantize_both`."""
    spec = cast_spec.quantize_both(x, out, block, dtype, scaling)
    tensors = spec.allocate() if out is None else _apart_from(x, [*out[0], *out[1]])
    first, second = Scaled(*tensors[:2]), Scaled(*tensors[2:])
    _quantize_into(first, x, spec.block, spec.scaling)
    _quantize_into(second, x, (spec.block[1], spec.block[0]), spec.scaling)
    return first, second


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None = None,
    scaling: str | None = None,
    counts: Tensor | None = None,
    out: Operand | None = None,
) -> Scaled:
    """See `octile.silu_mul_quantize`."""
    spec = cast_spec.silu_mul_quantize(x, out, counts, scaling, activation)
    result = _result(spec, x, out)
    half = x.shape[-1] // 2
    gate, up = x.detach()[..., :half].float(), x.detach()[..., half:].float()
    valid = None
    if counts is not None:
        valid = torch.arange(x.shape[1], device=x.device)[:, None] < counts[:, None, None]
    _quantize_into(result, activate(spec.activation, gate, up), spec.block, spec.scaling, valid)
    return result


def dequantize(q: Operand, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """See `octile.dequantize`."""
    spec = cast_spec.dequantize(q, dtype)
    q = unpack((q[0].detach(), q[1].detach()))
    data = _decode_e2m1(q.data, spec.block) if q.data.dtype == FP4 else q.data.float()
    scale = scale_grid(q, spec.block)
    if scale.dtype == E8M0:
        byte = scale.view(torch.uint8).int()
        scale = _power_of_two(byte).masked_fill(byte == _E8M0_NAN, torch.nan)
    values = _split(data, spec.block) * scale.float()[..., :, None, :, None]
    return spec.allocate()[0].copy_(_join(values, data.shape))


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim0`."""
    return _normalize(cast_spec.normalize(x, block_size, 0), x)


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim1`."""
    return _normalize(cast_spec.normalize(x, block_size, 1), x)


def _normalize(spec: CastSpec, x: Tensor) -> tuple[Tensor, Tensor]:
    data, maxima = spec.allocate()
    blocks = _split(x.detach(), spec.block)
    amax = blocks.abs().amax((-3, -1), keepdim=True)
    data.copy_(_join(blocks / amax, x.shape))
    cast_spec.maxima_by_block(maxima, x.shape, spec.block).copy_(amax.squeeze((-3, -1)))
    return data, maxima


def _quantize_into(
    out: Scaled, x: Tensor, block: Block, scaling: str | None, valid: Tensor | None = None
) -> None:
    """Writes all of `out`, or only the rows that `valid` marks."""
    dtype, largest = out.data.dtype, _FORMATS[out.data.dtype][0]
    blocks = _split(x.detach().float(), block)
    amax = blocks.abs().amax((-3, -1), keepdim=True)
    broken = ~amax.isfinite()
    if out.scale.dtype == torch.float32:
        # A Python number divided by a tensor would round twice, through the reciprocal.
        ratio = torch.full_like(amax, largest) / amax.clamp_min(_SMALLEST_AMAX)
        if scaling == "pow2":
            ratio = (ratio.view(torch.int32) & ~_MANTISSA_MASK).view(torch.float32)
        scale = ratio.reciprocal().masked_fill(broken, torch.nan)
    else:
        byte = _scale_byte(amax.masked_fill(broken, 0), dtype, scaling)
        ratio = _power_of_two(254 - byte)
        scale = byte.masked_fill(broken, _E8M0_NAN).to(torch.uint8)
    scaled = (blocks * ratio).clamp(-largest, largest)
    if dtype == FP4:
        data = _encode_e2m1(_join(scaled.masked_fill(broken, 0), x.shape), block)
    else:
        data = _join(scaled.to(dtype).view(torch.uint8).masked_fill(broken, _FP8_NAN), x.shape)
    for target, values in zip(out, (data, scale.squeeze((-3, -1))), strict=True):
        raw = target.detach().view(values.dtype)
        raw.copy_(values if valid is None else torch.where(valid, values, raw))


def _encode_e2m1(values: Tensor, block: Block) -> Tensor:
    """Bytes that each hold two neighbours in a block, the first in the low nibble."""
    if block[1] == 1:
        return _encode_e2m1(values.mT, (1, 32)).mT
    codes, magnitudes = values.signbit().to(torch.uint8) * _E2M1_SIGN, values.abs()
    for code, (low, high) in enumerate(itertools.pairwise(_E2M1_VALUES)):
        middle = (low + high) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # ties go to even
    return codes[..., ::2] | codes[..., 1::2] << 4


def _decode_e2m1(data: Tensor, block: Block) -> Tensor:
    if block[1] == 1:
        return _decode_e2m1(data.mT, (1, 32)).mT
    pairs = data.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    exponent, mantissa = (codes >> 1 & 3).int(), codes & 1
    normal = (1 + mantissa / 2) * _power_of_two(exponent + 126)
    magnitudes = torch.where(exponent > 0, normal, mantissa / 2).float()
    return torch.where(codes >= _E2M1_SIGN, -magnitudes, magnitudes)


def _scale_byte(amax: Tensor, dtype: torch.dtype, scaling: str | None) -> Tensor:
    """The MX scale of a finite `amax`."""
    largest, largest_exponent, mantissa_bits = _FORMATS[dtype]
    if scaling == "rceil":
        bits = (amax * (1 / largest)).view(torch.int32)
        byte = (bits + _MANTISSA_MASK) >> _MANTISSA_BITS
        return byte.masked_fill(bits <= 1 << (_MANTISSA_BITS - 1), 0)  # at most 2^-127
    half_step = 1 << (_MANTISSA_BITS - mantissa_bits - 1)
    carry = {"floor": 0, "ceil": _MANTISSA_MASK, "even": half_step}[str(scaling)]
    exponent = (amax.view(torch.int32) + carry) >> _MANTISSA_BITS
    return (exponent - largest_exponent).clamp_min(0)


def _power_of_two(biased: Tensor) -> Tensor:
    """2^(biased - 127), which is subnormal for 0."""
    return (biased << _MANTISSA_BITS).clamp_min(1 << (_MANTISSA_BITS - 1)).view(torch.float32)


def _split(x: Tensor, block: Block) -> Tensor:
    """[..., R, C] as [..., row blocks, block rows, column blocks, block columns], zero-padded."""
    *leading, rows, columns = scale_shape(x.shape, block)
    height = x.shape[-2] if block[0] == WHOLE else block[0]
    width = x.shape[-1] if block[1] == WHOLE else block[1]
    if x.numel() == 0:  # PyTorch 2.8 can't pad those
        return x.new_zeros(*leading, rows, height, columns, width)
    padded = functional.pad(x, (0, columns * width - x.shape[-1], 0, rows * height - x.shape[-2]))
    return padded.reshape(*leading, rows, height, columns, width)


def _join(blocks: Tensor, shape: Sequence[int]) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def _result(spec: CastSpec, x: Tensor, out: Operand | None) -> Scaled:
    return Scaled(*(spec.allocate() if out is None else _apart_from(x, out)))


def _apart_from(x: Tensor, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Refuses what the library refuses: a kernel would overwrite input that it has yet to read."""
    if not x.numel() or x.is_meta:
        return outputs
    start, end = _span(x)
    if any(low < end and start < high for low, high in map(_span, outputs)):
        raise ArgumentError("an output overlaps x in memory; pass separate buffers")
    if any(_holds(one, other.data_ptr()) for one, other in itertools.permutations(outputs, 2)):
        raise ArgumentError("an output overlaps another in memory; pass separate buffers")
    return outputs


def _holds(tensor: Tensor, address: int) -> bool:
    """Outputs may interleave, so a tensor with gaps is sure to hold only its first address."""
    start, end = _span(tensor)
    return address == start or (end - start == tensor.nbytes and start < address < end)


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
