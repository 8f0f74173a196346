"""The dense feed-forward layer in one call. It records no gradient."""

from typing import Any

import torch
from torch import Tensor

from octile.activation import Activation, activation_text, parse_activation
from octile.formats import Weight
from octile.ops import registry
from octile.ops.mlp.call import MlpCall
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
    options: Options | None = None,
) -> Tensor:
    """`down @ activation(gate_up @ x + gate_up_bias) + down_bias` for each token.

    The arguments are those of `fused_moe` for one expert: `gate_up` is `[2 * I, H]`, `down` is
    `[H, I]`, and the biases are `[2 * I]` and `[H]`. Without a gate, read I for each `2 * I`.
    """
    if not needs_operator(_TENSORS, x, gate_up, down, gate_up_bias, down_bias):
        return run(MlpCall(x, gate_up, down, activation, gate_up_bias, down_bias, options))
    y: Tensor = torch.ops.octile.fused_mlp(
        *((x, None) if isinstance(x, Tensor) else registry.as_pair("x", x)),
        *registry.flatten("gate_up", gate_up),
        *registry.flatten("down", down),
        *(activation_text(activation), gate_up_bias, down_bias),
        *registry.all_options(options, of_layer=True),
    )
    return y


def _kernel(x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    gate_up, down = registry.unflatten(*arguments[:4]), registry.unflatten(*arguments[4:8])
    activation, gate_up_bias, down_bias, *options = arguments[8:]
    call = MlpCall(
        x if x_scale is None else (x, x_scale),
        gate_up,
        down,
        parse_activation(activation),
        gate_up_bias,
        down_bias,
        registry.options_from(*options) if options else None,
    )
    return run(call)


registry.define(
    f"fused_mlp(Tensor x, Tensor? x_scale, {_WEIGHT.format('gate_up')}, {_WEIGHT.format('down')}, "
    f"str? activation, Tensor? gate_up_bias, Tensor? down_bias, {registry.ALL_OPTIONS}) -> Tensor",
    _kernel,
    empty_result,
)
