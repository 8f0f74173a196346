"""The casts of an expert layer's backward pass, on rows sorted into groups of whole tiles.

Each has a kernel, and a PyTorch version for the CPU. Padding is cast as zeros, since a weight's
gradient sums over it. Given the groups' `ends`, a cast also sums each group's rows in float32,
which is the gradient of a bias.
"""

from typing import Any

import torch
from torch import Tensor

import octile
from octile.activation import Activation, activation_text, check_activation, parse_activation
from octile.ops.cast.activation_reference import activation_slopes
from octile.ops.moe import training as kernels
from octile.ops.moe.training import TILE, empty_gathered, empty_gradients
from octile.ops.registry import define
from octile.ops.tracing import needs_operator
from octile.scaled import Scaled


def gather_cast(
    x: Tensor,
    row_choices: Tensor,
    top_k: int,
    plain: bool,
    transposed: bool,
    *,
    by_choice: bool = False,
    ends: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[Any]:
    """The 1x128 casts of each row's token, if `plain`; and of the transpose, if `transposed`.

    With `by_choice`, the plain cast has a row for each choice instead. With `ends`, the groups'
    sums follow the casts, and `weights` may give each choice a factor in them.
    """
    if not (plain or transposed) and ends is None:
        return []
    is_traced = needs_operator("x rows weights", x, row_choices, weights)
    cast = torch.ops.octile.gather_cast if is_traced else _gather_cast
    return _pairs(cast(x, row_choices, top_k, plain, transposed, by_choice, ends, weights))


def activation_backward(
    gate_up: Tensor,
    gradient: Tensor,
    row_choices: Tensor,
    weights: Tensor,
    activation: Activation | None,
    plain: bool,
    transposed: bool,
    ends: Tensor | None = None,
) -> tuple[Tensor, list[Any]]:
    """The backward pass of `weights[choice] * activation(gate_up[row])`.

    Returns the gradient of each routing weight, which is undefined for a dropped choice, and a list
    of casts. With `plain`, that has gate_up's gradient. With `transposed`, it has the transposes of
    that gradient and of the weighted activation. With `ends`, that gradient's sums follow.
    """
    tensors = gate_up, gradient, row_choices, weights
    is_traced = needs_operator("gate_up gradient rows weights", *tensors)
    derive = torch.ops.octile.activation_backward if is_traced else _activation_backward
    parts, *casts = derive(*tensors, activation_text(activation), plain, transposed, ends)
    return parts.sum(0), _pairs(casts)


def _pairs(tensors: list[Tensor]) -> list[Any]:
    """Pairs each data tensor with its scales. A last tensor of sums stays single."""
    count = len(tensors) // 2
    return [Scaled(*tensors[2 * i : 2 * i + 2]) for i in range(count)] + [*tensors[2 * count :]]


def _gather_cast(
    x: Tensor,
    row_choices: Tensor,
    top_k: int,
    plain: bool,
    transposed: bool,
    by_choice: bool = False,
    ends: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[Tensor]:
    wanted, sums = (plain, transposed, by_choice), ends is not None
    if x.is_cuda and row_choices.numel():
        results = [*kernels.gather_quantize(x, row_choices, top_k, wanted, sums, weights)]
        return _with_group_sums(results, ends)
    padding = row_choices[:, None] < 0
    rows = x[row_choices.clamp(min=0) // max(top_k, 1)].masked_fill(padding, 0)
    results = empty_gathered(x, len(rows), top_k, *wanted)
    _cast_into(results[: 2 * plain], x.repeat_interleave(top_k, 0) if by_choice else rows, plain)
    _cast_into(results[2 * plain :], rows, False)
    if weights is not None:
        rows = rows * _row_weights(weights, row_choices)
    return _with_group_sums(results + [_tile_sums(rows)] * sums, ends)


def _activation_backward(
    gate_up: Tensor,
    gradient: Tensor,
    row_choices: Tensor,
    weights: Tensor,
    text: str | None,
    plain: bool,
    transposed: bool,
    ends: Tensor | None = None,
) -> list[Tensor]:
    activation, sums = check_activation(parse_activation(text)), ends is not None
    if gate_up.is_cuda and gradient.numel():
        inputs = gate_up, gradient, row_choices, weights
        results = [*kernels.activation_gradient(*inputs, activation, plain, transposed, sums)]
        return _with_group_sums(results, ends)
    parts, *casts = results = empty_gradients(gate_up, gradient, weights.numel(), plain, transposed)
    padding = row_choices[:, None] < 0
    halves = gate_up.float().masked_fill(padding, 0).chunk(activation.parts, 1)
    gradient = gradient.float().masked_fill(padding, 0)
    value, *slopes = activation_slopes(activation, *halves)
    row_weights = _row_weights(weights, row_choices)
    # Rows of padding have the index -1, so they write to an extra last element.
    dots = parts.new_zeros(weights.numel() + 1).index_put_(
        (row_choices,), (value * gradient).sum(1)
    )
    parts.zero_()[0] = dots[:-1]
    count = 2 * (plain + transposed)
    derived = torch.cat([gradient * row_weights * slope for slope in slopes], 1).bfloat16()
    _cast_into(casts[:count], derived, plain)
    _cast_into(casts[count:], (value * row_weights).bfloat16(), False)
    return _with_group_sums(results + [_tile_sums(derived)] * sums, ends)


def _row_weights(weights: Tensor, row_choices: Tensor) -> Tensor:
    return weights.flatten().float()[row_choices, None].masked_fill(row_choices[:, None] < 0, 0)


def _cast_into(casts: list[Tensor], matrix: Tensor, plain: bool) -> None:
    pairs = _pairs(casts)
    if plain:
        octile.quantize(matrix, out=pairs.pop(0))
    for pair in pairs:
        octile.quantize(matrix, (TILE, 1), out=pair.T)


def _tile_sums(matrix: Tensor) -> Tensor:
    return matrix.unflatten(0, (len(matrix) // TILE, TILE)).sum(1, dtype=torch.float32)


def _with_group_sums(results: list[Tensor], ends: Tensor | None) -> list[Tensor]:
    """With `ends`, the last result holds each tile's sums. This adds them up for each group."""
    if ends is None:
        return results
    *casts, tiles = results
    if not len(tiles):
        return [*casts, tiles.new_zeros(len(ends), tiles.shape[1])]
    bounds = torch.nn.functional.pad((ends + (TILE - 1)) // TILE, (1, 0))
    return [*casts, torch.segment_reduce(tiles, "sum", offsets=bounds, unsafe=True)]


def _empty_sums(matrix: Tensor, ends: Tensor | None) -> list[Tensor]:
    if ends is None:
        return []
    return [matrix.new_empty((ends.shape[0], matrix.shape[1]), dtype=torch.float32)]


def _fake_gather(
    x: Tensor,
    rows: Tensor,
    top_k: int,
    plain: bool,
    transposed: bool,
    by_choice: bool = False,
    ends: Tensor | None = None,
    weights: Tensor | None = None,
) -> list[Tensor]:
    casts = empty_gathered(x, rows.shape[0], top_k, plain, transposed, by_choice)
    return casts + _empty_sums(x, ends)


def _fake_backward(
    gate_up: Tensor, gradient: Tensor, rows: Tensor, weights: Tensor, text: str, *rest: Any
) -> list[Tensor]:
    casts = empty_gradients(gate_up, gradient, weights.numel(), *rest[:2])
    return casts + _empty_sums(gate_up, rest[2] if rest[2:] else None)


define(
    "gather_cast(Tensor x, Tensor row_choices, SymInt top_k, bool plain, bool transposed,"
    " bool by_choice=False, Tensor? ends=None, Tensor? weights=None) -> Tensor[]",
    _gather_cast,
    _fake_gather,
)
define(
    "activation_backward(Tensor gate_up, Tensor gradient, Tensor row_choices, Tensor weights,"
    " str? activation, bool plain, bool transposed, Tensor? ends=None) -> Tensor[]",
    _activation_backward,
    _fake_backward,
)
