"""The expert layer in one call. It records no gradient."""

from typing import Any

import torch
from torch import Tensor

from octile.activation import Activation, activation_text, parse_activation
from octile.formats import Weight
from octile.ops import registry
from octile.ops.moe.call import MoeCall
from octile.ops.moe.launch import run
from octile.ops.tracing import needs_operator
from octile.options import Options
from octile.scaled import Operand

_TENSORS = "x gate_up down expert_ids weights gate_up_bias down_bias expert_map out"
_ARGUMENTS = (
    "Tensor x, Tensor? x_scale, Tensor gate_up, Tensor gate_up_scale, Tensor down, "
    "Tensor down_scale, Tensor expert_ids, Tensor weights, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor? expert_map, bool weights_on_input, "
    f"str? activation, {registry.LAYER_OPTIONS}, "
    f"{registry.WEIGHT_REST.format('gate_up')}, {registry.WEIGHT_REST.format('down')}, "
    f"{registry.CAST_INPUT}, bool accumulate=False"
)


def fused_moe(
    x: Tensor | Operand,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
    options: Options | None = None,
) -> Tensor:
    """Each token through its experts, weighted and summed.

    For token t, with `e = expert_ids[t, s]`, it is the sum over slots s of
    `weights[t, s] * (down[e] @ activation(gate_up[e] @ x[t] + gate_up_bias[e]) + down_bias[e])`.
    The input and the activation are cast to e4m3 on the way, unless both weights have 4 bits:
    then `Options.cast_input` decides.

    Args:
        x: `[..., H]` in bfloat16, float16 or float32, which the result shares; or its cast with
            (1, 128) blocks, or one scale a row or in all, for a bfloat16 result.
        gate_up: `[E, 2 * I, H]` with the gate's rows first, in any weight format, or packed.
        down: `[E, H, I]`, likewise. H and I are multiples of 16, and of the weights' groups
            in MX and INT4.
        expert_ids: `[..., top_k]`, int32 or int64. A repeated id counts each time, and an id out
            of range adds nothing.
        weights: `[..., top_k]`, in any float type.
        activation: SiLU by default. If it is not gated, read I for each `2 * I`.
        gate_up_bias, down_bias: `[E, 2 * I]` and `[E, H]`.
        expert_map: int32: for each of the model's experts, its index in `gate_up` and `down`, or
            -1 if another rank holds it.
        weights_on_input: The weight multiplies `x[t]` instead of the expert's result.
        out: Where to write, contiguous along H. It may be `x` itself.
        accumulate: Add into `out`, which may hold a shared expert's result or the residual.
        options: Overrides of the dispatcher's choices.
    """
    settings = activation, gate_up_bias, down_bias, expert_map, weights_on_input, out, options
    call = MoeCall(x, gate_up, down, expert_ids, weights, *settings, accumulate)
    if needs_operator(
        _TENSORS, x, gate_up, down, expert_ids, weights, gate_up_bias, down_bias, expert_map, out
    ):
        return _record(call)
    return run(call)


def _record(call: MoeCall) -> Tensor:
    """Records `run` in the graph."""
    gate_up, down = registry.flatten("gate_up", call.gate_up), registry.flatten("down", call.down)
    return registry.record(
        "fused_moe",
        call.out,
        *((call.x, None) if isinstance(call.x, Tensor) else registry.as_pair("x", call.x)),
        *gate_up[:2],
        *down[:2],
        *(call.expert_ids, call.weights, call.gate_up_bias, call.down_bias),
        *(call.expert_map, call.weights_on_input, activation_text(call.activation)),
        *registry.flat_options(call.options, of_layer=True),
        *(*gate_up[2:], *down[2:], call.options and call.options.cast_input, call.accumulate),
    )


def _kernel(out: Tensor | None, x: Tensor, x_scale: Tensor | None, *arguments: Any) -> Tensor:
    gate_up, gate_up_scale, down, down_scale, expert_ids, weights, *rest = arguments
    gate_up_bias, down_bias, expert_map, weights_on_input, activation, *rest = rest
    options, last = rest[: registry.LAYER_OPTION_COUNT], rest[registry.LAYER_OPTION_COUNT :]
    call = MoeCall(
        x if x_scale is None else (x, x_scale),
        registry.unflatten(gate_up, gate_up_scale, *last[:2]),
        registry.unflatten(down, down_scale, *last[2:4]),
        expert_ids,
        weights,
        parse_activation(activation),
        gate_up_bias,
        down_bias,
        expert_map,
        weights_on_input,
        out,
        registry.options_from(*options, *last[4:5]),
        *last[5:],
    )
    return run(call)


def empty_result(x: Tensor, x_scale: Tensor | None, *arguments: Any, **named: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=x.dtype if x_scale is None else torch.bfloat16)


registry.define_both_forms("fused_moe", _ARGUMENTS, "Tensor", _kernel, empty_result)
