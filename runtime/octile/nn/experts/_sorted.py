"""Sorts choices into groups of whole tiles, and multiplies such rows, with no gradients."""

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
from octile.scaled import Scaled, ceil_div, round_up, scale_shape

_BLOCK = (TILE, TILE)
_SECTOR_BYTES = 32  # a GEMM takes a tenth longer on weights whose rows start inside a sector
_FUSED_FROM_ROWS = 64  # of an average expert, since the fused GEMM has only tiles of 128 rows
# Gathering slows a GEMM, but a token is then cast once and not once for each choice. That gains up
# to this many columns of the product for each of a token's choices.
_GATHERED_COLUMNS = 64
_NO_GATE = Activation("relu2", gated=False)  # with no gate, `gate_up` only gathers and multiplies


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
    return ends, rows, spare.index_put_((rows,), choices)[:-1]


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
    is_traced = needs_operator("weight", weight := weight.detach())
    run = torch.ops.octile.cast_weight if is_traced else _cast_weight
    data, scale, *transposed = run(weight, also_transposed)
    return Scaled(data, scale), transposed


def _cast_weight(weight: Tensor, also_transposed: bool) -> list[Tensor]:
    data, scale, *rest = results = _empty_weights(weight, also_transposed)
    if also_transposed:
        octile.quantize_both(weight, _BLOCK, out=((data, scale), (rest[0].mT, rest[1].mT)))
    else:
        octile.quantize(weight, _BLOCK, out=(data, scale))
    return results


def _empty_weights(weight: Tensor, also_transposed: bool) -> list[Tensor]:
    (experts, *sizes), results = weight.shape, []
    for n, k in [sizes] + [sizes[::-1]] * also_transposed:
        pitch = round_up(k, _SECTOR_BYTES)
        layout = (experts, n, k), (n * pitch, pitch, 1)
        results.append(weight.new_empty_strided(*layout, dtype=torch.float8_e4m3fn))
        results.append(weight.new_empty(scale_shape(layout[0], _BLOCK), dtype=torch.float32))
    return results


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


def gathers_in_gemm(weight: Tensor, top_k: int) -> bool:
    """Whether `gathered_product` is faster than `multiply` after a `gather_cast`."""
    return weight.shape[1] <= _GATHERED_COLUMNS * top_k


def gathered_product(
    x: Tensor, row_choices: Tensor, top_k: int, ends: Tensor, weight: Scaled
) -> Tensor:
    """The product of each sorted row's token with its expert's weight, in bfloat16."""
    is_traced = needs_operator("x rows ends weight", x, row_choices, ends, weight)
    run = torch.ops.octile.gathered_product if is_traced else _gathered_product
    product: Tensor = run(x, row_choices, top_k, ends, *weight)
    return product


def _gathered_product(
    x: Tensor, row_choices: Tensor, top_k: int, ends: Tensor, data: Tensor, scale: Tensor
) -> Tensor:
    weight = Scaled(data, scale)
    if gathers_in_gemm(data, top_k) and (
        results := _gathering_gemm(x, row_choices, top_k, ends, weight, None, _NO_GATE)
    ):
        return results[0]
    (rows,) = gather_cast(x, row_choices, top_k, True, False)
    return multiply(rows, weight, ends)


def _gathering_gemm(
    x: Tensor,
    row_choices: Tensor,
    top_k: int,
    ends: Tensor,
    weight: Scaled,
    bias: Tensor | None,
    activation: Activation,
) -> list[Tensor] | None:
    """Casts x and runs `kernels.gate_up`, or returns None where that is slower or can't run."""
    if not x.is_cuda or len(x) * top_k < _FUSED_FROM_ROWS * len(ends) or x.numel() > 2**31:
        return None
    # The loader reads a token's scales one after another, so they are row-major.
    scales = x.new_empty((len(x), ceil_div(x.shape[1], TILE)), dtype=torch.float32)
    tokens = octile.quantize(x, out=(weight.data.new_empty(x.shape), scales))
    row_tokens = ends.new_empty(len(row_choices))
    torch.div(row_choices.clamp(min=0), top_k, rounding_mode="floor", out=row_tokens)
    try:
        return [*kernels.gate_up(tokens, row_tokens, weight, whole_tiles(ends), bias, activation)]
    except UnsupportedError:  # a filtered build may lack the instance
        return None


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
    activation = check_activation(parse_activation(text))
    rows = x, row_choices, expert_ids.shape[1], ends
    fits = activation.gated and weight.shape[1] % TILE == 0
    if fits and (results := _gathering_gemm(*rows, Scaled(weight, scale), bias, activation)):
        return results
    product = _gathered_product(*rows, weight, scale)
    if bias is not None:
        add_expert_bias(product, expert_ids, row_choices, bias)
    return [product, *octile.silu_mul_quantize(product, activation=activation)]


def _fake_product(x: Tensor, ids: Tensor, rows: Tensor, ends: Tensor, *rest: Any) -> list[Tensor]:
    width, parts = rest[0].shape[1], check_activation(parse_activation(rest[-1])).parts
    return empty_activated(x, rows.shape[0], width, width // parts)


define("cast_weight(Tensor weight, bool also_transposed) -> Tensor[]", _cast_weight, _empty_weights)
define(
    "gathered_product(Tensor x, Tensor row_choices, SymInt top_k, Tensor ends, Tensor weight,"
    " Tensor scale) -> Tensor",
    _gathered_product,
    lambda x, rows, top_k, ends, weight, scale: empty_activated(
        x, rows.shape[0], weight.shape[1], None
    )[0],
)
define(
    "activated_product(Tensor x, Tensor expert_ids, Tensor row_choices, Tensor ends, Tensor weight,"
    " Tensor scale, Tensor? bias, str? activation) -> Tensor[]",
    _activated_product,
    _fake_product,
)
