"""A product with a frozen weight in any format, and its gradients.

A weight is its tensors, and the name of its class or None for a plain pair: see `typed`. Where
`options` are flat, they are an operator's last arguments: see `all_options`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable

import octile
from octile.nn._operands import (
    bias_gradient,
    cast,
    check_input,
    features_of,
    result_dtype,
    runnable,
    transposes_exactly,
    typed,
    without_constant_b,
)
from octile.nn.linear import _eager
from octile.nn.linear._transforms import Products, transformed_linear
from octile.ops.gemm.linear import repeat_linear, run_linear
from octile.ops.registry import ALL_OPTIONS, define, define_differentiable, options_from
from octile.ops.tracing import (
    PLAIN_TYPES,
    check_unbatched,
    is_exporting,
    is_tracing,
    is_transformed,
)
from octile.options import Options

_is_grad_enabled = torch.is_grad_enabled
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def eager_linear(
    x: Tensor,
    weight: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    options: Options | None,
) -> Tensor | None:
    """The layer on `x [..., K]`, or None if PyTorch has to see the call.

    The caller knows that nothing traces, and that the weight's tensors are plain. A decoder makes
    hundreds of these calls for each token, so it checks only what it must.
    """
    if (
        forward_ad._current_level >= 0
        or type(x) not in PLAIN_TYPES
        or (bias is not None and type(bias) not in PLAIN_TYPES)
    ):
        return None
    dtype = result_dtype(x) if _is_any_autocast_enabled() else x.dtype
    if _is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        if not _eager.are_plain((x, weight[0])):
            return None
        return _apply_eagerly(x, bias, (weight, layout, dtype, options))
    if (y := repeat_linear(x, weight, layout, bias, dtype, options)) is not None:
        return y
    return _run(x, weight, layout, bias, dtype, options)


def _run(
    x: Tensor,
    weight: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    """The checked call, for when `repeat_linear` has declined."""
    check_input(x, weight[0], features_of(weight[0], layout))
    b = runnable(weight, layout)
    if layout and layout != type(b).__name__:
        weight, layout, options = b.as_bytes(), type(b).__name__, without_constant_b(options)
    return run_linear(x, weight, layout, b, bias, dtype, options)


def frozen_linear(
    x: Tensor,
    weight: list[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    """The layer on `x [M, K]`, where PyTorch may be watching."""
    if is_transformed():
        return _transformed(x, weight, layout, bias, dtype, *options)
    multiply = torch.ops.octile.differentiable_frozen_linear if is_exporting() else _differentiable
    y: Tensor = multiply(x, weight, layout, bias, dtype, *options)
    return y


def _multiply(
    x: Tensor,
    weight: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    tensors = [x, *weight] if bias is None else [x, *weight, bias]
    if not is_tracing() and all(type(each) in PLAIN_TYPES for each in tensors):
        return _kernel(x, weight, layout, bias, dtype, *options)
    # One operator, so that a compiler puts nothing between the cast and the GEMM.
    y: Tensor = torch.ops.octile.frozen_linear(x, [*weight], layout, bias, dtype, *options)
    return y


def _kernel(
    x: Tensor,
    weight: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *flat: Any,
) -> Tensor:
    options = options_from(*flat) if flat else None
    if (y := repeat_linear(x, weight, layout, bias, dtype, options)) is not None:
        return y
    return _run(x, weight, layout, bias, dtype, options)


def _differentiable(
    x: Tensor,
    weight: list[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y: Tensor = _FrozenLinear.apply(x, bias, layout, dtype, options, *weight)
        return y
    return _multiply(x, weight, layout, bias, dtype, *options)


class _FrozenLinear(torch.autograd.Function):
    """Passes gradients on to what lies before the layer, such as adapters."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        layout: str | None,
        dtype: torch.dtype,
        options: tuple[Any, ...],
        *weight: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*weight)
        ctx.layout, ctx.dtypes = layout, (x.dtype, None if bias is None else bias.dtype)
        return _multiply(x, weight, layout, bias, dtype, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.saved_tensors
        return *_gradients(ctx, dy, weight), None, None, None, *[None] * len(weight)


class _EagerFrozenLinear(torch.autograd.Function):
    """`_FrozenLinear` for untraced CUDA tensors, on an `x` with any leading dimensions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        weight, layout, dtype, options = rest
        ctx.save_for_backward(*weight)
        ctx.layout, ctx.dtypes = layout, (x.dtype, None if bias is None else bias.dtype)
        if (y := repeat_linear(x, weight, layout, bias, dtype, options)) is not None:
            return y
        return _run(x, weight, layout, bias, dtype, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, dy, ctx.saved_tensors), None


_apply_eagerly = _eager.direct_apply(_EagerFrozenLinear)


def _gradients(
    ctx: Any, dy: Tensor, weight: Sequence[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    (needs_x, needs_bias), (x_dtype, bias_dtype) = ctx.needs_input_grad[:2], ctx.dtypes
    dx = _input_gradient(dy, weight, ctx.layout, x_dtype) if needs_x else None
    return dx, bias_gradient(dy, bias_dtype) if needs_bias else None


def _input_gradient(
    dy: Tensor, weight: Sequence[Tensor], layout: str | None, dtype: torch.dtype
) -> Tensor:
    """A weight that doesn't transpose exactly is dequantized, so that it isn't rounded again."""
    is_eager = _eager.can_run(dy, weight[0])
    if is_eager and (dx := _eager.frozen_backward(dy, weight, layout, dtype)) is not None:
        return dx
    if not transposes_exactly(weight):
        widen = torch.ops.octile.widen_weight if is_tracing() else _widen
        dx = dy @ widen([*weight], layout, dy.dtype)
        return dx.to(dtype)
    check_unbatched(dy)
    data, scale = weight
    if dy.dim() != 2:
        dx = _input_gradient(dy.reshape(-1, dy.shape[-1]), weight, layout, dtype)
        return dx.view(*dy.shape[:-1], data.shape[1])
    dy_data, dy_scale = cast(dy, 1, True, False)
    # Padding comes first, since a tracer would take a padded transpose for contiguous.
    padding = (0, 0, 0, dy_data.shape[1] - data.shape[0])
    padded = torch.nn.functional.pad(data.view(torch.uint8), padding)
    b = (padded.T.contiguous().view(data.dtype), scale.T)
    return octile.gemm((dy_data, dy_scale), b, out_dtype=dtype)


def _transformed(
    x: Tensor,
    weight: list[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    *options: Any,
) -> Tensor:
    data, scale, *rest = weight
    products = Products(
        lambda x, data, scale, *last: _multiply(x, [data, scale, *rest], layout, *last, *options),
        lambda dy, data, scale, dtype: _input_gradient(dy, [data, scale, *rest], layout, dtype),
    )
    return transformed_linear(products, x, data, scale, bias, dtype)


def _widen(weight: list[Tensor], layout: str | None, dtype: torch.dtype) -> Tensor:
    return octile.dequantize(typed(weight, layout), dtype).contiguous()


def _empty_widened(weight: list[Tensor], layout: str | None, dtype: torch.dtype) -> Tensor:
    return weight[0].new_empty((weight[0].shape[0], features_of(weight[0], layout)), dtype=dtype)


def _empty_product(x: Tensor, weight: list[Tensor], *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight[0].shape[0]), dtype=rest[2])


_WEIGHT = "Tensor[] weight, str? layout"
_SCHEMA = f"(Tensor x, {_WEIGHT}, Tensor? bias, ScalarType dtype, {ALL_OPTIONS}) -> Tensor"
define(f"widen_weight({_WEIGHT}, ScalarType dtype) -> Tensor", _widen, _empty_widened)
define(f"frozen_linear{_SCHEMA}", _kernel, _empty_product)
define_differentiable(f"differentiable_frozen_linear{_SCHEMA}", _differentiable)
