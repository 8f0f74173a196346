"""Casts to and from scaled FP8 and FP4. CUDA tensors run a kernel, CPU tensors the reference."""

from typing import Any

import torch
from torch import Tensor

from octile._native.launch import on_gpu
from octile.activation import Activation
from octile.errors import ArgumentError
from octile.formats import Quantized, Weight
from octile.ops.cast import launch, norm, reference
from octile.ops.cast import norm_reference as reference_norm
from octile.ops.cast import operators as traced
from octile.ops.tracing import needs_operator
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
    """Casts `x [..., R, C]` to FP8 or FP4, with one scale per block.

    Blocks (1, 128), (128, 1) and (128, 128) have float32 scales, with `scaling` "amax" (the
    default) or "pow2". The MX blocks (1, 32) and (32, 1) have E8M0 scales, with "rceil" (the
    default), "floor", "ceil" or "even". The data is column-major for (128, 1) and (32, 1) and
    row-major for the rest, unless `column_major` or the strides of `out` say otherwise.

    Block (1, -1) gives one float32 scale a row, with "amax" or "pow2". The MX blocks also take
    `dtype=torch.float4_e2m1fn_x2`, whose data is half as long in the block's direction.
    """
    return _backend(x, out).quantize(
        x, block, dtype=dtype, scaling=scaling, column_major=column_major, out=out
    )


def quantize_weight(values: Tensor, kind: type[Quantized]) -> Quantized:
    """A weight in any format: by the cast's kernel where there is one, else by the reference."""
    block = kind.blocks[0]
    if block not in kind.cast_blocks:
        return kind.quantize(values)
    return kind(*quantize(values, block, dtype=kind.dtypes["data"][0])).with_block(block)


def quantize_both(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    out: tuple[Operand, Operand] | None = None,
) -> tuple[Scaled, Scaled]:
    """Reads `x` once, for its row-major cast by `block` and column-major cast by the transpose."""
    return _backend(x, out).quantize_both(x, block, dtype=dtype, scaling=scaling, out=out)


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None = None,
    scaling: str | None = None,
    counts: Tensor | None = None,
    out: Operand | None = None,
) -> Scaled:
    """Casts `silu(gate) * up` to e4m3 in (1, 128) blocks, for `x [..., 2H]` with the gate first.

    `activation` replaces `silu(gate) * up`. With `counts [G]`, `x` is `[G, M, 2H]`, and only the
    first `counts[g]` rows of group g are read and written.
    """
    return _backend(x, out, counts).silu_mul_quantize(
        x, activation=activation, scaling=scaling, counts=counts, out=out
    )


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    scaling: str | None = None,
    out: Operand | None = None,
) -> Scaled:
    """Casts `rms_norm(x) * weight` to e4m3 in (1, 128) blocks, in float32 and one launch.

    With `residual`, it first does `residual += x`, and normalizes that sum as it was stored.
    """
    if isinstance(residual, Tensor) and residual.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "residual requires grad, but this call adds to it and records no gradient; "
            "use torch.no_grad(), or add x to it yourself"
        )
    backend: Any = norm if on_gpu(x) else reference_norm
    if needs_operator("x weight residual out", x, weight, residual, out):
        backend = traced
    result: Scaled = backend.rms_norm_quantize(
        x, weight, eps, residual=residual, scaling=scaling, out=out
    )
    return result


def dequantize(q: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`data * scale` in float32, rounded to `dtype`, for any format and for a packed weight.

    The result is column-major if the data is.
    """
    if needs_operator("q", q):
        return traced.dequantize(q, dtype)
    data = next(iter(q), None) if isinstance(q, (tuple, list, Quantized)) else None
    return launch.dequantize(q, dtype) if on_gpu(data) else reference.dequantize(q, dtype)


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` columns in a row by its largest magnitude.

    Returns the row-major result in x's dtype, and the maxima row by row, as `[..., count, 1]`.
    """
    return _backend(x).scale_dim0(x, block_size)


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` rows in a column by its largest magnitude.

    Returns the column-major result in x's dtype, and the maxima column by column, as
    `[..., count, 1]`.
    """
    return _backend(x).scale_dim1(x, block_size)


def _backend(x: object, out: object = None, counts: object = None) -> Any:
    """The module that casts `x`. All three have the same functions."""
    if needs_operator("x out counts", x, out, counts):
        return traced
    return launch if on_gpu(x) else reference
