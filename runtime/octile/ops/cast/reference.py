"""The casts in plain PyTorch, on any device. The kernels give the same bits in the same layouts."""

import itertools
from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from octile._native.memory import share_memory
from octile.activation import Activation
from octile.errors import ArgumentError
from octile.formats import Weight, read
from octile.formats.blocks import join, largest_magnitudes, split
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.spec import CastSpec, Op
from octile.scaled import Block, Operand, Scaled, as_uint8, ceil_div

_RUN, _CHUNK = 16, 16384  # as in cast/norm_params.hpp

_WIDENED_ELEMENTS = 2**25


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
    return Scaled(*compute(cast_spec.quantize(x, out, block, dtype, scaling, column_major)))


def quantize_both(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    out: tuple[Operand, Operand] | None = None,
) -> tuple[Scaled, Scaled]:
    """See `octile.quantize_both`."""
    tensors = compute(cast_spec.quantize_both(x, out, block, dtype, scaling))
    return Scaled(*tensors[:2]), Scaled(*tensors[2:])


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None = None,
    scaling: str | None = None,
    counts: Tensor | None = None,
    out: Operand | None = None,
) -> Scaled:
    """See `octile.silu_mul_quantize`."""
    return Scaled(*compute(cast_spec.silu_mul_quantize(x, out, scaling, activation, counts)))


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    scaling: str | None = None,
    out: Operand | None = None,
) -> Scaled:
    """See `octile.rms_norm_quantize`."""
    return Scaled(*compute(cast_spec.rms_norm_quantize(x, out, eps, scaling, weight, residual)))


def dequantize(q: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """See `octile.dequantize`."""
    (result,) = cast_spec.dequantize(q, dtype).outputs()
    weight = read("q", q)
    if weight.bits == 8 or result.dim() == 2:
        return result.copy_(weight.values())
    # Experts are widened a few at a time, since their float32 values take eight times their memory.
    weight, step = weight.with_scale_grid(), ceil_div(_WIDENED_ELEMENTS, result[:1].numel() or 1)
    for start in range(0, len(result), step):
        some = slice(start, start + step)
        result[some] = weight.map(itemgetter(some)).values()
    return result


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim0`."""
    data, maxima = compute(cast_spec.normalize(x, None, block_size, 0))
    return data, maxima


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """See `octile.scale_dim1`."""
    data, maxima = compute(cast_spec.normalize(x, None, block_size, 1))
    return data, maxima


def compute(spec: CastSpec) -> Sequence[Tensor]:
    """The results of any checked cast but `dequantize`."""
    x, outputs = spec.inputs["x"].detach(), spec.outputs()
    if x.is_meta or not x.numel():
        return outputs
    _check_apart(spec)
    if spec.op == Op.NORMALIZE:
        blocks = split(x, spec.block)
        amax = largest_magnitudes(blocks)
        outputs[0].copy_(join(blocks / amax, x.shape))
        cast_spec.maxima_by_block(outputs[1], x.shape, spec.block).copy_(amax.squeeze((-3, -1)))
        return outputs
    if spec.eps is not None:
        x = _rms_norm(x, spec.inputs["weight"], spec.inputs.get("residual"), spec.eps)
    elif spec.op == Op.SILU_MUL_QUANTIZE:
        x = activate(spec.activation, *x.float().chunk(spec.activation.parts, -1))
    cast = [*spec.format.cast(x, spec.block, outputs[0].dtype, spec.scaling)]
    if spec.op == Op.QUANTIZE_BOTH:
        cast += spec.format.cast(x, spec.block[::-1], outputs[0].dtype, spec.scaling)
    for output, values in zip(outputs, cast, strict=True):
        _write(output.detach(), values, spec.inputs.get("counts"))
    return outputs


def _check_apart(spec: CastSpec) -> None:
    """Refuses what the library refuses: a kernel would overwrite input that it has yet to read."""
    pairs = ("out[0]", "out[1]") if spec.op == Op.QUANTIZE_BOTH else ("out",)
    names = [f"{pair}'s {part}" for pair in pairs for part in ("data", "scale")]
    tensors = spec.inputs | dict(zip(names, spec.out, strict=False))
    for (other_name, other), (name, tensor) in itertools.combinations(tensors.items(), 2):
        if name in (*names, "residual") and share_memory(tensor, other):
            raise ArgumentError(f"{name} overlaps {other_name} in memory; pass separate buffers")


def _write(output: Tensor, values: Tensor, counts: Tensor | None) -> None:
    """Writes all rows, or only the first `counts[g]` of each group g."""
    output, values = as_uint8(output), as_uint8(values)
    if counts is not None:
        rows = torch.arange(output.shape[1], device=output.device)[:, None]
        values = torch.where(rows < counts[:, None, None], values, output)
    output.copy_(values)


def _rms_norm(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float) -> Tensor:
    """The values to cast. It sums in the kernel's order, for the same bits."""
    values = x.float()
    if residual is not None:
        values = residual.detach().copy_(residual.detach().float() + values).float()
    mean_square = _sum_of_squares(values) * (1 / x.shape[-1])
    return values * (mean_square + eps).sqrt().reciprocal() * weight.detach().float()


def _sum_of_squares(values: Tensor) -> Tensor:
    """Neighbours are summed in pairs. The runs of later chunks are added to those of the first."""
    length = values.shape[-1]
    chunk = min(max(1 << (length - 1).bit_length(), _RUN), _CHUNK)
    squares = functional.pad(values * values, (0, -length % chunk))
    sums, *others = _sum_pairwise(squares.unflatten(-1, (-1, chunk // _RUN, _RUN))).unbind(-2)
    return _sum_pairwise(sum(others, sums))[..., None]


def _sum_pairwise(values: Tensor) -> Tensor:
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]
