"""Runs each pass of an eager linear layer as one cached `Chain`, since host time limits it.

The tensors are plain, checked and not empty. Inputs and gradients keep their leading dimensions.
The results equal those of the traced path, bit for bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from octile._native.launch import repeat
from octile.nn._operands import Steps, operand
from octile.ops.cast.weights import empty_transpose, prepare_transpose
from octile.ops.gemm.operands import LEADING_AND_ROWS, merges
from octile.ops.tracing import PLAIN_TYPES, is_tracing
from octile.scaled import Scaled


def forward(
    check: Callable[..., None],
    tensors: tuple[Tensor, ...],
    dtype: torch.dtype,
    needs_x: bool,
    needs_weight: bool,
) -> Sequence[Tensor]:
    """The result, then the weight's transposed cast if x needs a gradient, then likewise x's.

    `tensors` are x, the weight and any bias. `check` runs only if no launch is cached for them.
    """
    x, weight, *bias = tensors
    key = ("linear_forward", x.numel(), weight.numel(), len(tensors), dtype, needs_x, needs_weight)
    if results := repeat(key, tensors):
        return results
    check(*tensors)
    if not (merges(x, LEADING_AND_ROWS) and all(each.is_contiguous() for each in bias)):
        tensors = x.contiguous(), weight, *[each.contiguous() for each in bias]
        return forward(check, tensors, dtype, needs_x, needs_weight)
    steps, y = Steps(), x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    views = [_matrix(x), *[each.detach() for each in tensors[1:]]]
    a, b = steps.cast(views[0], 1, True, needs_weight), steps.cast(views[1], 128, True, needs_x)
    steps.multiply(Scaled(*a[:2]), Scaled(*b[:2]), _matrix(y), *views[2:])
    return steps.run(key, tensors, views, [y, *b[2:], *a[2:]])


def backward(
    dy: Tensor, saved: Sequence[Tensor], x_dtype: torch.dtype | None, dtype: torch.dtype | None
) -> Sequence[Tensor]:
    """The gradients of x and of the weight, each if it has a type, from what `forward` gave."""
    key = ("linear_backward", dy.numel(), saved[0].numel(), x_dtype, dtype)
    if results := repeat(key, (dy, *saved)):
        return results
    if not merges(dy, LEADING_AND_ROWS):
        return backward(dy.contiguous(), saved, x_dtype, dtype)
    steps, views, results = Steps(), [_matrix(dy)], []
    casts = steps.cast(views[0], 1, x_dtype is not None, dtype is not None)
    if x_dtype is not None:
        views += saved[:2]
        results.append(dy.new_empty((*dy.shape[:-1], len(saved[0])), dtype=x_dtype))
        steps.multiply(Scaled(*casts[:2]), Scaled(*saved[:2]), _matrix(results[0]))
    if dtype is not None:
        views += (b := operand(*saved[-2:]))
        results.append(dy.new_empty((dy.shape[-1], len(b.data)), dtype=dtype))
        steps.multiply(operand(*casts[-2:]), b, results[-1])
    return steps.run(key, (dy, *saved), views, results)


def frozen_backward(dy: Tensor, data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of x, for a weight in 128x128 blocks."""
    key = ("frozen_backward", dy.numel(), data.numel(), dtype)
    if results := repeat(key, (dy, data, scale)):
        return results[0]
    if not merges(dy, LEADING_AND_ROWS):
        return frozen_backward(dy.contiguous(), data, scale, dtype)
    steps, views = Steps(), [_matrix(dy), data, scale.T]
    b, dx = empty_transpose(data), dy.new_empty((*dy.shape[:-1], data.shape[1]), dtype=dtype)
    a = Scaled(*steps.cast(views[0], 1, True, False))
    steps.launches.append(prepare_transpose(data, b))
    steps.multiply(a, Scaled(b, views[2]), _matrix(dx))
    return steps.run(key, (dy, data, scale), views, [dx])[0]


def can_run(*tensors: Tensor) -> bool:
    """Whether nothing traces, and all are plain CUDA tensors with elements."""
    if is_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cuda or not tensor.numel():
            return False
    return True


def first_derivative(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, without its cost where the backward pass records nothing."""
    guarded = once_differentiable(backward)
    return lambda ctx, dy: guarded(ctx, dy) if torch.is_grad_enabled() else backward(ctx, dy)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1, tensor.shape[-1])
