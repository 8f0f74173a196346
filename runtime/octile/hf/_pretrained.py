"""Puts a quantized checkpoint's weights into a model of transformers, as Octile's layers."""

import collections
import copy
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import Module
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

import octile
from octile.errors import OctileError, UnsupportedError
from octile.hf import _read_weights, _stacked
from octile.hf._row_scales import as_grid, as_plain, for_each_row, rows_per_scale, shared
from octile.hf._saving import adopt
from octile.hf._stored import Origin, Stored, find_stored
from octile.nn._checkpoint import INPUT_SCALE_NAMES, as_operand, block_of
from octile.nn._operands import K_MULTIPLE
from octile.nn.linear.layer import Linear
from octile.scaled import Operand, ceil_div

_logger = logging.getLogger("octile.nn")
_UNUSED = (*INPUT_SCALE_NAMES, "weight_shape", "k_scale", "v_scale")


class _Source(NamedTuple):
    """The stored weights that one of transformers' conversions takes, or a single one."""

    converter: Any
    stems: list[tuple[str, str | None]]  # each with the converter's pattern that it matches


class QuantizedWeights:
    """The weights with scales in some safetensors files. transformers loads all other tensors.

    Call `reserve` on the model while it is on the meta device, and `fill` once it is loaded.

    Args:
        config: The checkpoint's `quantization_config`.
    """

    def __init__(self, files: Sequence[str], config: Mapping[str, Any]) -> None:
        self._config = dict(config)
        opened = [safe_open(path, "pt") for path in files]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        # Tensors are mapped, so this reads only the headers.
        tensors = {key: self._read(key).to("meta") for key in self._files}
        self._stored = find_stored(tensors)
        if not self._stored and any(f"{key}_scale" in tensors for key in tensors):
            raise UnsupportedError(
                "the checkpoint has scales, but its weights are not quantized; save it with "
                "save_compressed=True, or load the unquantized checkpoint"
            )
        paired = {each.weight_key for each in self._stored.values()}
        for key, tensor in tensors.items():
            if tensor.dtype == torch.float8_e4m3fn and key not in paired and "scale" not in key:
                raise UnsupportedError(
                    f"the checkpoint's {key} is FP8, but has no scales beside it"
                )
        for each in self._stored.values():
            _check(each)
        self._used: list[Any] = []  # the converters that they go through
        self._sources: dict[str, _Source] = {}  # by the first parameter that each gives
        self._reserved: dict[str, Tensor] = {}  # the parameters, as the model made them
        self._left: dict[str, str] = {}  # why a module stays, and gets its weights dequantized

    def reserve(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        """Hides each quantized parameter from transformers, behind a buffer of its real size."""
        if _unstack_experts(model, self._find_sources(model, key_mapping)):
            self._find_sources(model, key_mapping)
        state = model.state_dict()
        for first, source in self._sources.items():
            targets = source.converter.target_patterns if source.converter else [first]
            self._reserved |= {
                key: state[key] for key in (first.replace(targets[0], t) for t in targets)
            }
        names = dict.fromkeys(key.rpartition(".")[0] for key in self._reserved)
        read = _read_weights.read_layers(model)
        self._left = {name: why for name in names if (why := self._obstacle(model, name, read))}
        is_fp4 = any(each.weight.dtype != torch.float8_e4m3fn for each in self._stored.values())
        for key, parameter in self._reserved.items():
            name, _, own = key.rpartition(".")
            module = model.get_submodule(name)
            count = parameter.numel() // (1 if name in self._left else 4 if is_fp4 else 2)
            del module._parameters[own]
            # A matrix, since a parent that initializes its children asks for their fan-in.
            module.register_buffer(own, parameter.new_empty(1, count, dtype=torch.float16), False)
            module._is_hf_initialized = True
        ignored = [rf"^{re.escape(name)}\." for name in names] + [rf"\.({'|'.join(_UNUSED)})$"]
        keys = {key for each in self._stored.values() for key in (each.weight_key, each.scale_key)}
        ends = {".".join(key.split(".")[-2:]) for key in keys - self._stored.keys()}
        ignored += [f"{re.escape(end)}$" for end in ends]  # which no renaming may have matched
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *ignored,
        }

    def fill(self, model: Any) -> None:
        """Replaces the layers one by one, each on the device that transformers chose for it."""
        devices = {key: model.get_buffer(key).device for key in self._reserved}
        for key, like in self._reserved.items():  # conversions ask the parameters for their sizes
            name, _, own = key.rpartition(".")
            setattr(model.get_submodule(name), own, torch.nn.Parameter(like))
        pending: dict[str, dict[str, Operand]] = collections.defaultdict(dict)
        wanted = collections.Counter(key.rpartition(".")[0] for key in self._reserved)
        for first, source in self._sources.items():
            for key, pair in self._assemble(model, first, source, devices[first]).items():
                name, _, own = key.rpartition(".")
                pending[name][own] = pair
                if len(pending[name]) == wanted[name]:
                    self._place(model, name, pending.pop(name))
        # `save_pretrained` undoes the conversions in this list.
        used = model._weight_conversions or []
        seen = [each.source_patterns for each in used]
        model._weight_conversions = used + [c for c in self._used if c.source_patterns not in seen]
        unused = {key: self._read(key).clone() for key in self._files if key.endswith(_UNUSED)}
        adopt(model, Origin(self._config, self._stored, unused))
        if self._left:
            lines = "\n".join(f"  {name}: {reason}" for name, reason in self._left.items())
            _logger.warning(
                "Octile cannot run these layers, and holds them dequantized:\n%s", lines
            )

    def _find_sources(self, model: Any, key_mapping: dict[str, str] | None) -> list[str]:
        """Returns the weights for which the model has no parameter."""
        conversions = get_model_conversion_mapping(model, key_mapping)
        renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        by_pattern = {name: each for each in converters for name in each.source_patterns}
        state, prefix = model.state_dict(), model.base_model_prefix
        self._sources, strays = {}, []
        for stem in sorted(self._stored, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(stem, renamings, converters, prefix, state)
            if key not in state and stem in state:
                key, pattern = stem, None
            if key in state:
                source = self._sources.setdefault(key, _Source(by_pattern.get(pattern or ""), []))
                source.stems.append((stem, pattern))
            else:  # mostly of a part that transformers leaves out too
                strays.append(key)
        self._used = [each for each in converters if each.was_used()]
        return strays

    def _read(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor

    def _obstacle(self, model: Module, name: str, read: set[Module]) -> str | None:
        module = model.get_submodule(name)
        if _stacked.is_stacked(module):
            if not all(f"{name}.{own}" in self._reserved for own in _stacked.PROJECTIONS):
                return "not both of its experts' products are quantized"
            return _stacked.obstacle(module, K_MULTIPLE)
        if type(module) is not torch.nn.Linear:
            return f"Octile has no layer in place of a {type(module).__name__}"
        if module in read:
            return _read_weights.REASON
        return "in_features is not a multiple of 16" if module.in_features % K_MULTIPLE else None

    def _assemble(
        self, model: Any, first: str, source: _Source, device: torch.device
    ) -> dict[str, Operand]:
        """Each parameter's data and scales, as `[..., N, K]`."""
        name = first.rpartition(".")[0]
        module = model.get_submodule(name)
        if device.type == "meta":
            raise UnsupportedError(f"device_map leaves {name} on meta; give it a real device")
        pairs = {}
        for stem, _ in source.stems:
            stored = self._stored[stem]
            pair = _as_matrices(stored, self._read(stored.weight_key), self._read(stored.scale_key))
            pairs[stem] = data, scale = pair[0].to(device, copy=True), pair[1].to(device, copy=True)
        if data.dim() == 3:  # stacked in the file too, where a conversion would only turn it
            turns = _stacked.Arrangement.of(module).transposed
            if stored.is_turned(self._reserved[first].shape[-1 if turns else -2], turns):
                data, scale = as_plain(data).mT.contiguous().view(data.dtype), scale.mT
        if data.dim() == 3 or source.converter is None:
            return {first: (data, scale)}

        def converted(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            converter = copy.deepcopy(source.converter)
            for stem, pattern in source.stems:
                converter.add_tensor(first, stem, pattern, tensors.pop(stem))
            results = converter.convert(first, model=model, config=model.config)
            return {key: t[0] if isinstance(t, list) else t for key, t in results.items()}

        # A conversion joins, splits or permutes rows, so each row takes its scales along.
        step, dtype = rows_per_scale(len(data), len(scale)), data.dtype
        scales = converted({s: for_each_row(each, len(d)) for s, (d, each) in pairs.items()})
        datas = converted({stem: as_plain(pairs.pop(stem)[0]) for stem in [*pairs]})
        return {key: _coarsened(d.view(dtype), scales[key], step) for key, d in datas.items()}

    def _place(self, model: Module, name: str, pairs: dict[str, Operand]) -> None:
        module: Any = model.get_submodule(name)
        shapes = {own: self._reserved[f"{name}.{own}"] for own in pairs}
        if name in self._left:
            for own, like in shapes.items():
                values = octile.dequantize(as_operand(*pairs[own]), like.dtype)
                values = _stacked.Arrangement.of(module).turned(values).contiguous()
                setattr(module, own, torch.nn.Parameter(values.view(like.shape)))
            return
        try:
            if _stacked.is_stacked(module):
                layer: Any = _stacked.frozen_copy(module, "block", pairs)
                if _stacked.sizes_of(module) != (
                    layer.num_experts,
                    layer.hidden_size,
                    layer.intermediate_size,
                ):
                    raise UnsupportedError(f"they give {layer}")
            else:
                state = dict(zip(("weight", "weight_scale_inv"), pairs["weight"], strict=True))
                state |= {} if module.bias is None else {"bias": module.bias}
                sizes = module.in_features, module.out_features
                layer = Linear(*sizes, "bias" in state, "meta", shapes["weight"].dtype)
                layer.load_state_dict(state, assign=True)
        except (OctileError, RuntimeError) as error:
            raise UnsupportedError(
                f"the checkpoint's tensors for {name} don't fit its config: {error}"
            ) from error
        model.set_submodule(name, layer.eval())


def _unstack_experts(model: Any, strays: list[str]) -> bool:
    """Gives each expert its own layers where the file does, and no conversion stacks them."""
    owners = {key.rsplit(".", 3)[0] for key in strays}  # of `0.up_proj.weight` and the like
    stacked = {
        name: type(module).__name__
        for name, module in model.named_modules()
        if name in owners and _stacked.has_stacks(module)
    }
    for name, kind in stacked.items():
        if kind not in MODULES_TO_PATCH_FOR_QUANTIZATION:
            raise UnsupportedError(
                f"the checkpoint holds the experts of {name} one by one, but transformers has no "
                f"way to put those into its {kind}; load the unquantized checkpoint instead"
            )
        unstacked: Any = MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["module_name"]
        dtype = next(model.get_submodule(name).parameters()).dtype
        with torch.device("meta"):
            model.set_submodule(name, unstacked(model.config.get_text_config()).to(dtype))
    return bool(stacked)


def _as_matrices(stored: Stored, weight: Tensor, scale: Tensor) -> Operand:
    weight = weight.flatten(-2) if stored.is_in_blocks else weight
    return weight, as_plain(as_grid(weight, scale))


def _coarsened(data: Tensor, scale: Tensor, step: int) -> Operand:
    """With the scales back in square blocks of `step`, if the rows still lie in those."""
    is_square = step in (32, 128) and scale.shape[-1] == ceil_div(data.shape[-1], step)
    coarse = shared(scale, step) if is_square and data.dtype == torch.float8_e4m3fn else None
    return data, scale if coarse is None else coarse


def _check(stored: Stored) -> None:
    try:
        block_of(*_as_matrices(stored, stored.weight, stored.scale))
    except OctileError as error:
        raise UnsupportedError(
            f"the checkpoint's {stored.weight_key} and its scales are in none of Octile's formats, "
            f"which are FP8 by blocks, rows or tensors, MXFP8 and MXFP4: {error}"
        ) from error
