"""A linear layer that keeps a high-precision weight and runs its three products in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import octile
from octile.errors import ArgumentError
from octile.nn._operands import as_matrix, cast, result_dtype, sum_over_tokens
from octile.nn.linear._tensor_parallel import parallel_linear
from octile.nn.linear._transforms import Products, transformed_linear
from octile.ops.registry import define_differentiable
from octile.ops.tracing import check_unbatched, is_distributed, is_exporting, is_transformed
from octile.scaled import FLOAT_DTYPES, Scaled, check_tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` of any sizes, with its product and both gradients in FP8.

    Activations and gradients are cast to e4m3 in blocks of 128 along each product's K, and the
    weight in 128x128 blocks. Each is read once, and only FP8 copies are kept for backward.

    With DTensors, each rank multiplies its own shards.
    """
    check_tensor("weight", weight, FLOAT_DTYPES)
    if weight.dim() != 2:
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}, but must be [out_features, in_features]"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES)
    if is_distributed(weight) or is_distributed(x):
        return parallel_linear(linear, x, weight, bias, weight.shape[1])
    matrix, dtype = as_matrix(x, weight, weight.shape[1]), result_dtype(x)
    if is_transformed():
        y = transformed_linear(_PRODUCTS, matrix, weight, None, bias, dtype)
    else:
        multiply = torch.ops.octile.linear if is_exporting() else _differentiable
        y = multiply(matrix, weight, bias, dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


def _differentiable(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y: Tensor = _Linear.apply(x, weight, bias, dtype, torch.is_grad_enabled())
    return y


class TrainableLinear(torch.nn.Linear):
    """A `torch.nn.Linear`, with the same parameters and state, that calls `octile.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, records: bool
    ) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2] if records else (False, False)
        x_data, x_scale, *x_transposed = cast(x, 1, True, needs_weight)
        weight_data, weight_scale, *weight_transposed = cast(weight, 128, True, needs_x)
        ctx.save_for_backward(*weight_transposed, *x_transposed)
        ctx.dtypes = (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        bias = None if bias is None else bias.contiguous()
        return octile.gemm(
            (x_data, x_scale), (weight_data, weight_scale), bias=bias, out_dtype=dtype
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_unbatched(dy)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        # In both lists the input gradient's operand comes first and the weight gradient's last.
        saved, casts = ctx.saved_tensors, cast(dy, 1, needs_x, needs_weight)
        dx = dweight = dbias = None
        if needs_x:
            dx = octile.gemm((casts[0], casts[1]), saved[:2], out_dtype=x_dtype)
        if needs_weight:
            dweight = sum_over_tokens(casts[-2], casts[-1], saved[-2], saved[-1], weight_dtype)
        if needs_bias:
            dbias = dy.sum(0, dtype=torch.float32).to(bias_dtype)
        return dx, dweight, dbias, None, None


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
