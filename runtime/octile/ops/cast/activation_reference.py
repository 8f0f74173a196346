"""The activations and their derivatives."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from octile.activation import Activation

_GELU_LINEAR, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def activate(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """It takes `x.chunk(activation.parts, -1)`."""
    if activation.limit is not None:
        limit = float(activation.limit)
        gate, up = gate.clamp(max=limit), None if up is None else up.clamp(-limit, limit)
    if activation.soft_limits is not None:
        a, b = activation.soft_limits
        gate = a * torch.tanh(gate / a) * torch.sigmoid(gate)
        up = up if b is None or up is None else b * torch.tanh(up / b)
    elif activation.kind == "relu2":
        gate = gate.relu().square()
    elif activation.kind != "silu":
        gate = functional.gelu(gate, approximate="none" if activation.kind == "gelu" else "tanh")
    elif activation.alpha == 1:
        gate = functional.silu(gate)
    else:
        gate = gate * torch.sigmoid(activation.alpha * gate)
    if up is None:
        return gate
    return gate * (up + activation.up_offset if activation.up_offset else up)  # 0 would lose a -0


def activation_slopes(
    activation: Activation, gate: Tensor, up: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The activation, and its derivatives by the gate and by any up."""
    limit = math.inf if activation.limit is None else float(activation.limit)
    gate_is_cut = gate > limit
    gate, gate_slope = _gate_function(activation, gate.clamp(max=limit))
    if up is None:
        return gate, gate_slope.masked_fill(gate_is_cut, 0)
    up_is_cut = up.abs() > limit
    up, up_slope = up.clamp(-limit, limit), torch.ones_like(up)
    if activation.soft_limits and (b := activation.soft_limits[1]) is not None:
        t = torch.tanh(up / b)
        up, up_slope = b * t, 1 - t * t
    up = up + activation.up_offset
    by_gate, by_up = up * gate_slope, gate * up_slope
    return gate * up, by_gate.masked_fill(gate_is_cut, 0), by_up.masked_fill(up_is_cut, 0)


def _gate_function(activation: Activation, g: Tensor) -> tuple[Tensor, Tensor]:
    """f and its derivative."""
    if activation.soft_limits is not None:
        a = activation.soft_limits[0]
        t, s = torch.tanh(g / a), torch.sigmoid(g)
        return a * t * s, (1 - t * t) * s + a * t * s * (1 - s)
    if activation.kind == "relu2":
        return g.relu().square(), 2 * g.relu()
    if activation.kind == "gelu":
        below = 0.5 * (1 + torch.erf(g / math.sqrt(2)))
        return g * below, below + g * torch.exp(-0.5 * g * g) / math.sqrt(2 * math.pi)
    if activation.kind == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        s = torch.sigmoid(2 * _GELU_LINEAR * g * (1 + _GELU_CUBIC * g * g))
        return g * s, s + g * s * (1 - s) * 2 * _GELU_LINEAR * (1 + 3 * _GELU_CUBIC * g * g)
    s = torch.sigmoid(activation.alpha * g)
    return g * s, s + activation.alpha * g * s * (1 - s)
