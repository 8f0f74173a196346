"""Small expert layers to differentiate, and the float64 layer that they are held against."""

import torch

import octile
from octile import Activation
from octile.ops.cast.activation_reference import activate
from support.tensors import relative_error

# Each operand's rounding errs by 2.7%, and a gradient passes up to seven of them.
FP8_ERROR = 0.085
ACTIVATIONS = [
    Activation(),
    Activation(alpha=1.702, limit=2.5, up_offset=1.0),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("situ", soft_limits=(2.0, 3.0)),
    Activation("situ", soft_limits=(2.0, None)),
]
UNGATED = Activation("relu2", gated=False)


def layer_of(device, tokens=70, experts=5, hidden=144, inner=128, top_k=3, dtype=torch.bfloat16):
    """The last expert is idle, and some choices are repeated or out of range."""
    torch.manual_seed(tokens)
    sizes = torch.arange(1, experts + 1)[:, None, None] / experts
    tensors = (
        torch.randn(tokens, hidden),
        torch.randn(experts, 2 * inner, hidden) * sizes / hidden**0.5,
        torch.randn(experts, hidden, inner) * sizes / inner**0.5,
    )
    ids = torch.randint(-1, experts - 1, (tokens, top_k), device="cpu")
    ids[::9, 0] = experts
    weights = torch.rand(tokens, top_k).to(device)
    return *(each.to(device, dtype) for each in tensors), ids.to(device), weights


def float64_layer(x, gate_up, down, ids, weights, activation=None, biases=(None, None)):
    x, gate_up, down, weights = (each.double() for each in (x, gate_up, down, weights))
    inner = torch.einsum("th,eih->tei", x, gate_up) + (0 if biases[0] is None else biases[0])
    inner = activate(activation or Activation(), *inner.split(down.shape[2], -1))
    y = torch.einsum("tei,ehi->teh", inner, down) + (0 if biases[1] is None else biases[1])
    chosen = ids[..., None] == torch.arange(len(down), device=ids.device)
    return torch.einsum("teh,te->th", y, (chosen * weights[..., None]).sum(1))


def step(function, tensors, learned=(0, 1, 2, 4), **settings):
    tensors = [t.detach().requires_grad_(i in learned) for i, t in enumerate(tensors)]
    y = function(*tensors, **settings)
    torch.manual_seed(1)
    dy = torch.randn(y.shape).bfloat16().to(y.device, y.dtype)
    return [y.detach(), *torch.autograd.grad(y, [tensors[i] for i in learned], dy)]


def assert_near(actual, expected, limit=FP8_ERROR):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < limit for error in errors), errors


def biased(layer):
    return *layer, *(torch.randn(w.shape[:2]).to(w) / 4 for w in layer[1:3])


def with_biases(*layer, **settings):
    biases = {"gate_up_bias": layer[5], "down_bias": layer[6]}
    return octile.trainable_moe(*layer[:5], activation=ACTIVATIONS[1], **biases, **settings)


def frozen_layer(device, format, biased=True, **sizes):
    x, gate_up, down, ids, weights = layer_of(device, **{"hidden": 160} | sizes)
    biases = [torch.randn(w.shape[:2]).to(w) / 4 if biased else None for w in (gate_up, down)]
    settings = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": ACTIVATIONS[1]}
    layer = octile.nn.Experts.from_weights(gate_up, down, format=format, **settings)
    return layer, (x, ids, weights)
