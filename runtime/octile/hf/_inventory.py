"""Accounts for every tensor in a checkpoint: it fills a parameter, is kept, or is refused."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from octile import formats
from octile.errors import ArgumentError, OctileError, UnsupportedError
from octile.hf import _configs, _conversions, _stacked
from octile.hf._stored import Origin, find_stored, is_quantized, read, stem_of
from octile.nn.weight.published import outline, symmetric_version

# Sizes, and scales of inputs, outputs and the KV cache. None changes a weight's values.
_CALIBRATION = re.compile(
    r"[._](weight_shape|amax|scale_ub|input_global_scale"
    r"|(input|activation|output|[qkv]|kv|prob)_(scale|zero_point))$"
)


class Source(NamedTuple):
    """The weights in the files that one of transformers' conversions takes, or a single one."""

    converter: Any
    stems: list[tuple[str, str | None]]  # each with the converter's pattern that it matches
    targets: list[str]  # the model's keys that it gives


class Inventory:
    """Where the tensors go in a model that is on the meta device.

    Attributes:
        stored: The quantized weights, by their stems.
        sources: What fills each of the model's parameters and buffers, by its key.
        bits: The size of each value, by the keys that are filled from quantized weights.
        unused: The tensors that the model has no place for.
        unexpected: Their keys as transformers reports them, but for calibration.
        gptq_version: Which of GPTQ's two conventions the zero points follow.
        converters: Those that the sources go through.
        restacked: The keys of plain experts that the files hold in a way that transformers' loader
            doesn't take.
    """

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, Tensor],
        config: dict[str, Any] | None,
        key_mapping: dict[str, str] | None,
    ) -> None:
        self._model, self.tensors, self.stored = model, tensors, find_stored(tensors)
        self.gptq_version = _configs.gptq_version(config)
        qzeros = next((each for key, each in tensors.items() if key.endswith(".qzeros")), None)
        if config and config.get("sym") and qzeros is not None:  # whatever version it declares
            self.gptq_version = symmetric_version(qzeros) or self.gptq_version
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings: Any = [c for c in conversions if not isinstance(c, WeightConverter)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        strays = self._find_sources()
        if _unstack_experts(model, [key for stem, key in strays.items() if stem in self.stored]):
            strays = self._find_sources()
        if own := _conversions.for_llama_4(model) if strays else []:
            self._converters += own
            strays = self._find_sources()
        self.restacked = {key for key, each in self.sources.items() if each.converter in own}
        self.converters = [each for each in self._converters if each.was_used()]
        keys = [key for stem in strays for key in self.stored.get(stem, [stem])]
        self.unused = {key: tensors[key] for key in keys}
        self.unexpected = {key for stem, key in strays.items() if not _CALIBRATION.search(stem)}
        self._check_sources(config)
        self._check_strays(strays)

    def origin(self, config: dict[str, Any] | None, files: dict[str, bytes]) -> Origin:
        """With names as saving gives them: only a model with a head has the prefix."""
        used = [stem for stem, each in self.stored.items() if each.keys().isdisjoint(self.unused)]
        sample, prefix = max(used, default=""), f"{self._model.base_model_prefix}."
        renamed = rename_source_key(sample, self._renamings, self._converters)[0]
        own = self._locate(sample)[0]

        def saved(key: str) -> str:
            if own == prefix + renamed:
                return prefix + key
            return key.removeprefix(prefix) if renamed == prefix + own else key

        weights = {
            saved(s): {saved(k): t for k, t in outline(self.stored[s]).items()} for s in used
        }
        unused = {saved(k) if _CALIBRATION.search(k) else k: t for k, t in self.unused.items()}
        repeated = self.sources.keys() & self._model.all_tied_weights_keys
        return Origin(config, weights, unused, files, tuple(repeated))

    def _locate(self, stem: str) -> tuple[str, str | None]:
        """The model's key, by the steps of transformers' loader, and the pattern that matched."""
        state, prefix = self._state, self._model.base_model_prefix
        found = rename_source_key(stem, self._renamings, self._converters, prefix, state)
        return (stem, None) if found[0] not in state and stem in state else found

    def _find_sources(self) -> dict[str, str]:
        """Returns the stems for which the model has no place, each with the key that it sought."""
        self._state: dict[str, Tensor] = self._model.state_dict()
        by_pattern = {name: each for each in self._converters for name in each.source_patterns}
        paired = {key for stored in self.stored.values() for key in stored}
        self.sources: dict[str, Source] = {}
        strays = {}
        for stem in sorted({*self.stored, *self.tensors.keys() - paired}, key=dot_natural_key):
            key, pattern = self._locate(stem)
            if key not in self._state:
                strays[stem] = key
                continue
            if key not in self.sources:
                converter = by_pattern.get(pattern or "")
                names = converter.target_patterns if converter else [key]
                targets = [key.replace(names[0], name) for name in names]
                self.sources |= dict.fromkeys(targets, Source(converter, [], targets))
            self.sources[key].stems.append((stem, pattern))
        return strays

    def _check_sources(self, config: dict[str, Any] | None) -> None:
        self.bits: dict[str, int] = {}
        for key, source in self.sources.items():
            for stem, _ in source.stems:
                if stem in self.stored:
                    self.bits[key] = _checked(self.stored[stem], config).bits
                elif key in self._state and self._state[key].is_floating_point():
                    _check_plain(stem, self.tensors[stem])

    def _check_strays(self, strays: dict[str, str]) -> None:
        """A stray is refused if the model would misread a weight without it, or draw one anew."""
        quantized = {stem.rpartition(".")[0] for stem in self.stored.keys() - strays.keys()}
        loose = [key for key in strays if key not in self.stored and not _CALIBRATION.search(key)]
        # Data comes first, since it explains more.
        for key in sorted(
            loose, key=lambda k: (_is_scale(k), not is_quantized(self.tensors[k]), k)
        ):
            tensor, module = self.tensors[key], key.rpartition(".")[0]
            # AutoGPTQ gives every layer a bias, and AutoAWQ some activations a divisor.
            if key.endswith(("zero_point", ".bias")) and not tensor.float().any():
                continue
            if quantized & {module, module.rpartition(".")[0]} or key.endswith("act.scales"):
                raise UnsupportedError(
                    f"the checkpoint has {key} beside a quantized weight, and Octile can't tell "
                    "how it changes the values; load the unquantized checkpoint instead"
                )
            stem = stem_of(key)
            if not _is_scale(key) and any(map(self._is_matrix, (stem, f"{module}.weight"))):
                _check_plain(key, tensor)
            if stem != key and self._is_matrix(stem):
                state = "is not quantized" if stem in self.tensors else "is missing"
                raise UnsupportedError(
                    f"the checkpoint has {key}, but its weight {state}; check that the files are "
                    "whole, and were saved with save_compressed=True"
                )
        lost = next((key for key, tensor in self.unused.items() if is_quantized(tensor)), None)
        model, tied = self._model, self._model.all_tied_weights_keys
        filled = {*self.sources, *tied, *tied.values()}
        body = {id(each) for each in model.base_model.parameters() if each.dim() > 1}
        for key, parameter in model.named_parameters():
            if lost and id(parameter) in body and key not in filled:
                raise UnsupportedError(
                    f"the checkpoint has nothing for {key}, and the model has no place for its "
                    f"quantized {lost}; pass a key_mapping, or load the unquantized checkpoint"
                )

    def _is_matrix(self, stem: str) -> bool:
        key = self._locate(stem)[0]
        return key in self._state and self._state[key].dim() > 1


def _is_scale(key: str) -> bool:
    return "scale" in key.rpartition(".")[2]


def _checked(stored: dict[str, Tensor], config: dict[str, Any] | None) -> formats.Quantized:
    key, data = next(iter(stored.items()))
    if config is None:
        raise UnsupportedError(
            f"the checkpoint's {key} is quantized, but neither config.json nor "
            f"{_configs.MODELOPT_FILE} says how; restore its quantization_config"
        )
    faults = []
    for turned in (False, True)[: data.dim() - 1]:  # only stacked experts may lie transposed
        try:
            return _with_zero_points_checked(key, read(outline(stored), turned), config)
        except OctileError as error:
            faults.append(error)
    raise UnsupportedError(
        f"the checkpoint's {key} and its scales, in {_configs.method_of(config)}, are in none of "
        f"Octile's formats, which are {', '.join(formats.FORMATS)}: {faults[0]}"
    ) from faults[0]


def _with_zero_points_checked(
    key: str, weight: formats.Quantized, config: dict[str, Any]
) -> formats.Quantized:
    is_symmetric = isinstance(weight, formats.Int4) and weight.zero_point is None
    if is_symmetric and _configs.has_zero_points(config, key.rpartition(".")[0]):
        raise ArgumentError("its config says that it has zero points, but the files have none")
    return weight


def _check_plain(key: str, tensor: Tensor) -> None:
    if is_quantized(tensor):
        kind = "FP8" if tensor.is_floating_point() else f"packed in {tensor.dtype}"
        raise UnsupportedError(
            f"the checkpoint's {key} is {kind}, but has no scales beside it that Octile knows; "
            "check that the files are whole, or load the unquantized checkpoint"
        )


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
