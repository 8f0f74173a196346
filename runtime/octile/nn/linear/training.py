"""A linear layer that keeps a high-precision weight and runs its three products in FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile.errors import ArgumentError
from octile.nn._buffers import call_with_buffers, target_of
from octile.nn._operands import (
    as_matrix,
    bias_gradient,
    cast,
    check_input,
    operand,
    result_dtype,
    sum_over_tokens,
)
from octile.nn.linear import _eager
from octile.nn.linear._tensor_parallel import parallel_linear
from octile.nn.linear._transforms import Products, transformed_linear
from octile.ops.registry import define_differentiable
from octile.ops.tracing import (
    check_local,
    check_unbatched,
    is_distributed,
    is_exporting,
    is_transformed,
)
from octile.scaled import FLOAT_DTYPES, Scaled, check_tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, weight_grad: Tensor | None = None
) -> Tensor:
    """`torch.nn.functional.linear` of any sizes, with its product and both gradients in FP8.

    Activations and gradients are cast to e4m3 in blocks of 128 along each product's K, and the
    weight in 128x128 blocks. Each is read once, and only FP8 copies are kept for backward.

    With DTensors, each rank multiplies its own shards.

    Args:
        weight_grad: A float32 tensor of the weight's shape. `backward()` then adds the weight's
            gradient into it, unrounded, and leaves `weight.grad` alone.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if weight_grad is None and _eager.can_run(*tensors) and not is_transformed():
        return _apply_eagerly(x, weight, bias, result_dtype(x), torch.is_grad_enabled())
    _check_parameters(weight, bias)
    if weight_grad is not None:
        check_local("weight", weight)
    elif is_distributed(weight) or is_distributed(x):
        return parallel_linear(linear, x, weight, bias, weight.shape[1])
    matrix, dtype = as_matrix(x, weight, weight.shape[1]), result_dtype(x)
    if weight_grad is not None:
        buffers: Any = {"weight_grad": (weight_grad, weight)}
        y = call_with_buffers(_differentiable, buffers, matrix, weight, bias, dtype)
    elif is_transformed():
        y = transformed_linear(_PRODUCTS, matrix, weight, None, bias, dtype)
    else:
        multiply = torch.ops.octile.linear if is_exporting() else _differentiable
        y = multiply(matrix, weight, bias, dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


def _check_parameters(weight: Tensor, bias: Tensor | None) -> None:
    check_tensor("weight", weight, FLOAT_DTYPES)
    if weight.dim() != 2:
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}, but must be [out_features, in_features]"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    _check_parameters(weight, bias)
    check_input(x, weight, weight.shape[1])


def _differentiable(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, buffer: Tensor | None = None
) -> Tensor:
    y: Tensor = _Linear.apply(x, weight, bias, dtype, torch.is_grad_enabled(), buffer)
    return y


class TrainableLinear(torch.nn.Linear):
    """A `torch.nn.Linear`, with the same parameters and state, that calls `octile.linear`.

    Attributes:
        weight_grad: That call's argument. It is None until you set it, and no part of the state.
    """

    weight_grad: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, weight_grad=self.weight_grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        records: bool,
        buffer: Tensor | None,
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2] if records else (False, False)
        x_data, x_scale, *x_transposed = cast(x, 1, True, needs_weight)
        weight_data, weight_scale, *weight_transposed = cast(weight, 128, True, needs_x)
        ctx.save_for_backward(*weight_transposed, *x_transposed)
        ctx.dtypes = (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        ctx.buffer = buffer
        bias = None if bias is None else bias.contiguous()
        return octile.gemm(
            (x_data, x_scale), (weight_data, weight_scale), bias=bias, out_dtype=dtype
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_unbatched(dy)
        return *_gradients(ctx, dy, ctx.saved_tensors, ctx.buffer), None, None, None


def _gradients(
    ctx: Any, dy: Tensor, saved: Sequence[Tensor], buffer: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    needs_x, _, needs_bias = ctx.needs_input_grad[:3]
    x_dtype, weight_dtype, bias_dtype = ctx.dtypes
    target = target_of(ctx, 1, weight_dtype, buffer)
    # In both lists the input gradient's operand comes first and the weight gradient's last.
    casts = cast(dy, 1, needs_x, target is not None)
    dx = dweight = None
    if needs_x:
        dx = octile.gemm((casts[0], casts[1]), (saved[0], saved[1]), out_dtype=x_dtype)
    if isinstance(target, Tensor):
        octile.gemm(operand(*casts[-2:]), operand(*saved[-2:]), out=target, accumulate=True)
    elif target is not None:
        dweight = sum_over_tokens(casts[-2], casts[-1], saved[-2], saved[-1], target)
    return dx, dweight, bias_gradient(dy, bias_dtype) if needs_bias else None


class _EagerLinear(torch.autograd.Function):
    """`_Linear` for untraced CUDA tensors, on an `x` with any leading dimensions."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, records: bool
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2] if records else (False, False)
        tensors = (x, weight) if bias is None else (x, weight, bias)
        y, *kept = _eager.forward(_check, tensors, dtype, needs_x, needs_weight)
        ctx.save_for_backward(*kept)
        ctx.k = x.size(-1)
        ctx.dtypes = (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_unbatched(dy)
        kept, (needs_x, needs_weight, needs_bias, _, _) = ctx.saved_tensors, ctx.needs_input_grad
        if not (kept and _eager.can_run(dy)):
            matrix = dy.reshape(-1, dy.shape[-1])
            sizes = *matrix.shape, ctx.k, needs_x, needs_weight
            saved = _eager.kept_casts(kept[0], *sizes) if kept else []
            dx, *others = _gradients(ctx, matrix, saved, None)
            return None if dx is None else dx.view(*dy.shape[:-1], -1), *others, None, None
        x_dtype, dtype, bias_dtype = ctx.dtypes
        results = _eager.backward(
            dy, kept[0], ctx.k, x_dtype if needs_x else None, dtype if needs_weight else None
        )
        dx, dweight = results[0] if needs_x else None, results[-1] if needs_weight else None
        return dx, dweight, bias_gradient(dy, bias_dtype) if needs_bias else None, None, None


_apply_eagerly = _eager.direct_apply(_EagerLinear)


def _output(
    x: Tensor, weight: Tensor, scale: None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    a, b = Scaled(*cast(x, 1, True, False)), Scaled(*cast(weight, 128, True, False))
    return octile.gemm(a, b, bias=None if bias is None else bias.contiguous(), out_dtype=dtype)


def _input_gradient(dy: Tensor, weight: Tensor, scale: None, dtype: torch.dtype) -> Tensor:
    a, b = Scaled(*cast(dy, 1, True, False)), Scaled(*cast(weight, 128, False, True))
    return octile.gemm(a, b, out_dtype=dtype)


def _weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    a, b = Scaled(*cast(dy, 1, False, True)), Scaled(*cast(x, 1, False, True))
    return sum_over_tokens(a.data, a.scale, b.data, b.scale, dtype)


# For `torch.func`: the same products apart, each with casts of its own.
_PRODUCTS = Products(_output, _input_gradient, _weight_gradient)

define_differentiable(
    "linear(Tensor x, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor", _differentiable
)
