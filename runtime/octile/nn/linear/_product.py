"""A product with a frozen weight in any format, and its gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

import octile
from octile._native.abi import Layout
from octile.nn._checkpoint import BLOCK, as_operand
from octile.nn._operands import cast, check_input, result_dtype
from octile.nn.linear._transforms import Products, transformed_linear
from octile.ops.cast import launch as cast_launch
from octile.ops.cast import reference as reference_casts
from octile.ops.gemm.launch import run
from octile.ops.gemm.linear import OPTIONS, launch_linear, repeat_linear
from octile.ops.registry import define, define_differentiable
from octile.ops.tracing import (
    PLAIN_TYPES,
    check_unbatched,
    is_exporting,
    is_tracing,
    is_transformed,
)
from octile.scaled import scale_shape

_E4M3 = torch.float8_e4m3fn
_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def eager_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor | None:
    """The layer on `x [..., K]`, or None if PyTorch has to see the call.

    A decoder makes hundreds of these calls for each token, so it asks only what it must.
    """
    plain = PLAIN_TYPES
    if (
        is_tracing()
        or forward_ad._current_level >= 0
        or type(x) not in plain
        or type(weight) not in plain
        or type(scale) not in plain
        or (bias is not None and type(bias) not in plain)
        or (_is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
    ):
        return None
    dtype = result_dtype(x) if _is_any_autocast_enabled() else x.dtype
    if (y := repeat_linear(x, (weight, scale), bias, dtype)) is not None:
        return y
    check_input(x, weight, features_of(weight))
    return _cast_and_multiply(x, weight, scale, bias, dtype)


def features_of(weight: Tensor) -> int:
    """Anything but FP8 holds two FP4 values in a byte."""
    return weight.shape[-1] * (1 if weight.dtype == torch.float8_e4m3fn else 2)


def frozen_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if is_transformed():
        return transformed_linear(_PRODUCTS, x, weight, scale, bias, dtype)
    multiply = torch.ops.octile.differentiable_frozen_linear if is_exporting() else _differentiable
    y: Tensor = multiply(x, weight, scale, bias, dtype)
    return y


def _multiply(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if (
        not is_tracing()
        and type(x) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and type(scale) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
    ):
        return _cast_and_multiply(x, weight, scale, bias, dtype)
    # One operator, so that a compiler puts nothing between the two launches.
    y: Tensor = torch.ops.octile.frozen_linear(x, weight, scale, bias, dtype)
    return y


def _cast_and_multiply(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`quantize` and `gemm`, without their asking once more who is watching."""
    if x.is_cuda and x.numel() and weight.numel():
        if (y := repeat_linear(x, (weight, scale), bias, dtype)) is not None:
            return y
        return launch_linear(x, (weight, scale), as_operand(weight, scale), bias, dtype)
    casts = cast_launch if x.is_cuda else reference_casts
    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    a = casts.quantize(matrix, (1, 128), dtype=_E4M3, scaling=None, column_major=None, out=None)
    b = as_operand(weight, scale)
    y = run(Layout.DENSE, a, b, bias, None, 0, None, None, dtype, False, OPTIONS)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])


def _differentiable(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y: Tensor = _FrozenLinear.apply(x, weight, scale, bias, dtype)
        return y
    return _multiply(x, weight, scale, bias, dtype)


class _FrozenLinear(torch.autograd.Function):
    """Passes gradients on to what lies before the layer, such as adapters."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.dtypes = (x.dtype, None if bias is None else bias.dtype)
        return _multiply(x, weight, scale, bias, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, scale), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        dx = dbias = None
        if ctx.needs_input_grad[0]:
            dx = _input_gradient(dy, weight, scale, x_dtype)
        if ctx.needs_input_grad[3]:
            dbias = dy.sum(0, dtype=torch.float32).to(bias_dtype)
        return dx, None, None, dbias, None


def _input_gradient(dy: Tensor, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Only square blocks survive a transpose. Other weights are widened, not rounded again."""
    if scale.dtype != torch.float32 or scale.shape != scale_shape(weight.shape, BLOCK):
        widen = torch.ops.octile.widen_weight if is_tracing() else _widen
        dx: Tensor = dy @ widen(weight, scale, dy.dtype)
        return dx.to(dtype)
    check_unbatched(dy)
    data, dy_scale = cast(dy, 1, True, False)
    # Padding first: traced, a padded transpose would pass for contiguous.
    padding = (0, 0, 0, data.shape[1] - weight.shape[0])
    padded = torch.nn.functional.pad(weight.view(torch.uint8), padding)
    b = (padded.T.contiguous().view(weight.dtype), scale.T)
    return octile.gemm((data, dy_scale), b, out_dtype=dtype)


def _widen(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return octile.dequantize(as_operand(weight, scale), dtype).contiguous()


def _empty_widened(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.new_empty((weight.shape[0], features_of(weight)), dtype=dtype)


_PRODUCTS = Products(_multiply, _input_gradient)

define(
    "widen_weight(Tensor weight, Tensor scale, ScalarType dtype) -> Tensor", _widen, _empty_widened
)
_SCHEMA = "(Tensor x, Tensor weight, Tensor scale, Tensor? bias, ScalarType dtype) -> Tensor"
define(
    f"frozen_linear{_SCHEMA}",
    _cast_and_multiply,
    lambda x, weight, scale, bias, dtype: x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype),
)
define_differentiable(f"differentiable_frozen_linear{_SCHEMA}", _differentiable)
