"""Gives a converted model of transformers its own `save_pretrained` and `load_state_dict`."""

import functools
import inspect
import json
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import octile
from octile.formats import CLASSES
from octile.hf._choosing import output_heads
from octile.hf._stored import Origin, find_stored, holds_codes, is_quantized, read
from octile.nn._module import QuantizedModule
from octile.nn.linear.layer import STORED_NAMES
from octile.nn.weight.contents import Contents
from octile.nn.weight.linked import Linked
from octile.nn.weight.tensor import QuantizedWeight, held_by, wrap
from octile.ops.cast.api import quantize_weight
from octile.scaled import FLOAT_DTYPES


def _is_pretrained(module: Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def adopt(model: Module, origin: Origin | None = None) -> None:
    """Call it before the layers are replaced. Under a wrapper, it finds transformers' models."""
    if not _is_pretrained(model):
        for child in model.children():
            adopt(child)
        return
    if "_octile_origin" not in vars(model):
        model.register_load_state_dict_pre_hook(adapt_state)
        model.register_state_dict_post_hook(_show_head_as_values)
    vars(model)["_octile_origin"] = origin or vars(model).get("_octile_origin") or _origin_of(model)
    for part in filter(_is_pretrained, model.modules()):
        # Else FlashAttention casts a float32 input to the type of a layer's weight.
        vars(part.config)["_is_quantized"] = True
        # Unlike a closure, a partial is copied and pickled.
        vars(part).setdefault("save_pretrained", functools.partial(_save_pretrained, part))


def _origin_of(model: Any) -> Origin:
    """Of a model that transformers has loaded by itself, perhaps into its own FP8 layers."""
    from transformers.core_model_loading import revert_weight_conversion

    from octile.hf import _files

    folder = _files.local_folder(model)
    unused = _files.read_mtp_layers(model, folder) if folder else {}
    files = _files.read_companions(folder) if folder else {}
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None or config.quant_method not in ("fp8", "mxfp8") or config.dequantize:
        return Origin(None, {}, unused, files)
    state = {
        key: torch.empty_like(tensor, device="meta")
        for key, tensor in model.state_dict().items()
        if tensor.element_size() == 1 or "scale" in key.rpartition(".")[2]
    }
    weights = find_stored(revert_weight_conversion(model, state))
    return Origin(json.loads(config.to_json_string(use_diff=False)), weights, unused, files)


def _save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> None:
    """Pickles name this function."""
    from octile.hf import _writing

    save = type(model).save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # it then saves only the adapter
        save(model, *arguments, **keywords)
        return
    given = inspect.signature(save).bind(model, *arguments, **keywords).arguments
    origin = vars(model).get("_octile_origin") or Origin(None, {}, {})
    _writing.save(model, origin, given | given.get("kwargs", {}))


def _heads_under_peft(model: Module, prefix: str) -> dict[str, Any]:
    """The quantized ones. PEFT may copy their state into an adapter's file, for any base model."""
    heads = output_heads(model) if hasattr(model, "peft_config") else ()
    parts = {part for head in heads for part in head.modules() if isinstance(part, QuantizedModule)}
    layers = model.named_modules(prefix=prefix.removesuffix("."))
    return {name: layer for name, layer in layers if layer in parts and held_by(layer.weight)}


def _show_head_as_values(model: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook of `state_dict`. Pickles name this function."""
    for name, head in _heads_under_peft(model, prefix).items():
        if state.get(key := f"{name}.weight") is not head.weight:  # it is under `keep_vars`
            for own in head._names_of("weight", head._held("weight")):
                del state[f"{name}.{own}"]
            values = head.weight.dequantize()
            state[key] = Linked.of(values, functools.partial(head.weight.data.copy_, values))


def adapt_state(model: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook of `load_state_dict`, for a state that quantizes other layers than the model does.

    The first release quantized the routers and heads of models with experts, and left the experts.
    A merge leaves layers unquantized too, and `save_pretrained` writes some dequantized.
    """
    for name, head in _heads_under_peft(model, prefix).items():
        values = state.get(key := f"{name}.weight")
        if values is not None and not holds_codes(values) and values.shape == head.weight.shape:
            state[key] = head.weight.data.clone().copy_(values)  # its own values leave it quantized
    tensors = [each for each in state.values() if isinstance(each, Tensor)]
    if not any(map(is_quantized, tensors)):
        return  # the layers refuse a checkpoint that is not quantized at all
    heads = output_heads(model)
    for name, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        if type(layer) is torch.nn.Linear:
            _dequantize(state, name)
        for own in layer._stored_names if isinstance(layer, QuantizedModule) else ():
            values, held = state.get(key := f"{name}.{own}"), layer._held(own)
            if not (held and type(values) is Tensor and values.dtype in FLOAT_DTYPES):
                continue
            # Only an exact cast is kept, since any other would round a merged adapter away.
            weight = quantize_weight(values, CLASSES[held.format]) if layer in heads else None
            if weight and (values.is_meta or values.equal(octile.dequantize(weight, values.dtype))):
                state[key] = QuantizedWeight.of(weight, values.dtype)
            else:
                state[key] = wrap(Contents(values.contiguous(), layer.arrangement), values.dtype)


def _dequantize(state: dict[str, Any], name: str) -> None:
    keys = [key for names in STORED_NAMES for own in names if (key := f"{name}.{own}") in state]
    if len(keys) > 1 and holds_codes(state[keys[0]]):
        weight = read({key: state.pop(key) for key in keys})
        state[f"{name}.weight"] = octile.dequantize(weight, torch.bfloat16)
