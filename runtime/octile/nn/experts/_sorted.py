"""Sorts choices into groups of whole tiles, and multiplies such rows, with no gradients."""

import contextlib
from typing import Any

import torch
from torch import Tensor

import octile
from octile.activation import Activation, activation_text, check_activation, parse_activation
from octile.errors import UnsupportedError
from octile.formats import Weight
from octile.nn.experts._casts import gather_cast
from octile.ops.moe import training as kernels
from octile.ops.moe.training import TILE, empty_activated
from octile.ops.registry import define
from octile.ops.route.launch import combine_now, route_now
from octile.ops.route.reference import RouteSpec
from octile.ops.tracing import needs_operator
from octile.scaled import Scaled, ceil_div

_BLOCK = (TILE, TILE)
_FUSED_FROM_ROWS = 64  # of an average expert, since the fused GEMM has only tiles of 128 rows


def sort_choices(expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's end, each choice's row, and each row's choice or -1. Groups start on tiles."""
    # Here and in `combine`, the public call has checks that Dynamo bans in a backward pass.
    spec = RouteSpec(experts, "offsets", TILE, None)
    if needs_operator("expert_ids", expert_ids):
        ends, tokens, rows = torch.ops.octile.route(expert_ids, *spec)
    else:
        ends, tokens, rows = route_now(expert_ids, spec)
    choices = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
    # Dropped choices have the row -1, so they write to an extra last element.
    spare = rows.new_full((tokens.shape[0] + 1,), -1)
    return ends, rows, spare.index_put((rows,), choices)[:-1]


def whole_tiles(ends: Tensor) -> Tensor:
    """The ends with each group's padding, for the GEMMs that take no alignment."""
    return (ends + (TILE - 1)) & -TILE


def multiply(a: Scaled, b: Weight, ends: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return octile.grouped_gemm(a, b, octile.Offsets(ends, TILE), out_dtype=dtype)


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    is_traced = needs_operator("y rows weights", y, rows, weights)
    result: Tensor = (torch.ops.octile.combine if is_traced else combine_now)(y, rows, weights)
    return result


def cast_weight(weight: Tensor, also_transposed: bool) -> tuple[Scaled, list[Tensor]]:
    if not also_transposed:
        return octile.quantize(weight, _BLOCK), []
    plain, column_major = octile.quantize_both(weight, _BLOCK)
    return plain, [column_major.data.mT, column_major.scale.mT]


def add_bias(y: Tensor, row_groups: Tensor, groups: int, bias: Tensor | None) -> Tensor:
    """Adds to a new product in place, and zeroes its rows of no group. For operators' kernels."""
    if y.is_cuda and y.numel():
        kernels.add_group_bias(y, row_groups, groups, bias)
        return y
    if bias is not None:
        y.copy_(y + bias.float()[row_groups.clamp(0, groups - 1)])
    return y.masked_fill_(((row_groups < 0) | (row_groups >= groups))[:, None], 0)


def add_expert_bias(y: Tensor, expert_ids: Tensor, row_choices: Tensor, bias: Tensor) -> Tensor:
    """`add_bias` for sorted choices. Padding takes any expert's."""
    return add_bias(y, expert_ids.flatten()[row_choices].int(), len(bias), bias)


def activated_product(
    x: Tensor,
    expert_ids: Tensor,
    row_choices: Tensor,
    ends: Tensor,
    weight: Scaled,
    bias: Tensor | None,
    activation: Activation | None,
) -> tuple[Tensor, Scaled]:
    """The sorted rows' first product with its bias, in bfloat16, and the cast of its activation."""
    tensors = x, expert_ids, row_choices, ends, *weight, bias
    is_traced = needs_operator("x ids rows ends weight scale bias", *tensors)
    run = torch.ops.octile.activated_product if is_traced else _activated_product
    product, data, scale = run(*tensors, activation_text(activation))
    return product, Scaled(data, scale)


def _activated_product(
    x: Tensor,
    expert_ids: Tensor,
    row_choices: Tensor,
    ends: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    text: str | None,
) -> list[Tensor]:
    activation, (experts, width, hidden) = check_activation(parse_activation(text)), weight.shape
    top_k, has_rows = expert_ids.shape[1], expert_ids.numel() >= _FUSED_FROM_ROWS * experts
    fits = activation.gated and width % TILE == 0 and x.numel() <= 2**31
    if x.is_cuda and has_rows and fits:
        # The loader reads a token's scales one after another, so they are row-major.
        scales = x.new_empty((len(x), ceil_div(hidden, TILE)), dtype=torch.float32)
        tokens = octile.quantize(x, out=(weight.new_empty(x.shape), scales))
        row_tokens = ends.new_empty(len(row_choices))
        torch.div(row_choices.clamp(min=0), top_k, rounding_mode="floor", out=row_tokens)
        operands = tokens, row_tokens, Scaled(weight, scale), whole_tiles(ends)
        with contextlib.suppress(UnsupportedError):  # a filtered build may lack the instance
            return [*kernels.gate_up(*operands, bias, activation)]
    (rows,) = gather_cast(x, row_choices, top_k, True, False)
    product = multiply(rows, Scaled(weight, scale), ends)
    del rows
    if bias is not None:
        add_expert_bias(product, expert_ids, row_choices, bias)
    return [product, *octile.silu_mul_quantize(product, activation=activation)]


def _fake_product(x: Tensor, ids: Tensor, rows: Tensor, ends: Tensor, *rest: Any) -> list[Tensor]:
    width, parts = rest[0].shape[1], check_activation(parse_activation(rest[-1])).parts
    return empty_activated(x, rows.shape[0], width, width // parts)


define(
    "activated_product(Tensor x, Tensor expert_ids, Tensor row_choices, Tensor ends, Tensor weight,"
    " Tensor scale, Tensor? bias, str? activation) -> Tensor[]",
    _activated_product,
    _fake_product,
)
