"""Runs each pass of an eager linear layer as one cached `Chain`, since host time limits it.

The tensors are plain, checked and not empty. Inputs and gradients keep their leading dimensions.
The results equal those of the traced path, bit for bit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from octile._native.launch import repeat
from octile.nn._operands import Steps, cast_layouts, operand, transposes_exactly, typed
from octile.ops.cast.launch import prepare_dequantize
from octile.ops.cast.weights import empty_transpose, prepare_transpose
from octile.ops.gemm.operands import LEADING_AND_ROWS, merges
from octile.ops.tracing import PLAIN_TYPES, check_unbatched, is_tracing
from octile.scaled import Scaled, round_up

_ALIGNMENT = 128  # of each kept cast, in bytes
_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor


def forward(
    check: Callable[..., None],
    tensors: tuple[Tensor, ...],
    dtype: torch.dtype,
    needs_x: bool,
    needs_weight: bool,
) -> Sequence[Tensor]:
    """The result and, if x or the weight needs a gradient, the bytes that `kept_casts` reads.

    `tensors` are x, the weight and any bias. `check` runs only if no launch is cached for them.
    """
    x, weight = tensors[:2]
    key = ("linear_forward", x.numel(), weight.numel(), len(tensors), dtype, needs_x, needs_weight)
    if results := repeat(key, tensors):
        return results
    check(*tensors)
    if not (merges(x, LEADING_AND_ROWS) and all(each.is_contiguous() for each in tensors[2:])):
        tensors = x.contiguous(), weight, *[each.contiguous() for each in tensors[2:]]
        return forward(check, tensors, dtype, needs_x, needs_weight)
    steps, y = Steps(), x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    matrix, *others = views = [_matrix(x), *[each.detach() for each in tensors[1:]]]
    sizes = len(matrix), len(weight), weight.shape[1], needs_x, needs_weight
    kept = x.new_empty(_kept_layouts(*sizes)[1], dtype=torch.uint8)
    casts = kept_casts(kept, *sizes)
    a = steps.cast(matrix, 1, True, needs_weight, casts[2 * needs_x :])
    b = steps.cast(others[0], 128, True, needs_x, casts[: 2 * needs_x])
    steps.multiply(Scaled(*a[:2]), Scaled(*b[:2]), _matrix(y), *others[1:])
    return steps.run(key, tensors, [[each] for each in views], [y, kept] if casts else [y])


def kept_casts(kept: Tensor, *sizes: Any) -> list[Tensor]:
    """The weight's transposed cast if x needs a gradient, and then likewise x's.

    They share one tensor, since each tensor costs the host microseconds to allocate and to save.
    `sizes` are M, N, K, and whether x and the weight need gradients.
    """
    return [
        kept[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        for start, shape, dtype in _kept_layouts(*sizes)[0]
    ]


def _kept_layouts(
    m: int, n: int, k: int, needs_x: bool, needs_weight: bool
) -> tuple[list[tuple[int, tuple[int, ...], torch.dtype]], int]:
    """Each tensor's first byte, shape and type, and the bytes of all."""
    casts = cast_layouts((n, k), 128, False, needs_x) + cast_layouts((m, k), 1, False, needs_weight)
    layouts, end = [], 0
    for shape, _, dtype in casts:
        layouts.append((start := round_up(end, _ALIGNMENT), shape, dtype))
        end = start + math.prod(shape) * dtype.itemsize
    return layouts, end


def backward(
    dy: Tensor, kept: Tensor, k: int, x_dtype: torch.dtype | None, dtype: torch.dtype | None
) -> Sequence[Tensor]:
    """The gradients of x and of the weight, each if it has a type, from what `forward` gave."""
    key = ("linear_backward", dy.numel(), k, x_dtype, dtype)
    if results := repeat(key, (dy, kept)):
        return results
    if not merges(dy, LEADING_AND_ROWS):
        return backward(dy.contiguous(), kept, k, x_dtype, dtype)
    steps, matrix, needs = Steps(), _matrix(dy), (x_dtype is not None, dtype is not None)
    casts, saved = steps.cast(matrix, 1, *needs), kept_casts(kept, *matrix.shape, k, *needs)
    views, results = [], []
    if x_dtype is not None:
        views += saved[:2]
        results.append(dy.new_empty((*dy.shape[:-1], k), dtype=x_dtype))
        steps.multiply(Scaled(*casts[:2]), Scaled(*saved[:2]), _matrix(results[0]))
    if dtype is not None:
        views += (b := operand(*saved[-2:]))
        results.append(dy.new_empty((dy.shape[-1], k), dtype=dtype))
        steps.multiply(operand(*casts[-2:]), b, results[-1])
    return steps.run(key, (dy, kept), [[matrix], views], results)


def frozen_backward(
    dy: Tensor, weight: Sequence[Tensor], layout: str | None, dtype: torch.dtype
) -> Tensor | None:
    """The gradient of x, or None if no kernel reads the weight as it lies."""
    if not transposes_exactly(weight):
        key: Any = ("frozen_values", weight[0].numel(), len(weight), layout, dy.dtype)
        if not (values := repeat(key, weight)):
            if not (launch := prepare_dequantize(typed(weight, layout), dy.dtype)):
                return None
            values = launch.given_as(weight).first(key)
        dx = dy.matmul(values[0])
        return dx if dx.dtype is dtype else dx.to(dtype)
    check_unbatched(dy)
    data, scale = weight
    key = ("frozen_backward", dy.numel(), data.numel(), dtype)
    if results := repeat(key, (dy, data, scale)):
        return results[0]
    if not merges(dy, LEADING_AND_ROWS):
        return frozen_backward(dy.contiguous(), weight, layout, dtype)
    steps, views = Steps(), [_matrix(dy), data, scale.T]
    b, dx = empty_transpose(data), dy.new_empty((*dy.shape[:-1], data.shape[1]), dtype=dtype)
    a = Scaled(*steps.cast(views[0], 1, True, False))
    steps.launches.append(prepare_transpose(data, b))
    steps.multiply(a, Scaled(b, views[2]), _matrix(dx))
    return steps.run(key, (dy, data, scale), [[each] for each in views], [dx])[0]


def can_run(*tensors: Tensor) -> bool:
    """Whether nothing traces, and `are_plain`."""
    return not is_tracing() and are_plain(tensors)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether all are plain CUDA tensors with elements."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cuda or not tensor.numel():
            return False
        if _is_wrapper(tensor):  # it has outlived a transform of `torch.func`
            return False
    return True


def direct_apply(function: Any) -> Callable[..., Tensor]:
    """`function.apply` for a first derivative, without PyTorch's Python around the two passes.

    PyTorch's wrapper of `apply` only serves `torch.func`, which never runs these functions. That of
    the backward pass only chooses between `backward` and `vjp`. `once_differentiable` is skipped
    too, where the backward pass records nothing.
    """
    backward, guarded = function.backward, once_differentiable(function.backward)

    def first_derivative(ctx: Any, dy: Tensor) -> Any:
        return guarded(ctx, dy) if torch.is_grad_enabled() else backward(ctx, dy)

    function.backward = staticmethod(first_derivative)
    function._backward_cls.apply = first_derivative
    apply: Callable[..., Tensor] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1, tensor.shape[-1])
