"""Runs `route` and `combine`: by a kernel where one takes the sizes, and else by the reference."""

import math
from collections.abc import Sequence

from torch import Tensor

from octile._checks import INT32_MAX
from octile._native import abi
from octile._native.launch import Launch, repeat
from octile._native.memory import is_unit_stride
from octile.ops.route import reference
from octile.ops.route.reference import RouteSpec

_MOST_ALIGNMENT = 2**20  # the largest that a grouped GEMM takes


def route_now(expert_ids: Tensor, spec: RouteSpec) -> Sequence[Tensor]:
    """The tensor of the layout's groups, each row's token, and each choice's row."""
    expert_ids, key = expert_ids.contiguous(), (spec, expert_ids.numel())
    if results := repeat(key, (expert_ids,)):
        return results
    fits = spec.experts <= abi.MOST_EXPERTS and spec.alignment <= _MOST_ALIGNMENT
    rows = math.prod(spec.rows_shape(expert_ids))
    if not (fits and _has_kernel(expert_ids, expert_ids.numel(), rows)):
        return reference.route(expert_ids, spec)
    args = abi.RouteArgs(*expert_ids.shape, spec.experts)
    args.ids_dtype, args.layout = abi.dtype_code(expert_ids.dtype), abi.Layout[spec.layout.upper()]
    args.alignment = 0 if spec.layout == "masked" else spec.alignment
    args.capacity = spec.capacity or 0
    inputs = {"expert_ids": expert_ids}
    outputs = dict(zip(("groups", "row_tokens", "rows"), spec.allocate(expert_ids), strict=True))
    return Launch(abi.library().octile_route, args, inputs, outputs, allocates=True).first(key)


def combine_now(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    y = y.flatten(0, -2)
    if not is_unit_stride(y) or y.stride(0) < y.shape[1]:
        y = y.contiguous()
    inputs = y, rows.long().contiguous(), weights.contiguous()
    key = ("combine", y.numel())
    if results := repeat(key, inputs):
        return results[0]
    if not _has_kernel(y, *y.shape, rows.numel()):
        return reference.combine(y, rows, weights).contiguous()
    y_rows, cols = y.shape
    args = abi.CombineArgs(*rows.shape, cols)
    args.y_rows, args.y_row_stride = y_rows, y.stride(0) if y_rows > 1 else cols
    args.y_dtype, args.weights_dtype = abi.dtype_code(y.dtype), abi.dtype_code(weights.dtype)
    args.out = abi.Output(row_stride=cols, dtype=args.y_dtype)
    named = dict(zip(("y", "rows", "weights"), inputs, strict=True))
    outputs = {"out.data": y.new_empty(len(rows), cols)}
    return Launch(abi.library().octile_combine, args, named, outputs, allocates=True).first(key)[0]


def _has_kernel(tensor: Tensor, *sizes: int) -> bool:
    return tensor.is_cuda and all(0 < size <= INT32_MAX for size in sizes)
