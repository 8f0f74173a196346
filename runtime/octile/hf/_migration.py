"""Loads a state into a converted model of transformers, where they quantize different layers.

Release 0.1.0 quantized the routers and heads of models with experts, and left the experts. And
`save_pretrained` writes an output head dequantized.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import octile
from octile.hf import _stacked
from octile.hf._choosing import output_heads
from octile.hf._stored import format_of
from octile.nn._checkpoint import SCALE_NAMES, WEIGHT_NAMES, as_operand
from octile.nn._formats import Format
from octile.nn.experts import Experts
from octile.nn.linear.layer import Linear
from octile.scaled import FLOAT_DTYPES


def adapt_state(model: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook of `load_state_dict`, which hands it a copy of the caller's dictionary."""
    heads = output_heads(model)
    for name, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(layer, Experts):
            _quantize_experts(layer, state, name)
        elif type(layer) is torch.nn.Linear:
            _dequantize(state, name)
        elif isinstance(layer, Linear) and layer in heads and _is_float(state, f"{name}.weight"):
            tensors = Format.of(layer._published()).quantize(state.pop(f"{name}.weight"))
            state.update({f"{name}.{key}": tensor for key, tensor in tensors.items()})


def _is_float(state: dict[str, Any], key: str) -> bool:
    return isinstance(state.get(key), Tensor) and state[key].dtype in FLOAT_DTYPES


def _quantize_experts(layer: Experts, state: dict[str, Any], name: str) -> None:
    arrangement = vars(layer).get("_arrangement", _stacked.Arrangement())
    for own in _stacked.PROJECTIONS:
        if _is_float(state, key := f"{name}.{own}") and state[key].dim() == 3:
            format = format_of(*layer._published(own))
            pair = _stacked.quantized(arrangement, own, state[key], format)
            state[key], state[f"{key}_scale_inv"] = pair
            if f"{key}_bias" in state:
                state[f"{key}_bias"] = arrangement.sorted_rows(own, state[f"{key}_bias"])


def _dequantize(state: dict[str, Any], name: str) -> None:
    keys = [f"{name}.{own}" for own in (*WEIGHT_NAMES, *SCALE_NAMES) if f"{name}.{own}" in state]
    if len(keys) == 2 and state[keys[0]].element_size() == 1:
        pair = as_operand(*map(state.pop, keys))
        state[f"{name}.weight"] = octile.dequantize(pair, torch.bfloat16)
