"""The casts of an expert layer's backward pass, on rows sorted into groups of whole tiles.

Each has a kernel, and a PyTorch version for the CPU and for sizes that the kernel doesn't take.
Padding is cast as zeros, since a weight's gradient sums over it.
"""

import torch
from torch import Tensor

import octile
from octile.activation import Activation, activation_text, check_activation, parse_activation
from octile.ops.cast.activation_reference import activation_slopes
from octile.ops.moe import training as kernels
from octile.ops.moe.training import TILE, empty_casts, empty_gradients
from octile.ops.registry import define
from octile.ops.tracing import needs_operator
from octile.scaled import Scaled


def gather_cast(
    x: Tensor, row_choices: Tensor, top_k: int, plain: bool, transposed: bool
) -> list[Scaled]:
    """The 1x128 casts of each row's token, if `plain`; and of the transpose, if `transposed`."""
    is_traced = needs_operator("x rows", x, row_choices)
    cast = torch.ops.octile.gather_cast if is_traced else _gather_cast
    return _pairs(cast(x, row_choices, top_k, plain, transposed))


def activation_backward(
    gate_up: Tensor,
    gradient: Tensor,
    row_choices: Tensor,
    weights: Tensor,
    activation: Activation | None,
    plain: bool,
    transposed: bool,
) -> tuple[Tensor, list[Scaled]]:
    """The backward pass of `weights[choice] * activation(gate_up[row])`.

    Returns the gradient of each routing weight, which is undefined for a dropped choice, and a list
    of casts. With `plain`, that has gate_up's gradient. With `transposed`, it has the transposes of
    that gradient and of the weighted activation.
    """
    tensors = gate_up, gradient, row_choices, weights
    is_traced = needs_operator("gate_up gradient rows weights", *tensors)
    derive = torch.ops.octile.activation_backward if is_traced else _activation_backward
    parts, *casts = derive(*tensors, activation_text(activation), plain, transposed)
    return parts.sum(0), _pairs(casts)


def _pairs(tensors: list[Tensor]) -> list[Scaled]:
    return [Scaled(tensors[i], tensors[i + 1]) for i in range(0, len(tensors), 2)]


def _gather_cast(
    x: Tensor, row_choices: Tensor, top_k: int, plain: bool, transposed: bool
) -> list[Tensor]:
    if x.is_cuda and row_choices.numel():
        return [*kernels.gather_quantize(x, row_choices, top_k, plain, transposed)]
    rows = x[row_choices.clamp(min=0) // max(top_k, 1)].masked_fill(row_choices[:, None] < 0, 0)
    return _cast_into(empty_casts(x, len(rows), x.shape[1], plain, transposed), rows, plain)


def _activation_backward(
    gate_up: Tensor,
    gradient: Tensor,
    row_choices: Tensor,
    weights: Tensor,
    text: str | None,
    plain: bool,
    transposed: bool,
) -> list[Tensor]:
    activation = check_activation(parse_activation(text))
    if gate_up.is_cuda and gradient.numel() and gradient.shape[1] % TILE == 0:
        inputs = gate_up, gradient, row_choices, weights
        return [*kernels.activation_gradient(*inputs, activation, plain, transposed)]
    parts, *casts = results = empty_gradients(gradient, weights.numel(), plain, transposed)
    padding = row_choices[:, None] < 0
    gate, up = gate_up.float().masked_fill(padding, 0).chunk(2, 1)
    gradient = gradient.float().masked_fill(padding, 0)
    value, *slopes = activation_slopes(activation, gate, up)
    row_weights = weights.flatten().float()[row_choices, None].masked_fill(padding, 0)
    # Rows of padding have the index -1, so they write to an extra last element.
    sums = parts.new_zeros(weights.numel() + 1).index_put_(
        (row_choices,), (value * gradient).sum(1)
    )
    parts.zero_()[0] = sums[:-1]
    count = 2 * (plain + transposed)
    derived = torch.cat([gradient * row_weights * slope for slope in slopes], 1)
    _cast_into(casts[:count], derived.bfloat16(), plain)
    _cast_into(casts[count:], (value * row_weights).bfloat16(), False)
    return results


def _cast_into(casts: list[Tensor], matrix: Tensor, plain: bool) -> list[Tensor]:
    pairs = _pairs(casts)
    if plain:
        octile.quantize(matrix, out=pairs.pop(0))
    for pair in pairs:
        octile.quantize(matrix, (TILE, 1), out=pair.T)
    return casts


define(
    "gather_cast(Tensor x, Tensor row_choices, SymInt top_k, bool plain, bool transposed)"
    " -> Tensor[]",
    _gather_cast,
    lambda x, rows, top_k, *wanted: empty_casts(x, rows.shape[0], x.shape[1], *wanted),
)
define(
    "activation_backward(Tensor gate_up, Tensor gradient, Tensor row_choices, Tensor weights,"
    " str? activation, bool plain, bool transposed) -> Tensor[]",
    _activation_backward,
    lambda gate_up, gradient, rows, weights, text, *wanted: empty_gradients(
        gradient, weights.numel(), *wanted
    ),
)
