"""A linear layer for each group of sorted rows, with its three products in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

import octile
from octile.errors import ArgumentError
from octile.groups import as_int32
from octile.nn._buffers import call_with_buffers, target_of
from octile.nn._operands import K_MULTIPLE, result_dtype
from octile.nn.experts._casts import gather_cast
from octile.nn.experts._gradients import records_gradient, weight_gradient
from octile.nn.experts._sorted import add_bias, cast_weight, sort_choices, whole_tiles
from octile.ops.registry import define, define_differentiable
from octile.ops.tracing import check_local, check_unbatched, is_exporting, needs_operator
from octile.scaled import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Scaled,
    check_devices,
    check_shaped,
    check_tensor,
)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """`octile.linear` with `weight[g]` and `bias[g]` on the rows `ends[g - 1]:ends[g]` of `x`.

    Rows past the last end may hold anything, in `x` and in the result's gradient. They add to no
    gradient, and are zeros in the result and in x's gradient. No scale is shared between groups.

    Args:
        x: `[M, K]`. The result is `[M, N]`, in x's type or autocast's.
        weight, bias: `[G, N, K]` and `[G, N]`.
        ends: `[G]`, int32 or int64, as for `Offsets` with no alignment. The host never reads it.
        weight_grad: As for `octile.linear`. With it, N and K must be multiples of 16.
    """
    _check(x, weight, ends, bias)
    _, n, k = weight.shape
    if n % K_MULTIPLE or k % K_MULTIPLE:
        if weight_grad is not None:
            raise ArgumentError(
                f"weight has N = {n} and K = {k}, but with weight_grad both must be multiples of "
                f"{K_MULTIPLE}; pad the weight with zeros"
            )
        rows, columns = (0, -n % K_MULTIPLE), (0, -k % K_MULTIPLE)
        padded = pad(x, columns), pad(weight, columns + rows), ends
        return grouped_linear(*padded, None if bias is None else pad(bias, rows))[:, :n]
    arguments = x, weight, as_int32(ends), bias, result_dtype(x)
    if weight_grad is not None:
        buffers: Any = {"weight_grad": (weight_grad, weight)}
        return call_with_buffers(_differentiable, buffers, *arguments)
    y: Tensor = (torch.ops.octile.grouped_linear if is_exporting() else _differentiable)(*arguments)
    return y


def _check(x: Tensor, weight: Tensor, ends: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("x", x), ("weight", weight)):
        check_tensor(name, tensor, FLOAT_DTYPES)
        check_local(name, tensor)
    if x.dim() != 2 or weight.dim() != 3 or x.shape[1] != weight.shape[2] or not weight.numel():
        raise ArgumentError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but they must be "
            "[M, K] and [G, N, K], with G, N and K above 0"
        )
    check_shaped("ends", ends, INDEX_DTYPES, weight.shape[:1], "one for each matrix of the weight")
    check_local("ends", ends)
    if bias is not None:
        check_shaped("bias", bias, FLOAT_DTYPES, weight.shape[:2], "the weight's [G, N]")
        check_local("bias", bias)
    check_devices("x", {"x": x, "weight": weight, "ends": ends, "bias": bias})


def _differentiable(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    buffer: Tensor | None = None,
) -> Tensor:
    if not records_gradient(x, weight, bias):
        return _forward(x, weight, ends, bias, dtype)[0]
    y: Tensor = _GroupedLinear.apply(x, weight, ends, bias, dtype, buffer)
    return y


def _forward(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs_x: bool = False,
    needs_weight: bool = False,
) -> list[Tensor]:
    """The result, followed by what the backward pass needs.

    Rows are multiplied where they lie. Only the transposes, whose blocks run across the rows, are
    laid out with each group on whole tiles.
    """
    ends = ends.cummax(0).values  # as the GEMM reads them
    rows = torch.arange(x.shape[0], dtype=ends.dtype, device=x.device)
    row_groups = torch.searchsorted(ends, rows, right=True, out_int32=True)
    sorted_ends, _, row_choices = sort_choices(row_groups[:, None], weight.shape[0])
    casts = gather_cast(x, row_choices, 1, True, needs_weight, by_choice=True)
    b, saved = cast_weight(weight, needs_x)
    y = _multiply(casts[0], b, ends, row_groups, bias, dtype)
    return [y, ends, row_groups, sorted_ends, row_choices, *saved, *(casts[1] if casts[1:] else ())]


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        ends: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        buffer: Tensor | None,
    ) -> Tensor:
        y, *saved = _forward(x, weight, ends, bias, dtype, *ctx.needs_input_grad[:2])
        ctx.save_for_backward(*saved)
        ctx.dtypes = (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        ctx.buffer = buffer
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        check_unbatched(dy)
        ends, row_groups, sorted_ends, row_choices, *saved = ctx.saved_tensors
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        needs_x, _, _, needs_bias = ctx.needs_input_grad[:4]
        target = target_of(ctx, 1, weight_dtype, ctx.buffer)
        casts = gather_cast(
            *(dy, row_choices, 1, needs_x, target is not None),
            by_choice=True,
            ends=sorted_ends if needs_bias else None,
        )
        dbias = casts.pop().to(bias_dtype) if needs_bias else None
        dx = dweight = None
        if needs_x:
            dx = _multiply(casts.pop(0), Scaled(*saved[:2]), ends, row_groups, None, x_dtype)
        if target is not None:
            x_cast = Scaled(*saved[-2:])
            dweight = weight_gradient(casts[0], x_cast, whole_tiles(sorted_ends), target)
        return dx, dweight, None, dbias, None, None


def _multiply(
    a: Scaled, b: Scaled, ends: Tensor, row_groups: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    is_traced = needs_operator("x weight ends bias", a, b, ends, bias)
    run = torch.ops.octile.grouped_product if is_traced else _product
    y: Tensor = run(*a, *b, ends, row_groups, bias, dtype)
    return y


def _product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *rest: Any) -> Tensor:
    ends, row_groups, bias, dtype = rest
    y = octile.grouped_gemm((a, a_scale), (b, b_scale), octile.Offsets(ends), out_dtype=dtype)
    return add_bias(y, row_groups, len(b), bias)


define(
    "grouped_product(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends,"
    " Tensor row_groups, Tensor? bias, ScalarType dtype) -> Tensor",
    _product,
    lambda a, a_scale, b, *rest: a.new_empty((a.shape[0], b.shape[1]), dtype=rest[-1]),
)
define_differentiable(
    "grouped_linear(Tensor x, Tensor weight, Tensor ends, Tensor? bias, ScalarType dtype)"
    " -> Tensor",
    _differentiable,
)
