"""Collects a model's tensors for saving, from whichever devices, ranks and files hold them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from transformers.integrations.accelerate import load_offloaded_parameter

from octile.errors import ArgumentError
from octile.formats import Quantized
from octile.hf._stored import find_stored, read
from octile.nn import Experts, QuantizedWeight
from octile.nn.weight import sharding
from octile.ops.tracing import is_distributed

Held = dict[str, Tensor | Quantized]


def gather(model: Any, state: Mapping[str, Tensor] | None, keep: Callable[[Any], Any]) -> Held:
    """Every tensor whole and on the CPU, without the second names of tied ones.

    Plain values are laid out as the model's own class has them, and quantized weights as Octile's
    layers do. Sharded tensors are gathered, so every rank must call it.

    Args:
        state: A state_dict to take in place of the model's own tensors.
        keep: Gives what to hold of each value.
    """
    if state and any(tensor.is_meta for tensor in state.values()):
        raise ArgumentError("state_dict has tensors on the meta device; leave it out")
    held: Held = {}
    own = model.state_dict(keep_vars=True)
    tied = {
        target
        for target, source in model.all_tied_weights_keys.items()
        if target in own and source in own and (own[target] is own[source] or own[target].is_meta)
    }
    for key, tensor in (state or own).items():
        if key in tied:
            continue
        name, _, part = key.rpartition(".")
        value = _whole(model, key, tensor)
        layer = model.get_submodule(name) if key in own else None
        # A layer holds its biases in Octile's order. So does a state, beside a quantized weight.
        if isinstance(layer, Experts) and part.endswith("_bias"):
            is_reordered = state and f"{name}.gate_up_proj_scale_inv" not in state
            value = value if is_reordered else layer.arrangement.own_rows(part, value)
        held[key] = keep(value)
    plain = {key: value for key, value in held.items() if isinstance(value, Tensor)}
    for stem, stored in find_stored(plain).items():
        if stem in own and isinstance(sharding.local(own[stem]), QuantizedWeight):
            for key in stored:
                del held[key]
            held[stem] = read(stored)
    return held


def _whole(model: Any, key: str, tensor: Any) -> Any:
    if tensor.is_meta:
        if not hasattr(model, "_hf_hook"):
            raise ArgumentError(f"{key} is on the meta device; load the model before saving it")
        tensor = load_offloaded_parameter(model, key).to(tensor.dtype)
    if is_distributed(tensor):
        is_quantized = isinstance(sharding.local(tensor), QuantizedWeight)
        tensor = sharding.gather(tensor) if is_quantized else tensor.full_tensor()
    if isinstance(tensor, QuantizedWeight):
        if weight := tensor.quantized():
            return weight.map(Tensor.cpu)
        tensor = tensor.dequantize()
    return tensor.detach().cpu()
