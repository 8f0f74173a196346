"""Casts to and from scaled FP8 and FP4. CUDA tensors run a kernel, CPU tensors the reference."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile.activation import Activation, activation_text, parse_activation
from octile.errors import ArgumentError
from octile.formats import Quantized, Weight
from octile.groups import as_int32
from octile.ops import registry
from octile.ops.cast import spec
from octile.ops.cast.launch import run, run_dequantize, run_norm
from octile.ops.registry import as_pair, record, unflatten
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
    settings = block, dtype, scaling, column_major
    if needs_operator("x out", x, out):
        return Scaled(*record("quantize", _listed(out), x, *settings))
    return Scaled(*run(spec.quantize, (x,), out, settings))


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
    if needs_operator("x out", x, out):
        flat = None
        if out is not None:
            first, second = out
            flat = [*as_pair("out[0]", first), *as_pair("out[1]", second)]
        tensors = record("quantize_both", flat, x, block, dtype, scaling)
    else:
        tensors = run(spec.quantize_both, (x,), out, (block, dtype, scaling))
    return Scaled(tensors[0], tensors[1]), Scaled(tensors[2], tensors[3])


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None = None,
    scaling: str | None = None,
    counts: Tensor | None = None,
    out: Operand | None = None,
) -> Scaled:
    """Casts `silu(gate) * up` to e4m3 in (1, 128) blocks, for `x [..., 2H]` with the gate first.

    `activation` replaces `silu(gate) * up`, and takes `x [..., H]` if it is not gated. With
    `counts [G]`, `x` is `[G, M, 2H]`, and only the first `counts[g]` rows of group g are read and
    written.
    """
    if needs_operator("x out counts", x, out, counts):
        arguments = x, counts, scaling, activation_text(activation)
        return Scaled(*record("silu_mul_quantize", _listed(out), *arguments))
    inputs = (x,) if counts is None else (x, as_int32(counts))
    return Scaled(*run(spec.silu_mul_quantize, inputs, out, (scaling, activation)))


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
    arguments = x, weight, eps, scaling
    if not needs_operator("x weight residual out", x, weight, residual, out):
        return Scaled(*run_norm(out, residual, *arguments))
    if residual is None:
        return Scaled(*record("rms_norm_quantize", _listed(out), *arguments))
    if out is None:
        return Scaled(*torch.ops.octile.add_rms_norm_quantize(residual, *arguments))
    return Scaled(*record("rms_norm_quantize", [*as_pair("out", out), residual], *arguments)[:2])


def dequantize(q: Weight, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`data * scale` in float32, rounded to `dtype`, for any format and for a packed weight.

    The result is column-major if the data is.
    """
    if not needs_operator("q", q):
        return run_dequantize(q, dtype)
    data, scale, kind, rest = registry.flatten("q", q)
    return torch.ops.octile.dequantize(data, scale, dtype, *((kind, rest) if kind else ()))


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` columns in a row by its largest magnitude.

    Returns the row-major result in x's dtype, and the maxima row by row, as `[..., count, 1]`.
    """
    return _scale_dim(x, block_size, 0)


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` rows in a column by its largest magnitude.

    Returns the column-major result in x's dtype, and the maxima column by column, as
    `[..., count, 1]`.
    """
    return _scale_dim(x, block_size, 1)


def _scale_dim(x: Tensor, block_size: int, dim: int) -> tuple[Tensor, Tensor]:
    if needs_operator("x", x):
        data, maxima = torch.ops.octile.scale_dim(x, block_size, dim)
    else:
        data, maxima = run(spec.normalize, (x,), None, (block_size, dim))
    return data, maxima


# The operators. Their results and their `out` are flat lists: each cast's data, then its scale.


def _listed(out: Operand | None) -> list[Tensor] | None:
    return None if out is None else [*as_pair("out", out)]


def _quantize_both_kernel(out: Any, x: Tensor, block: list[int], *rest: Any) -> Sequence[Tensor]:
    return run(spec.quantize_both, (x,), out and (out[:2], out[2:]), (tuple(block), *rest))


def _silu_mul_quantize_kernel(
    out: Any, x: Tensor, counts: Any, scaling: str | None, activation: str | None = None
) -> Sequence[Tensor]:
    inputs = (x,) if counts is None else (x, as_int32(counts))
    return run(spec.silu_mul_quantize, inputs, out, (scaling, parse_activation(activation)))


def _norm_fake(residual: Any, x: Tensor, weight: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    eps, scaling = settings
    return tuple(spec.rms_norm_quantize(x, None, eps, scaling, weight, residual).outputs())


_CAST = "Tensor x, int[] block, ScalarType dtype, str? scaling"
_NORM = "Tensor x, Tensor weight, float eps, str? scaling"
registry.define_both_forms(
    "quantize",
    f"{_CAST}, bool? column_major",
    "Tensor[]",
    lambda out, x, block, *rest: run(spec.quantize, (x,), out, (tuple(block), *rest)),
    lambda x, *settings: spec.quantize(x, None, *settings).outputs(),
)
registry.define_both_forms(
    "quantize_both",
    _CAST,
    "Tensor[]",
    _quantize_both_kernel,
    lambda x, *settings: spec.quantize_both(x, None, *settings).outputs(),
)
registry.define_both_forms(
    "silu_mul_quantize",
    "Tensor x, Tensor? counts, str? scaling, str? activation=None",  # 0.1.0's graphs have none
    "Tensor[]",
    _silu_mul_quantize_kernel,
    lambda x, counts, scaling, activation=None: spec.silu_mul_quantize(
        x, None, scaling, parse_activation(activation), counts
    ).outputs(),
)
registry.define(
    f"rms_norm_quantize({_NORM}) -> (Tensor, Tensor)",
    functools.partial(run_norm, None, None),
    functools.partial(_norm_fake, None),
)
registry.define_in_place(
    f"add_rms_norm_quantize(Tensor(a!) residual, {_NORM}) -> (Tensor, Tensor)",
    functools.partial(run_norm, None),
    _norm_fake,
)
registry.define_out(  # a third tensor in `out` is the residual
    f"rms_norm_quantize_out(Tensor(a!)[] out, {_NORM}) -> ()",
    lambda out, *arguments: run_norm(out[:2], out[2] if out[2:] else None, *arguments),
)
registry.define(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype, "
    f"{registry.WEIGHT_REST.format('q')}) -> Tensor",
    lambda data, scale, dtype, *rest: run_dequantize(unflatten(data, scale, *rest), dtype),
    lambda data, scale, dtype, *rest: spec.dequantize(
        unflatten(data, scale, *rest), dtype
    ).outputs()[0],
)
registry.define(
    "scale_dim(Tensor x, int block_size, int dim) -> Tensor[]",
    lambda x, *settings: run(spec.normalize, (x,), None, settings),
    lambda x, *settings: spec.normalize(x, None, *settings).outputs(),
)
