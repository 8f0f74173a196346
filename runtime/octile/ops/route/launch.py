"""The checks of `route` and `combine`, and their launches."""

import math
from ctypes import sizeof
from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import INT32_MAX, check_choice, check_int
from octile._native import abi
from octile._native.launch import Launch, repeat
from octile._native.memory import is_unit_stride
from octile.errors import ArgumentError
from octile.groups import INDICES_ALIGNMENTS
from octile.scaled import FLOAT_DTYPES, INDEX_DTYPES, check_devices, check_tensor

_DEFAULT_ALIGNMENTS = {"offsets": 1, "indices": 128, "masked": 1}
_MOST_ALIGNMENT = 2**20  # the largest that a grouped GEMM takes

# The tensor of the layout's groups, each row's token, and each choice's row.
Routed = tuple[Tensor, Tensor, Tensor]


class RouteSpec(NamedTuple):
    """The checked settings of `route`."""

    experts: int
    layout: str
    alignment: int
    capacity: int | None

    def rows_shape(self, expert_ids: Tensor) -> tuple[int, ...]:
        """The operand's shape without its columns. Sizes may be symbolic."""
        tokens, top_k = expert_ids.shape
        if self.layout == "masked":
            return self.experts, tokens if self.capacity is None else self.capacity
        choices = tokens * top_k
        # Dynamo must not trace this, since PyTorch 2.11 cannot compile a call of sym_min.
        most_padding = torch.sym_min(choices, self.experts) * (self.alignment - 1)
        return ((choices + most_padding) // self.alignment * self.alignment,)

    def allocate(self, expert_ids: Tensor) -> Routed:
        shape = self.rows_shape(expert_ids)
        return (
            expert_ids.new_empty(
                shape if self.layout == "indices" else (self.experts,), dtype=torch.int32
            ),
            expert_ids.new_empty(shape, dtype=torch.int64),
            expert_ids.new_empty(expert_ids.shape, dtype=torch.int64),
        )


def check_route(
    expert_ids: Tensor, num_experts: int, layout: str, alignment: int | None, capacity: int | None
) -> RouteSpec:
    check_tensor("expert_ids", expert_ids, INDEX_DTYPES)
    if expert_ids.dim() != 2:
        raise ArgumentError(
            f"expert_ids has shape {tuple(expert_ids.shape)}, but must be [tokens, top_k]"
        )
    check_choice("layout", layout, _DEFAULT_ALIGNMENTS)
    unused, value = ("alignment", alignment) if layout == "masked" else ("capacity", capacity)
    if value is not None:
        raise ArgumentError(f"the {layout} layout has no {unused}; leave it out")
    check_int("num_experts", num_experts, 1)
    if alignment is not None:
        check_int("alignment", alignment, 1)
        if layout == "indices":
            check_choice("alignment", alignment, INDICES_ALIGNMENTS)
    if capacity is not None:
        check_int("capacity", capacity, 1)
    return RouteSpec(num_experts, layout, alignment or _DEFAULT_ALIGNMENTS[layout], capacity)


def check_combine(y: Tensor, weights: Tensor, tokens: Tensor, rows: Tensor) -> None:
    check_tensor("y", y, FLOAT_DTYPES)
    check_tensor("weights", weights, FLOAT_DTYPES)
    if y.shape[:-1] != tokens.shape or weights.shape != rows.shape:
        raise ArgumentError(
            f"y and weights have shapes {tuple(y.shape)} and {tuple(weights.shape)}, but this "
            f"routing has {tuple(tokens.shape)} rows and {tuple(rows.shape)} choices"
        )
    check_devices("the routing", {"the routing": rows, "y": y, "weights": weights})


def route(expert_ids: Tensor, spec: RouteSpec) -> Routed | None:
    """Returns None for sizes that the kernel doesn't take."""
    expert_ids, key = expert_ids.contiguous(), (spec, expert_ids.numel())
    if results := repeat(key, (expert_ids,)):
        return results[0], results[1], results[2]
    sizes = expert_ids.numel(), math.prod(spec.rows_shape(expert_ids))
    if spec.experts > abi.MOST_EXPERTS or spec.alignment > _MOST_ALIGNMENT:
        return None
    if not all(0 < size <= INT32_MAX for size in sizes):
        return None
    args = abi.RouteArgs(sizeof(abi.RouteArgs), *expert_ids.shape, spec.experts)
    args.ids_dtype, args.layout = abi.dtype_code(expert_ids.dtype), abi.Layout[spec.layout.upper()]
    args.alignment = 0 if spec.layout == "masked" else spec.alignment
    args.capacity = spec.capacity or 0
    routed = spec.allocate(expert_ids)
    outputs = dict(zip(("groups", "row_tokens", "rows"), routed, strict=True))
    launch = Launch(
        abi.library().octile_route, args, {"expert_ids": expert_ids}, outputs, allocates=True
    )
    launch.first(key, [expert_ids, *routed])
    return routed


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor | None:
    """Returns None if there is nothing to add, or more than the kernel takes."""
    y = y.flatten(0, -2)
    if not is_unit_stride(y) or y.stride(0) < y.shape[1]:
        y = y.contiguous()
    inputs = y, rows.long().contiguous(), weights.contiguous()
    key = ("combine", y.numel())
    if results := repeat(key, inputs):
        return results[0]
    if not all(0 < size <= INT32_MAX for size in (*y.shape, rows.numel())):
        return None
    y_rows, cols = y.shape
    out = y.new_empty(len(rows), cols)
    args = abi.CombineArgs(sizeof(abi.CombineArgs), *rows.shape, cols)
    args.y_rows, args.y_row_stride = y_rows, y.stride(0) if y_rows > 1 else cols
    args.y_dtype, args.weights_dtype = abi.dtype_code(y.dtype), abi.dtype_code(weights.dtype)
    args.out = abi.Output(row_stride=cols, dtype=args.y_dtype)
    named = dict(zip(("y", "rows", "weights"), inputs, strict=True))
    launch = Launch(abi.library().octile_combine, args, named, {"out.data": out}, allocates=True)
    launch.first(key, [*inputs, out])
    return out
