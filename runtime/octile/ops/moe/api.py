"""The expert layer in one call. It records no gradient."""

from torch import Tensor

from octile.activation import Activation
from octile.formats import Weight
from octile.ops.moe import operators as traced
from octile.ops.moe.call import MoeCall
from octile.ops.moe.launch import run
from octile.ops.tracing import needs_operator
from octile.options import Options
from octile.scaled import Operand

_TENSORS = "x gate_up down expert_ids weights gate_up_bias down_bias expert_map out"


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
    options: Options | None = None,
) -> Tensor:
    """Each token through its experts, weighted and summed.

    For token t, with `e = expert_ids[t, s]`, it is the sum over slots s of
    `weights[t, s] * (down[e] @ activation(gate_up[e] @ x[t] + gate_up_bias[e]) + down_bias[e])`.
    The input and the activation are cast to e4m3 on the way.

    Args:
        x: `[..., H]` in bfloat16, float16 or float32, which the result shares; or its cast with
            (1, 128) blocks, or one scale a row or in all, for a bfloat16 result.
        gate_up: `[E, 2 * I, H]` with the gate's rows first, in any weight format, or packed.
        down: `[E, H, I]`, likewise. H and I are multiples of 16, or of 32 with MX weights.
        expert_ids: `[..., top_k]`, int32 or int64. A repeated id counts each time, and an id out
            of range adds nothing.
        weights: `[..., top_k]`, in any float type.
        activation: SiLU by default.
        gate_up_bias, down_bias: `[E, 2 * I]` and `[E, H]`.
        expert_map: int32: for each of the model's experts, its index in `gate_up` and `down`, or
            -1 if another rank holds it.
        weights_on_input: The weight multiplies `x[t]` instead of the expert's result.
        out: Where to write, contiguous along H. It may be `x` itself.
        options: Overrides of the dispatcher's choices.
    """
    settings = activation, gate_up_bias, down_bias, expert_map, weights_on_input, out, options
    call = MoeCall(x, gate_up, down, expert_ids, weights, *settings)
    if needs_operator(
        _TENSORS, x, gate_up, down, expert_ids, weights, gate_up_bias, down_bias, expert_map, out
    ):
        return traced.fused_moe(call)
    return run(call)
