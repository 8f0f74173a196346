"""The casts as operators. Their results are flat lists: each cast's data, then its scale."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile._native.launch import on_gpu
from octile.activation import Activation, activation_text, parse_activation
from octile.formats import Weight
from octile.ops.cast import launch, norm, reference
from octile.ops.cast import norm_reference as reference_norm
from octile.ops.cast import spec as cast_spec
from octile.ops.registry import (
    WEIGHT_REST,
    as_pair,
    define,
    define_in_place,
    define_out,
    flatten,
    unflatten,
)
from octile.scaled import Block, Operand, Scaled


def quantize(
    x: Tensor,
    block: Block,
    *,
    dtype: torch.dtype,
    scaling: str | None,
    column_major: bool | None,
    out: Operand | None,
) -> Scaled:
    if out is None:
        return Scaled(*torch.ops.octile.quantize(x, block, dtype, scaling, column_major))
    result = as_pair("out", out)
    torch.ops.octile.quantize_out([*result], x, block, dtype, scaling, column_major)
    return result


def quantize_both(
    x: Tensor,
    block: Block,
    *,
    dtype: torch.dtype,
    scaling: str | None,
    out: tuple[Operand, Operand] | None,
) -> tuple[Scaled, Scaled]:
    if out is None:
        return _two(torch.ops.octile.quantize_both(x, block, dtype, scaling))
    first, second = out
    tensors = [*as_pair("out[0]", first), *as_pair("out[1]", second)]
    torch.ops.octile.quantize_both_out(tensors, x, block, dtype, scaling)
    return _two(tensors)


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None,
    scaling: str | None,
    counts: Tensor | None,
    out: Operand | None,
) -> Scaled:
    arguments = x, counts, scaling, activation_text(activation)
    if out is None:
        return Scaled(*torch.ops.octile.silu_mul_quantize(*arguments))
    result = as_pair("out", out)
    torch.ops.octile.silu_mul_quantize_out([*result], *arguments)
    return result


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None,
    scaling: str | None,
    out: Operand | None,
) -> Scaled:
    arguments = x, weight, eps, scaling
    if out is not None:
        result = as_pair("out", out)
        written = [*result] if residual is None else [*result, residual]
        torch.ops.octile.rms_norm_quantize_out(written, *arguments)
        return result
    if residual is None:
        return Scaled(*torch.ops.octile.rms_norm_quantize(*arguments))
    return Scaled(*torch.ops.octile.add_rms_norm_quantize(residual, *arguments))


def dequantize(q: Weight, dtype: torch.dtype) -> Tensor:
    data, scale, kind, rest = flatten("q", q)
    result: Tensor = torch.ops.octile.dequantize(
        data, scale, dtype, *((kind, rest) if kind else ())
    )
    return result


def scale_dim0(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    data, maxima = torch.ops.octile.scale_dim(x, block_size, 0)
    return data, maxima


def scale_dim1(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    data, maxima = torch.ops.octile.scale_dim(x, block_size, 1)
    return data, maxima


def _eager(x: Tensor) -> Any:
    return launch if on_gpu(x) else reference


def _two(tensors: Sequence[Tensor]) -> tuple[Scaled, Scaled]:
    return Scaled(tensors[0], tensors[1]), Scaled(tensors[2], tensors[3])


def _quantize_kernel(out: Any, x: Tensor, *settings: Any) -> list[Tensor]:
    block, dtype, scaling, column_major = settings
    result = _eager(x).quantize(
        x, tuple(block), dtype=dtype, scaling=scaling, column_major=column_major, out=out
    )
    return [*result]


def _quantize_both_kernel(out: Any, x: Tensor, *settings: Any) -> list[Tensor]:
    block, dtype, scaling = settings
    first, second = _eager(x).quantize_both(
        x, tuple(block), dtype=dtype, scaling=scaling, out=out and _two(out)
    )
    return [*first, *second]


def _silu_mul_quantize_kernel(
    out: Any, x: Tensor, counts: Any, scaling: Any, activation: str | None = None
) -> list[Tensor]:
    result = _eager(x).silu_mul_quantize(
        x, activation=parse_activation(activation), scaling=scaling, counts=counts, out=out
    )
    return [*result]


def _norm_kernel(out: Any, residual: Tensor | None, x: Tensor, *settings: Any) -> tuple[Any, ...]:
    weight, eps, scaling = settings
    backend: Any = norm if on_gpu(x) else reference_norm
    return (
        *backend.rms_norm_quantize(x, weight, eps, residual=residual, scaling=scaling, out=out),
    )


def _norm_fake(residual: Tensor | None, x: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    weight, eps, scaling = settings
    return (*cast_spec.rms_norm_quantize(x, None, weight, eps, residual, scaling).allocate(),)


def _define_both_forms(name: str, settings: str, kernel: Any, check: Any) -> None:
    define(
        f"{name}(Tensor x, {settings}) -> Tensor[]",
        lambda *arguments: kernel(None, *arguments),
        lambda x, *arguments: check(x, None, *arguments).allocate(),
    )
    define_out(f"{name}_out(Tensor(a!)[] out, Tensor x, {settings}) -> ()", kernel)


_SETTINGS = "int[] block, ScalarType dtype, str? scaling"
_define_both_forms(
    "quantize", f"{_SETTINGS}, bool? column_major", _quantize_kernel, cast_spec.quantize
)
_define_both_forms("quantize_both", _SETTINGS, _quantize_both_kernel, cast_spec.quantize_both)
_define_both_forms(
    "silu_mul_quantize",
    "Tensor? counts, str? scaling, str? activation=None",  # graphs that 0.1.0 saved have none
    _silu_mul_quantize_kernel,
    lambda x, out, counts, scaling, *_: cast_spec.silu_mul_quantize(x, out, counts, scaling),
)
_NORM = "Tensor x, Tensor weight, float eps, str? scaling"
define(
    f"rms_norm_quantize({_NORM}) -> (Tensor, Tensor)",
    functools.partial(_norm_kernel, None, None),
    functools.partial(_norm_fake, None),
)
define_in_place(
    f"add_rms_norm_quantize(Tensor(a!) residual, {_NORM}) -> (Tensor, Tensor)",
    functools.partial(_norm_kernel, None),
    _norm_fake,
)
define_out(  # a third tensor in `out` is the residual
    f"rms_norm_quantize_out(Tensor(a!)[] out, {_NORM}) -> ()",
    lambda out, *arguments: _norm_kernel(out[:2], out[2] if out[2:] else None, *arguments),
)
define(
    f"dequantize(Tensor data, Tensor scale, ScalarType dtype, {WEIGHT_REST.format('q')}) -> Tensor",
    lambda data, scale, dtype, *rest: _eager(data).dequantize(unflatten(data, scale, *rest), dtype),
    lambda data, scale, dtype, *rest: cast_spec.dequantize(
        unflatten(data, scale, *rest), dtype
    ).allocate()[0],
)
define(
    "scale_dim(Tensor x, int block_size, int dim) -> Tensor[]",
    lambda x, size, dim: [*(_eager(x).scale_dim1 if dim else _eager(x).scale_dim0)(x, size)],
    lambda x, size, dim: cast_spec.normalize(x, size, dim).allocate(),
)
