"""Gives a converted model of transformers a `save_pretrained` that loses nothing."""

import functools
import inspect
import json
import sys
from typing import Any

import torch
from torch.nn import Module

from octile.hf._migration import adapt_state
from octile.hf._stored import Origin, find_stored


def is_pretrained(module: Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def adopt(model: Module, origin: Origin | None = None) -> None:
    """Call it before the layers are replaced. Under a wrapper, it finds transformers' models."""
    if not is_pretrained(model):
        for child in model.children():
            adopt(child)
        return
    for part in filter(is_pretrained, model.modules()):
        # Else FlashAttention casts a float32 input to the type of a layer's weight.
        vars(part.config)["_is_quantized"] = True
    vars(model)["_octile_origin"] = origin or vars(model).get("_octile_origin") or _origin_of(model)
    if "save_pretrained" not in vars(model):  # unlike a closure, a partial is copied and pickled
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
        model.register_load_state_dict_pre_hook(adapt_state)


def _origin_of(model: Any) -> Origin:
    """Of a model that transformers has loaded by itself, perhaps into its own FP8 layers."""
    from transformers.core_model_loading import revert_weight_conversion

    from octile.hf import _files

    origin = Origin(None, {}, {})
    if folder := _files.local_folder(model):
        origin = Origin(
            None, {}, _files.read_mtp_layers(model, folder), _files.read_companions(folder)
        )
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None or config.quant_method not in ("fp8", "mxfp8") or config.dequantize:
        return origin
    state = {
        key: torch.empty_like(tensor, device="meta")
        for key, tensor in model.state_dict().items()
        if tensor.element_size() == 1 or "scale" in key.rpartition(".")[2]
    }
    weights = find_stored(revert_weight_conversion(model, state))
    return origin._replace(
        config=json.loads(config.to_json_string(use_diff=False)), weights=weights
    )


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
