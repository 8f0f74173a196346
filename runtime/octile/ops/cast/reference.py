"""The casts in plain PyTorch, on any device. The kernels give the same bits in the same layouts."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from octile._native.memory import span_bytes
from octile.activation import Activation
from octile.errors import ArgumentError
from octile.formats import Weight, read
from octile.formats.blocks import join, largest_magnitudes, split
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.spec import CastSpec
from octile.scaled import Block, Operand, Scaled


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
    _quantize_into(result, x, spec, spec.block)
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
    _quantize_into(first, x, spec, spec.block)
    _quantize_into(second, x, spec, (spec.block[1], spec.block[0]))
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
    _quantize_into(result, activate(spec.activation, gate, up), spec, spec.block, valid)
    return result


def dequantize(q: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """See `octile.dequantize`."""
    (result,) = cast_spec.dequantize(q, dtype).allocate()
    return result.copy_(read("q", q).values())


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim0`."""
    return _normalize(cast_spec.normalize(x, block_size, 0), x)


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim1`."""
    return _normalize(cast_spec.normalize(x, block_size, 1), x)


def _normalize(spec: CastSpec, x: Tensor) -> tuple[Tensor, Tensor]:
    data, maxima = spec.allocate()
    blocks = split(x.detach(), spec.block)
    amax = largest_magnitudes(blocks)
    data.copy_(join(blocks / amax, x.shape))
    cast_spec.maxima_by_block(maxima, x.shape, spec.block).copy_(amax.squeeze((-3, -1)))
    return data, maxima


def _quantize_into(
    out: Scaled, x: Tensor, spec: CastSpec, block: Block, valid: Tensor | None = None
) -> None:
    """Writes all of `out`, or only the rows that `valid` marks."""
    cast = spec.format.cast(x, block, out.data.dtype, spec.scaling)
    for target, values in zip(out, cast, strict=True):
        raw = target.detach()
        if values.element_size() == 1:
            raw, values = raw.view(torch.uint8), values.view(torch.uint8)
        raw.copy_(values if valid is None else torch.where(valid, values, raw))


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
    """Whether it surely owns `address`. Another output may lie in the gaps of a strided one."""
    start, end = _span(tensor)
    return address == start or (end - start == tensor.nbytes and start < address < end)


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_bytes(tensor)
