"""The dense feed-forward layer in one call. It records no gradient."""

from typing import Any

import torch
from torch import Tensor

from octile.activation import Activation, activation_text, parse_activation
from octile.formats import CLASSES, Weight, from_stored
from octile.ops import registry
from octile.ops.mlp.call import MlpCall, check_inner_dtype
from octile.ops.mlp.launch import run
from octile.ops.moe.api import empty_result
from octile.ops.tracing import needs_operator
from octile.options import Options
from octile.scaled import Operand

_TENSORS = "x gate_up down gate_up_bias down_bias"
_WEIGHT = "Tensor {0}, Tensor {0}_scale, str? {0}_format, Tensor[]? {0}_rest"


def fused_mlp(
    x: Tensor | Operand,
    gate_up: Weight,
    down: Weight,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    inner_dtype: torch.dtype | None = None,
    options: Options | None = None,
) -> Tensor:
    """`down @ activation(gate_up @ x + gate_up_bias) + down_bias` for each token.

    The arguments are those of `fused_moe` for one expert: `gate_up` is `[2 * I, H]`, `down` is
    `[H, I]`, and the biases are `[2 * I]` and `[H]`. Without a gate, read I for each `2 * I`.
    On the GPU, packed 4-bit weights pass the activations on in `inner_dtype`: bfloat16 by default,
    or float16, which is more exact but may overflow.
    """
    if not needs_operator(_TENSORS, x, gate_up, down, gate_up_bias, down_bias):
        return run(
            MlpCall(x, gate_up, down, activation, gate_up_bias, down_bias, options, inner_dtype)
        )
    check_inner_dtype(inner_dtype)  # the operator would take a number for a type
    y: Tensor = torch.ops.octile.fused_mlp(
        *((x, None) if isinstance(x, Tensor) else registry.as_pair("x", x)),
        *registry.flatten("gate_up", gate_up),
        *registry.flatten("down", down),
        *(activation_text(activation), gate_up_bias, down_bias),
        *registry.all_options(options, of_layer=True),
        inner_dtype=inner_dtype,
    )
    return y


def _kernel(
    x: Tensor, x_scale: Tensor | None, *arguments: Any, inner_dtype: torch.dtype | None = None
) -> Tensor:
    gate_up, down = _typed(*arguments[:4]), _typed(*arguments[4:8])
    activation, gate_up_bias, down_bias, *options = arguments[8:]
    call = MlpCall(
        x if x_scale is None else (x, x_scale),
        gate_up,
        down,
        parse_activation(activation),
        gate_up_bias,
        down_bias,
        registry.options_from(*options) if options else None,
        inner_dtype,
    )
    return run(call)


def _typed(data: Tensor, scale: Tensor, kind: str | None, rest: list[Tensor] | None) -> Weight:
    """Inductor can't hold FP4, so the operator also takes a weight's FP4 and E8M0 as bytes."""
    if kind is not None:
        return CLASSES[kind].from_bytes(data, scale, *(rest or ()))
    return from_stored("a weight", data, scale) if data.dtype == torch.uint8 else (data, scale)


registry.define(
    f"fused_mlp(Tensor x, Tensor? x_scale, {_WEIGHT.format('gate_up')}, {_WEIGHT.format('down')}, "
    f"str? activation, Tensor? gate_up_bias, Tensor? down_bias, {registry.ALL_OPTIONS}, "
    "*, ScalarType? inner_dtype=None) -> Tensor",
    _kernel,
    empty_result,
)
