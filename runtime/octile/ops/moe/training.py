"""Launches the kernels that train experts. Their callers have checked the layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.activation import Activation, pack_activation
from octile.dispatch import contiguous_operand
from octile.ops.gemm.operands import LEADING, ROWS, set_strides
from octile.scaled import Scaled, ceil_div, round_up

TILE = 128
_PARTS = ("data", "scale", "transposed_data", "transposed_scale")


def empty_casts(like: Tensor, rows: int, cols: int, plain: bool, transposed: bool) -> list[Tensor]:
    """The data and the column-major scales of a `[rows, cols]` matrix, then of its transpose."""
    tensors = []
    for lines, length in [(rows, cols)] * plain + [(cols, rows)] * transposed:
        tensors.append(like.new_empty((lines, length), dtype=torch.float8_e4m3fn))
        layout = (lines, ceil_div(length, TILE)), (1, round_up(lines, 4))
        tensors.append(like.new_empty_strided(*layout, dtype=torch.float32))
    return tensors


def empty_gathered(
    x: Tensor, rows: int, top_k: int, plain: bool, transposed: bool, by_choice: bool
) -> list[Tensor]:
    tokens, cols = x.shape
    first = empty_casts(x, tokens * top_k if by_choice else rows, cols, plain, False)
    return first + empty_casts(x, rows, cols, False, transposed)


def gather_quantize(
    x: Tensor,
    row_choices: Tensor,
    top_k: int,
    wanted: tuple[bool, bool, bool],
    sums: bool,
    weights: Tensor | None,
) -> Sequence[Tensor]:
    """Returns the tensors of `empty_gathered`, whose last arguments are `wanted`.

    With `sums`, the sum of each tile's rows follows, each times its choice's weight if given.
    """
    inputs = {"x": _addressable(x), "row_choices": row_choices}
    inputs |= {} if weights is None else {"weights": weights.contiguous()}
    key = ("gather", x.numel(), top_k, wanted, sums, len(inputs))
    if results := repeat(key, [*inputs.values()]):
        return results
    (tokens, cols), rows, (plain, transposed, by_choice) = x.shape, len(row_choices), wanted
    args = abi.GatherArgs(rows, cols, tokens, top_k, by_choice=by_choice)
    args.x_row_stride, args.x_dtype = cols, abi.dtype_code(x.dtype)
    args.weights_dtype = 0 if weights is None else abi.dtype_code(weights.dtype)
    casts = empty_gathered(x, rows, top_k, *wanted)
    outputs = dict(zip(_fields("out", plain, transposed), casts, strict=True))
    outputs |= _empty_sums(x, rows, cols) if sums else {}
    function = abi.library().octile_gather_quantize
    return Launch(function, args, inputs, outputs, allocates=True).first(key)


def empty_activated(like: Tensor, rows: int, width: int, inner: int | None) -> list[Tensor]:
    """The first product and, with `inner`, the cast of its activation."""
    product = like.new_empty((rows, width), dtype=torch.bfloat16)
    return [product, *empty_casts(like, rows, inner or 0, inner is not None, False)]


def gate_up(
    x: Scaled,
    row_tokens: Tensor,
    weight: Scaled,
    ends: Tensor,
    bias: Tensor | None,
    activation: Activation,
) -> Sequence[Tensor]:
    """Returns the tensors of `empty_activated`. Without a gate, that is only the product."""
    inputs = {"x.data": x.data, "x.scale": x.scale, "row_tokens": row_tokens, "ends": ends}
    inputs |= {"gate_up.data": weight.data, "gate_up.scale": weight.scale}
    inputs |= {} if bias is None else {"bias": _addressable(bias.float())}
    key = ("gate_up", x.data.numel(), weight.data.numel(), activation, len(inputs))
    if results := repeat(key, [*inputs.values()]):
        return results
    (experts, width, hidden), tokens, rows = weight.data.shape, len(x.data), len(row_tokens)
    args = abi.GateUpArgs(rows, tokens, experts, hidden, width // activation.parts)
    args.x, args.gate_up = (
        contiguous_operand(tokens, hidden, 1),
        contiguous_operand(width, hidden, TILE),
    )
    for operand, scale in ((args.x, x.scale), (args.gate_up, weight.scale)):
        dims = {"scale_row_stride": ROWS, "scale_batch_stride": LEADING}
        set_strides(operand, scale, scale_k_stride=slice(-1, None), **dims)
    set_strides(args.gate_up, weight.data, row_stride=ROWS, batch_stride=LEADING)
    args.activation = pack_activation(activation)
    results = empty_activated(x.data, rows, width, width // 2 if activation.gated else None)
    outputs = dict(zip(("product", "data", "scale"), results, strict=False))
    return Launch(abi.library().octile_gate_up, args, inputs, outputs, allocates=True).first(key)


def add_group_bias(y: Tensor, row_groups: Tensor, groups: int, bias: Tensor | None) -> None:
    """For a new `y`. Its rows of no group become zeros."""
    inputs = {"row_groups": row_groups}
    inputs |= {} if bias is None else {"bias": _addressable(bias.float())}
    key = ("group_bias", y.numel(), groups, len(inputs))
    if not repeat(key, [*inputs.values(), y]):
        args = abi.GroupBiasArgs(*y.shape, groups, y_dtype=abi.dtype_code(y.dtype))
        function = abi.library().octile_add_group_bias
        Launch(function, args, inputs, {"y": y}, allocates=False, checks_overlap=True).first(key)


def empty_gradients(
    gate_up: Tensor, gradient: Tensor, choices: int, plain: bool, transposed: bool
) -> list[Tensor]:
    rows, inner = gradient.shape
    return [
        gradient.new_empty((ceil_div(inner, TILE), choices), dtype=torch.float32),
        *empty_casts(gradient, rows, gate_up.shape[1], plain, transposed),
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
    sums: bool,
) -> Sequence[Tensor]:
    """Returns the tensors of `empty_gradients`, and with `sums` those of gate_up's gradient."""
    inputs = {"gate_up": _addressable(gate_up), "gradient": _addressable(gradient)}
    inputs |= {"row_choices": row_choices, "weights": weights.contiguous()}
    key = ("activation_gradient", gradient.numel(), activation, plain, transposed, sums)
    if results := repeat(key, [*inputs.values()]):
        return results
    args = abi.ActivationGradientArgs(*gradient.shape, weights.numel())
    args.weights_dtype, args.activation = abi.dtype_code(weights.dtype), pack_activation(activation)
    fields = ["weight_gradients", *_fields("gate_up_gradient", plain, transposed)]
    fields += _fields("weighted", False, transposed)
    results = empty_gradients(gate_up, gradient, weights.numel(), plain, transposed)
    outputs = dict(zip(fields, results, strict=True))
    outputs |= _empty_sums(gate_up, *gate_up.shape) if sums else {}
    function = abi.library().octile_activation_gradient
    return Launch(function, args, inputs, outputs, allocates=True).first(key)


def _empty_sums(like: Tensor, rows: int, cols: int) -> dict[str, Tensor]:
    return {"column_sums": like.new_empty((rows // TILE, cols), dtype=torch.float32)}


def _fields(name: str, plain: bool, transposed: bool) -> list[str]:
    return [f"{name}.{part}" for part in _PARTS[:2] * plain + _PARTS[2:] * transposed]


def _addressable(matrix: Tensor) -> Tensor:
    matrix = matrix.contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix
