"""Experts as transformers holds them: stacked in two parameters, behind its experts interface."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

import octile
from octile.activation import Activation
from octile.formats import Quantized, format_named, from_stored
from octile.formats.rows import by_row, share_scales
from octile.nn.experts import Experts
from octile.nn.experts.layer import PROJECTIONS as PROJECTIONS
from octile.nn.experts.training import trainable_moe
from octile.nn.weight.arrangement import Arrangement as Arrangement
from octile.nn.weight.linked import Linked
from octile.nn.weight.sealed import Guarded
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.api import quantize_weight
from octile.scaled import FLOAT_DTYPES, ceil_div

_KNOWN = {
    f"{name}_{part}".rstrip("_")
    for name in PROJECTIONS
    for part in ("", "bias", "scale_inv", "activation_scale")
}


def arrangement_of(module: Any) -> Arrangement:
    is_interleaved = not getattr(module, "is_concatenated", True)
    return Arrangement(getattr(module, "is_transposed", False), is_interleaved)


def is_stacked(module: Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "down_proj")


def has_stacks(module: Module) -> bool:
    """Whether it holds a matrix for each expert, with or without the experts interface."""
    return any(p.dim() == 3 for p in module.parameters(recurse=False))


def sizes_of(module: Any) -> tuple[int, int, int]:
    """E, H and I."""
    experts, hidden, _ = arrangement_of(module).turned(module.down_proj).shape
    return experts, hidden, arrangement_of(module).turned(module.gate_up_proj).shape[1] // 2


def unsupported_reason(module: Any, multiple: int, trainable: bool = False) -> str | None:
    """Why Octile can't run these experts."""
    if not getattr(module, "has_gate", True) or not hasattr(module, "gate_up_proj"):
        return "its experts have no gate"
    others = {name for name, _ in (*module.named_parameters(), *module.named_buffers())} - _KNOWN
    if others or getattr(module, "has_post_expert_norm", False):
        return "its experts have further weights, or a norm"
    if any(type(getattr(module, name)) not in (Parameter, Linked, Guarded) for name in PROJECTIONS):
        return "its experts' weights are not plain parameters"
    if any(size % multiple for size in sizes_of(module)[1:]):
        return f"its experts' sizes are not multiples of {multiple}"
    if trainable and module.down_proj.dtype not in FLOAT_DTYPES:
        return "its experts are quantized already"
    return None if activation_of(module) else "its experts' activation is no octile.Activation"


def activation_of(module: Any) -> Activation | None:
    """Found by trial, since models name their constants as they like."""
    magnitudes = torch.logspace(-3, 2.7, 32, device="cpu", dtype=torch.float32)
    values = torch.cat([-magnitudes, magnitudes])
    gate, up = torch.cartesian_prod(values, values).T
    probe = arrangement_of(module).own_rows("gate_up", torch.cat([gate, up])[None])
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


def frozen_copy(module: Any, format: str, dtype: torch.dtype | None = None) -> Experts:
    """`dtype` is the model's, for experts that transformers has loaded in FP8."""
    arrangement, weights = arrangement_of(module), []
    for name in PROJECTIONS:
        if (weight := getattr(module, name).detach()).dtype in FLOAT_DTYPES:
            weights.append(quantized(arrangement, name, weight, format))
            dtype = weight.dtype
        else:
            weights.append(sorted_weight(arrangement, name, _loaded_weight(module, name)))
    biases = _biases(module)
    layer = Experts.from_weights(
        *weights, activation=activation_of(module), dtype=dtype, arrangement=arrangement, **biases
    )
    return layer.train(module.training)


def quantized(arrangement: Arrangement, name: str, values: Tensor, format: str) -> Quantized:
    """From values in the class's own layout, to a weight in Octile's order.

    Checkpoints hold the gate and up apart, so no block of rows may span both.
    """
    values, chosen = arrangement.sorted_rows(name, arrangement.turned(values)), format_named(format)

    def cast(part: Tensor) -> Quantized:
        return chosen.zeros(part.shape, "meta") if part.is_meta else quantize_weight(part, chosen)

    if name != "gate_up_proj" or values.shape[1] // 2 % max(chosen.blocks[0][0], 1) == 0:
        return cast(values)
    return _joined([cast(half) for half in values.chunk(2, 1)])


def values(arrangement: Arrangement, name: str, weight: Quantized, dtype: torch.dtype) -> Tensor:
    """The inverse of `quantized`, but for its rounding."""
    own = arrangement.own_rows(name, octile.dequantize(weight, dtype))
    return arrangement.turned(own).contiguous()


def sorted_weight(arrangement: Arrangement, name: str, weight: Quantized) -> Quantized:
    """An `[E, N, K]` weight whose rows are in the class's own order, in Octile's."""
    return _reordered(weight, arrangement.sorted_rows, arrangement, name)


def own_weight(arrangement: Arrangement, name: str, weight: Quantized) -> Quantized:
    """The inverse of `sorted_weight`."""
    return _reordered(weight, arrangement.own_rows, arrangement, name)


def _reordered(weight: Quantized, reorder: Any, arrangement: Arrangement, name: str) -> Quantized:
    if not arrangement.of_weight(name).interleaved:
        return weight
    moved = by_row(weight).map(functools.partial(reorder, name))
    return share_scales(moved, weight.block) or moved


def _joined(halves: list[Quantized]) -> Quantized:
    """The gate's rows and then up's, each with scales of its own."""
    gate, up = (by_row(half) for half in halves)
    others = iter(up)
    return gate.map(lambda tensor: torch.cat([tensor, next(others).view(tensor.dtype)], 1))


def _biases(module: Module) -> dict[str, Any]:
    """Those that it has, in Octile's order and by the names of Octile's arguments."""
    names = [f"{name}_bias" for name in PROJECTIONS]
    return {
        name.replace("_proj", ""): arrangement_of(module).sorted_rows(name, getattr(module, name))
        for name in names
        if getattr(module, name, None) is not None
    }


def _loaded_weight(module: Any, name: str) -> Quantized:
    """Of transformers' FP8 experts, which join the gate's scales and up's as they come."""
    data, scale = (getattr(module, each).detach() for each in (name, f"{name}_scale_inv"))
    half, block_rows = data.shape[1] // 2, (module.block_size or [data.shape[1]])[0]
    has_halves = scale.dim() == 3 and scale.shape[1] == 2 * ceil_div(half, block_rows)
    if name == "gate_up_proj" and half % block_rows and has_halves:
        halves = zip(data.chunk(2, 1), scale.chunk(2, 1), strict=True)
        return _joined([from_stored(name, *each) for each in halves])
    return from_stored(name, data, scale)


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
    arrangement = arrangement_of(module)
    gate_up, down = (
        arrangement.sorted_rows(name, arrangement.turned(getattr(module, name)))
        for name in PROJECTIONS
    )
    layer = hidden_states, gate_up, down, top_k_index, top_k_weights
    return trainable_moe(*layer, activation=activation, **_biases(module))
