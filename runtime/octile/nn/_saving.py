"""Makes a converted model of transformers save a checkpoint that other libraries load too."""

import collections
import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

import octile
from octile.nn import _stacked
from octile.nn._checkpoint import INPUT_SCALE_NAMES, SCALE_NAMES, WEIGHT_NAMES, as_operand
from octile.nn._choosing import output_heads
from octile.nn._migration import adapt_state
from octile.nn._row_scales import as_grid, as_plain, for_each_row, rows_per_scale, shared
from octile.nn._stored import (
    Origin,
    Stored,
    config_for,
    find_stored,
    format_of,
    stored_in,
    stored_in_blocks,
)
from octile.nn.experts import Experts
from octile.nn.inference import Linear
from octile.scaled import E8M0

_logger = logging.getLogger("octile.nn")
_State = dict[str, Tensor]
_Describe = Callable[[str, Tensor, _stacked.Arrangement | None], Stored | None]


class _Weight(NamedTuple):
    """`[..., N, K]`, with its rows in the order of the model's own class."""

    key: str  # under which that class holds it
    data: Tensor
    row_scales: Tensor
    format: str
    arrangement: _stacked.Arrangement


def adopt(model: Module, origin: Origin | None = None) -> None:
    """Call it before the layers are replaced. Under a wrapper, it finds transformers' models."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(model, kind):
        for child in model.children() if kind else ():
            adopt(child)
        return
    if origin := origin or vars(model).get("_octile_origin") or _loaded_origin(model):
        vars(model)["_octile_origin"] = origin
    if "save_pretrained" not in vars(model):  # unlike a closure, a partial is copied and pickled
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)
        model.register_load_state_dict_pre_hook(adapt_state)


def _loaded_origin(model: Any) -> Origin | None:
    """Of an FP8 checkpoint that transformers has loaded into its own layers."""
    from transformers.core_model_loading import revert_weight_conversion

    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    if config is None or config.quant_method not in ("fp8", "mxfp8") or config.dequantize:
        return None
    state = {key: torch.empty_like(t, device="meta") for key, t in model.state_dict().items()}
    weights = find_stored(revert_weight_conversion(model, state))
    return Origin(json.loads(config.to_json_string(use_diff=False)), weights, {})


def _save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    save = type(model).save_pretrained
    layers = {name: m for name, m in model.named_modules() if isinstance(m, (Linear, Experts))}
    if not layers or getattr(model, "_hf_peft_config_loaded", False):  # then it saves adapters
        return save(model, *arguments, **keywords)
    call = inspect.signature(save).bind(model, *arguments, **keywords)
    state = dict(call.arguments.get("state_dict") or model.state_dict())
    weights = {name: [*_take_weights(state, name, layer)] for name, layer in layers.items()}
    state = remove_tied_weights_from_state_dict(state, model)
    written, config = _published(model, weights, state)
    call.arguments.update(state_dict=written, save_original_format=False)
    quantizer = vars(model).pop("hf_quantizer", None)  # it would supply a state of its own
    model.config.quantization_config = config
    try:
        return save(*call.args, **call.kwargs)
    finally:
        vars(model).update({"hf_quantizer": quantizer} if quantizer else {})


def _take_weights(state: _State, name: str, layer: Module) -> Iterator[_Weight]:
    """Leaves the biases in `state`, in the order of the model's own class."""
    arrangement = vars(layer).get("_arrangement", _stacked.Arrangement())
    for own in _stacked.PROJECTIONS if isinstance(layer, Experts) else ["weight"]:
        parts = (WEIGHT_NAMES, SCALE_NAMES) if own == "weight" else ([own], [f"{own}_scale_inv"])
        data, scale = (
            next(state.pop(f"{name}.{each}") for each in names if f"{name}.{each}" in state).cpu()
            for names in parts
        )
        scale = as_plain(as_grid(data, scale))
        rows = [as_plain(data), for_each_row(scale, data.shape[-2])]
        plain, row_scales = (arrangement.own_rows(own, each) for each in rows)
        format = format_of(data, scale)
        yield _Weight(f"{name}.{own}", plain.view(data.dtype), row_scales, format, arrangement)
        if (bias := f"{name}.{own}_bias") in state:
            state[bias] = arrangement.own_rows(own, state[bias]).contiguous()


def _published(
    model: Any, layers: dict[str, list[_Weight]], rest: _State
) -> tuple[_State, dict[str, Any]]:
    """The file's tensors and the `quantization_config`."""
    from transformers.core_model_loading import revert_weight_conversion

    origin: Origin | None = vars(model).get("_octile_origin")
    config, describe = _convention(origin, [each for some in layers.values() for each in some])
    head = output_heads(model)[:1]
    heads = {name for name, module in model.named_modules() if module in head}
    written, widened = dict(origin.unused) if origin else {}, []
    for name, weights in layers.items():
        parts = [_as_stored(model, each, describe) for each in weights]
        if all(parts) and (origin or name not in heads):  # vLLM takes no quantized head
            written.update(item for part in parts for item in part.items())
            continue
        widened.append(name)
        rest = {
            k: v for k, v in rest.items() if k not in {f"{name}.{s}" for s in INPUT_SCALE_NAMES}
        }
        for each in weights:
            values = octile.dequantize(as_operand(each.data, each.row_scales), _float_dtype(model))
            rest[each.key] = each.arrangement.turned(values).contiguous()
    if widened:
        _logger.warning(
            "save_pretrained writes these layers dequantized, since transformers and vLLM could "
            "not load them otherwise in this checkpoint's format: %s",
            ", ".join(widened),
        )
    plain = {key: each for key, each in rest.items() if each.dim() > 1 and each.element_size() > 1}
    reverted = revert_weight_conversion(model, rest)
    keys = [*plain, *(key for key, t in reverted.items() if t.dim() > 1 and t.element_size() > 1)]
    modules = {key.rpartition(".")[0] for key in keys if "scale" not in key.rpartition(".")[2]}
    left = (modules | heads) - (layers.keys() - {*widened}) - {""}
    field = "ignore" if config["quant_method"] == "compressed-tensors" else "modules_to_not_convert"
    listed: Any = config.get(field) or config.get("ignored_layers") or ()
    config = {key: value for key, value in config.items() if key != "ignored_layers"}
    return written | reverted, config | {field: sorted({*listed, *left})}


def _convention(origin: Origin | None, weights: list[_Weight]) -> tuple[dict[str, Any], _Describe]:
    """That of the model's own checkpoint, or else of the format that most weights are in."""
    if origin:
        return origin.config, lambda stem, *_: origin.weights.get(stem)
    sizes: collections.Counter[str] = collections.Counter()
    for weight in weights:
        sizes[weight.format] += weight.data.numel()
    format = max(sizes, key=sizes.__getitem__)
    if format == "mxfp4" and any(weight.arrangement.interleaved for weight in weights):
        return {"quant_method": "mxfp4"}, stored_in_blocks
    return config_for(format), functools.partial(stored_in, format)


def _float_dtype(model: Any) -> torch.dtype:
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.element_size() > 1)
    return next(floats, torch.bfloat16)


def _as_stored(model: Any, weight: _Weight, describe: _Describe) -> _State:
    """Its tensors in the file, or none if the checkpoint's format can't hold it."""
    from transformers.core_model_loading import revert_weight_conversion

    whole = as_plain(weight.data), weight.row_scales
    pieces, scales = (revert_weight_conversion(model, {weight.key: each}) for each in whole)
    state, of_experts = {}, weight.arrangement if weight.data.dim() == 3 else None
    for stem, piece in pieces.items():
        data, scale = whole if piece.dim() == 3 else (piece, scales[stem].reshape(len(piece), -1))
        if not (stored := describe(stem, data.view(weight.data.dtype), of_experts)):
            return {}
        turns = stored.is_turned(data.shape[-2], weight.arrangement.transposed)
        grid = as_grid(data, stored.scale.mT if turns else stored.scale)
        coarse = shared(scale, rows_per_scale(data.shape[-2], grid.shape[-2]))
        if coarse is None or coarse.shape != grid.shape or data.numel() != stored.weight.numel():
            return {}
        if coarse.element_size() > 1:
            coarse = as_plain(coarse.to(E8M0 if stored.scale.itemsize == 1 else stored.scale.dtype))
        for key, tensor, like in (
            (stored.weight_key, data, stored.weight),
            (stored.scale_key, coarse, stored.scale),
        ):
            copy = (tensor.mT if turns else tensor).clone(memory_format=torch.contiguous_format)
            state[key] = copy.view(like.dtype).view(like.shape)
    return state
