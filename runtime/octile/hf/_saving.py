"""Makes a converted model of transformers save a checkpoint that other libraries load too."""

import collections
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

import octile
from octile.hf import _stacked
from octile.hf._choosing import output_heads
from octile.hf._migration import adapt_state
from octile.hf._read_weights import is_pretrained
from octile.hf._row_scales import as_grid, as_plain, for_each_row, rows_per_scale, shared
from octile.hf._stored import (
    Origin,
    Stored,
    config_for,
    find_stored,
    format_of,
    stored_in,
    stored_in_blocks,
)
from octile.nn._checkpoint import INPUT_SCALE_NAMES, SCALE_NAMES, WEIGHT_NAMES, as_operand
from octile.nn.experts import Experts
from octile.nn.linear.layer import Linear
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
    if not is_pretrained(model):
        for child in model.children():
            adopt(child)
        return
    for part in filter(is_pretrained, model.modules()):
        # Else FlashAttention casts a float32 input to the type of a layer's weight.
        vars(part.config)["_is_quantized"] = True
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
    state = {
        key: torch.empty_like(tensor, device="meta")
        for key, tensor in model.state_dict().items()
        if tensor.element_size() == 1 or "scale" in key.rpartition(".")[2]
    }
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
    written: _State = {}
    widened = []
    for names, is_whole in _joined_layers(model, layers, rest):
        joined = zip(*(layers[name] for name in names), strict=True)
        parts = [_as_stored(model, weights, describe) if is_whole else {} for weights in joined]
        if all(parts) and (origin or heads.isdisjoint(names)):  # vLLM takes no quantized head
            written.update(item for part in parts for item in part.items())
            continue
        widened += names
        unused = {f"{name}.{scale}" for name in names for scale in INPUT_SCALE_NAMES}
        rest = {key: tensor for key, tensor in rest.items() if key not in unused}
        for each in (weight for name in names for weight in layers[name]):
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
    # Listing a module leaves all that is under it, so one with a quantized layer can't be listed.
    paths = {*(layers.keys() - {*widened}), *(key.rpartition(".")[0] for key in written)}
    above = {name.rsplit(".", up)[0] for name in paths for up in range(name.count(".") + 1)}
    left = (modules | heads) - above - {""}
    field = "ignore" if config["quant_method"] == "compressed-tensors" else "modules_to_not_convert"
    listed: Any = config.get(field) or config.get("ignored_layers") or ()
    config = {key: value for key, value in config.items() if key != "ignored_layers"}
    kept = origin.unused if origin else {}
    return kept | written | reverted, config | {field: sorted({*listed, *left})}


def _joined_layers(
    model: Any, layers: dict[str, list[_Weight]], rest: _State
) -> list[tuple[list[str], bool]]:
    """The layers that share a tensor in the file, as q, k and v may; and whether they fill it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    conversions = getattr(model, "_weight_conversions", None)
    conversions = get_model_conversion_mapping(model) if conversions is None else conversions
    converters: list[Any] = [each for each in conversions if isinstance(each, WeightConverter)]
    back = [each.reverse_transform() for each in reversed(converters)]
    groups = collections.defaultdict(list)
    for name, weights in layers.items():
        groups[rename_source_key(weights[0].key, [], back)[0]].append(name)
    plain = {rename_source_key(key, [], back)[0] for key in rest}
    return [(names, key not in plain) for key, names in groups.items()]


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


def _as_stored(model: Any, weights: Sequence[_Weight], describe: _Describe) -> _State:
    """The file's tensors for weights that it joins, or none if its format can't hold them."""
    from transformers.core_model_loading import revert_weight_conversion

    if len({(w.data.dtype, w.row_scales.dtype, w.row_scales.shape[-1]) for w in weights}) > 1:
        return {}
    pieces = revert_weight_conversion(model, {w.key: as_plain(w.data) for w in weights})
    scales = revert_weight_conversion(model, {w.key: w.row_scales for w in weights})
    weight = weights[0]
    whole = as_plain(weight.data), weight.row_scales
    state, of_experts = {}, weight.arrangement if weight.data.dim() == 3 else None
    for stem, piece in pieces.items():
        is_moved_by_rows = piece.dim() == 2 and len(scales[stem]) == len(piece)
        if not is_moved_by_rows and (piece.dim() != 3 or len(weights) > 1):
            return {}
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
