"""Loads a state into a converted model of transformers, where they quantize different layers.

The first release quantized the routers and heads of models with experts, and left the experts. A
merge leaves layers unquantized too, and `save_pretrained` writes some dequantized.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import octile
from octile.formats import CLASSES, from_stored
from octile.hf._choosing import output_heads
from octile.nn._module import QuantizedModule
from octile.nn.linear.layer import STORED_NAMES
from octile.nn.weight.contents import Contents
from octile.nn.weight.tensor import QuantizedWeight, wrap
from octile.ops.cast.api import quantize_weight
from octile.scaled import FLOAT_DTYPES


def adapt_state(model: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook of `load_state_dict`, which hands it a copy of the caller's dictionary."""
    tensors = [each for each in state.values() if isinstance(each, Tensor)]
    if not any(each.element_size() == 1 and each.dim() > 1 for each in tensors):
        return  # the layers refuse a checkpoint that is not quantized at all
    heads = output_heads(model)
    for name, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        if type(layer) is torch.nn.Linear:
            _dequantize(state, name)
        for own in layer._stored_names if isinstance(layer, QuantizedModule) else ():
            values, held = state.get(key := f"{name}.{own}"), layer._held(own)
            if not (held and type(values) is Tensor and values.dtype in FLOAT_DTYPES):
                continue
            if layer in heads:
                weight = quantize_weight(values, CLASSES[held.format])
                state[key] = QuantizedWeight.of(weight, values.dtype)
            else:  # quantizing would round a merged adapter away
                state[key] = wrap(Contents(values.contiguous(), layer.arrangement), values.dtype)


def _dequantize(state: dict[str, Any], name: str) -> None:
    keys = [key for names in STORED_NAMES for own in names if (key := f"{name}.{own}") in state]
    if len(keys) > 1 and state[keys[0]].element_size() == 1:
        weight = from_stored(keys[0], *map(state.pop, keys))
        state[f"{name}.weight"] = octile.dequantize(weight, torch.bfloat16)
