"""Launches the casts that train experts. Their callers have checked the layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.activation import Activation, pack_activation
from octile.scaled import ceil_div

TILE = 128
_PARTS = ("data", "scale", "transposed_data", "transposed_scale")


def empty_casts(like: Tensor, rows: int, cols: int, plain: bool, transposed: bool) -> list[Tensor]:
    """The data and the column-major scales of a `[rows, cols]` matrix, then of its transpose."""
    tensors = []
    for lines, length in [(rows, cols)] * plain + [(cols, rows)] * transposed:
        tensors.append(like.new_empty((lines, length), dtype=torch.float8_e4m3fn))
        tensors.append(like.new_empty((ceil_div(length, TILE), lines), dtype=torch.float32).T)
    return tensors


def gather_quantize(
    x: Tensor, row_choices: Tensor, top_k: int, plain: bool, transposed: bool
) -> Sequence[Tensor]:
    inputs = {"x": _addressable(x), "row_choices": row_choices}
    key = ("gather", x.numel(), top_k, plain, transposed)
    if results := repeat(key, [*inputs.values()]):
        return results
    (tokens, cols), rows = x.shape, len(row_choices)
    args = abi.GatherArgs(rows, cols, tokens, top_k)
    args.x_row_stride, args.x_dtype = cols, abi.dtype_code(x.dtype)
    casts = empty_casts(x, rows, cols, plain, transposed)
    outputs = dict(zip(_fields("out", plain, transposed), casts, strict=True))
    function = abi.library().octile_gather_quantize
    return Launch(function, args, inputs, outputs, allocates=True).first(key)


def empty_gradients(gradient: Tensor, choices: int, plain: bool, transposed: bool) -> list[Tensor]:
    rows, inner = gradient.shape
    return [
        gradient.new_empty((ceil_div(inner, TILE), choices), dtype=torch.float32),
        *empty_casts(gradient, rows, 2 * inner, plain, transposed),
        *empty_casts(gradient, rows, inner, False, transposed),
    ]


def activation_gradient(
    gate_up: Tensor,
    gradient: Tensor,
    row_choices: Tensor,
    weights: Tensor,
    activation: Activation,
    plain: bool,
    transposed: bool,
) -> Sequence[Tensor]:
    """Returns the tensors of `empty_gradients`."""
    inputs = {"gate_up": _addressable(gate_up), "gradient": _addressable(gradient)}
    inputs |= {"row_choices": row_choices, "weights": weights.contiguous()}
    key = ("activation_gradient", gradient.numel(), activation, plain, transposed)
    if results := repeat(key, [*inputs.values()]):
        return results
    args = abi.ActivationGradientArgs(*gradient.shape, weights.numel())
    args.weights_dtype, args.activation = abi.dtype_code(weights.dtype), pack_activation(activation)
    fields = ["weight_gradients", *_fields("gate_up_gradient", plain, transposed)]
    fields += _fields("weighted", False, transposed)
    results = empty_gradients(gradient, weights.numel(), plain, transposed)
    outputs = dict(zip(fields, results, strict=True))
    function = abi.library().octile_activation_gradient
    return Launch(function, args, inputs, outputs, allocates=True).first(key)


def _fields(name: str, plain: bool, transposed: bool) -> list[str]:
    return [f"{name}.{part}" for part in _PARTS[:2] * plain + _PARTS[2:] * transposed]


def _addressable(matrix: Tensor) -> Tensor:
    matrix = matrix.contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix
