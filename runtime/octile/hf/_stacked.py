"""Experts as transformers holds them: stacked in two parameters, behind its experts interface."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from octile.activation import Activation
from octile.hf._row_scales import as_grid, as_plain, for_each_row, rows_per_scale, shared
from octile.nn._formats import format_named
from octile.nn.experts import Experts
from octile.nn.experts.training import trainable_moe
from octile.ops.cast.activation_reference import activate
from octile.scaled import FLOAT_DTYPES, Operand, ceil_div

PROJECTIONS = ("gate_up_proj", "down_proj")
_KNOWN = {
    f"{name}_{part}".rstrip("_")
    for name in PROJECTIONS
    for part in ("", "bias", "scale_inv", "activation_scale")
}


class Arrangement(NamedTuple):
    """How a model's own class lays the weights out, where that differs from Octile's."""

    transposed: bool = False
    interleaved: bool = False  # the gate's rows and up's take turns

    @classmethod
    def of(cls, module: Any) -> "Arrangement":
        return cls(
            getattr(module, "is_transposed", False), not getattr(module, "is_concatenated", True)
        )

    def sorted_rows(self, name: str, tensor: Tensor) -> Tensor:
        """Of a weight, its scales for each row or its bias, with the gate's rows first."""
        if not self.interleaved or not name.startswith("gate_up"):
            return tensor
        return tensor.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)

    def own_rows(self, name: str, tensor: Tensor) -> Tensor:
        if not self.interleaved or not name.startswith("gate_up"):
            return tensor
        return tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    def turned(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed else tensor


def is_stacked(module: Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "down_proj")


def has_stacks(module: Module) -> bool:
    """Whether it holds a matrix for each expert, with or without the experts interface."""
    return any(p.dim() == 3 for p in module.parameters(recurse=False))


def sizes_of(module: Any) -> tuple[int, int, int]:
    """E, H and I."""
    experts, hidden, _ = Arrangement.of(module).turned(module.down_proj).shape
    return experts, hidden, Arrangement.of(module).turned(module.gate_up_proj).shape[1] // 2


def obstacle(module: Any, multiple: int, trainable: bool = False) -> str | None:
    """Why Octile can't run these experts."""
    if not getattr(module, "has_gate", True) or not hasattr(module, "gate_up_proj"):
        return "its experts have no gate"
    others = {name for name, _ in (*module.named_parameters(), *module.named_buffers())} - _KNOWN
    if others or getattr(module, "has_post_expert_norm", False):
        return "its experts have further weights, or a norm"
    if any(type(getattr(module, name)) is not Parameter for name in PROJECTIONS):
        return "its experts' weights are not plain parameters"
    if any(size % multiple for size in sizes_of(module)[1:]):
        return f"its experts' sizes are not multiples of {multiple}"
    if trainable and (any(_biases(module).values()) or module.down_proj.dtype not in FLOAT_DTYPES):
        return "trainable experts have no biases, and are not quantized"
    return None if activation_of(module) else "its experts' activation is no octile.Activation"


def activation_of(module: Any) -> Activation | None:
    """Found by trial, since models name their constants as they like."""
    magnitudes = torch.logspace(-3, 2.7, 32, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.cartesian_prod(values, values).T
    probe = Arrangement.of(module).own_rows("gate_up", torch.cat([gate, up])[None])
    actual = module._apply_gate(probe)[0]
    for candidate in _candidates(module):
        if torch.allclose(actual, activate(candidate, gate, up), rtol=1e-4, atol=1e-4):
            return candidate
    return None


def _candidates(module: Module) -> Iterator[Activation]:
    constants = [value for each in module.modules() for value in vars(each).values()]
    numbers = sorted({float(n) for n in constants if type(n) in (int, float) and 0.01 < n < 500})
    for limit, offset in itertools.product([None, *numbers], (0.0, 1.0)):
        yield from (Activation("silu", alpha, limit, offset) for alpha in (1.0, 1.702, *numbers))
        yield from (Activation(kind, 1.0, limit, offset) for kind in ("gelu", "gelu_tanh"))
    for limits in itertools.product(numbers, [None, *numbers]):
        yield Activation("situ", soft_limits=limits)


def frozen_copy(module: Any, format: str, given: dict[str, Operand] | None = None) -> Experts:
    """`given` replaces the module's weights with quantized `[E, N, K]`, in its order of rows."""
    arrangement = Arrangement.of(module)
    pairs = []
    for name in PROJECTIONS:
        if given:
            pairs.append(_sorted_pair(arrangement, name, *given[name]))
        elif getattr(module, name).dtype in FLOAT_DTYPES:
            pairs.append(quantized(arrangement, name, getattr(module, name).detach(), format))
        else:
            pairs.append(_sorted_pair(arrangement, name, *_loaded_pair(module, name)))
    biases: dict[str, Any] = {
        name.replace("_proj", ""): arrangement.sorted_rows(name, getattr(module, name))
        for name, is_there in _biases(module).items()
        if is_there
    }
    layer = Experts.from_weights(*pairs, activation=activation_of(module), **biases)
    vars(layer)["_arrangement"] = arrangement
    return layer.train(module.training)


def quantized(arrangement: Arrangement, name: str, weight: Tensor, format: str) -> Operand:
    """Checkpoints hold the gate and up apart, so no block may span both."""
    weight, chosen = arrangement.sorted_rows(name, arrangement.turned(weight)), format_named(format)

    def cast(part: Tensor) -> Operand:
        state = chosen.zeros(part.shape, "meta") if part.is_meta else chosen.quantize(part)
        data, scale = state.values()
        return data, scale

    rows = weight.shape[1] // 2
    if name == "down_proj" or format != "block" or rows % 128 == 0:
        return cast(weight)
    halves = [cast(half) for half in weight.chunk(2, 1)]
    data = torch.cat([as_plain(data) for data, _ in halves], 1).view(chosen.dtype)
    return data, torch.cat([for_each_row(scale, rows) for _, scale in halves], 1)


def _biases(module: Module) -> dict[str, bool]:
    names = [f"{name}_bias" for name in PROJECTIONS]
    return {name: getattr(module, name, None) is not None for name in names}


def _loaded_pair(module: Any, name: str) -> Operand:
    """Of transformers' FP8 experts, which join the gate's scales and up's as they come."""
    weight = getattr(module, name).detach()
    scale = as_plain(as_grid(weight, getattr(module, f"{name}_scale_inv").detach()))
    half, block_rows = weight.shape[1] // 2, (module.block_size or [weight.shape[1]])[0]
    if (
        name == "gate_up_proj"
        and half % block_rows
        and scale.shape[1] == 2 * ceil_div(half, block_rows)
    ):
        scale = torch.cat([for_each_row(each, half) for each in scale.chunk(2, 1)], 1)
    return weight, scale


def _sorted_pair(arrangement: Arrangement, name: str, weight: Tensor, scale: Tensor) -> Operand:
    if not arrangement.interleaved or name == "down_proj":
        return weight, scale
    step = rows_per_scale(weight.shape[1], scale.shape[1])
    scale = arrangement.sorted_rows(name, for_each_row(as_plain(scale), weight.shape[1]))
    coarse = shared(scale, step)
    data = arrangement.sorted_rows(name, as_plain(weight)).view(weight.dtype)
    return data, scale if coarse is None else coarse


def make_trainable(module: Module) -> None:
    """The module stays, with its parameters. Unlike a closure, a partial is copied and pickled."""
    vars(module)["forward"] = functools.partial(trainable_forward, module, activation_of(module))


def trainable_forward(
    module: Any,
    activation: Activation | None,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    arrangement = Arrangement.of(module)
    gate_up, down = (
        arrangement.sorted_rows(name, arrangement.turned(getattr(module, name)))
        for name in PROJECTIONS
    )
    return trainable_moe(
        hidden_states, gate_up, down, top_k_index, top_k_weights, activation=activation
    )
