"""Turns what a model holds into the tensors of a checkpoint that other libraries load too."""

import collections
import functools
import itertools
import logging
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, rename_source_key

from octile import formats
from octile.formats import Int4, Nvfp4, Quantized, rows
from octile.hf import _configs, _conversions, _readers, _stacked, _stored
from octile.hf._choosing import output_heads
from octile.hf._stored import Origin, Stored, holds_codes
from octile.nn.weight.arrangement import Arrangement
from octile.scaled import WHOLE, scale_shape

_logger = logging.getLogger("octile.nn")
Held = dict[str, Tensor | Quantized]
_ANY_SHAPE = (128, 128)
_Unit = tuple[str, ...]  # the keys of weights that are saved all quantized, or none
# Beside a weight, these serve only its quantized form.
_CALIBRATION = re.compile(
    r"(.*)[._]((input|activation)_(global_)?scale\w*|(input|weight)_zero_point|weight_shape)"
)


class _UnfitError(Exception):
    """Says why a unit can't be saved quantized."""


class Checkpoint:
    """A quantized checkpoint keeps its format. Any other gets the one that most weights are in.

    Args:
        keep: Gives what to hold of each new tensor.

    Attributes:
        tensors, config: The checkpoint's tensors, and the description of their format.
        unquantized: The modules that the description must exempt.
        extras: The quantized form of the weights that `tensors` has dequantized.
    """

    def __init__(self, model: Any, origin: Origin, held: Held, keep: Callable[[Any], Any]) -> None:
        self._model, self._origin = model, origin
        self._weights = {key: each for key, each in held.items() if isinstance(each, Quantized)}
        plain = {key: each for key, each in held.items() if isinstance(each, Tensor)}
        self._choose_format()
        conversions = _conversions.for_saving(model, self.config, not origin.config)
        self._revert = functools.partial(_conversions.revert, model, conversions)
        back = [each.reverse_transform() for each in reversed(conversions)]
        self._converters = [each for each in back if isinstance(each, WeightConverter)]
        self._renamings = [each for each in back if each not in self._converters]
        # A quantized checkpoint is saved as it came, unless vLLM would silently get it wrong.
        by_module = {_module(key): weight for key, weight in self._weights.items()}
        self._is_as_it_came = origin.config and not _readers.misreads(by_module)
        written: dict[_Unit, dict[str, Stored]] = {}
        reasons: dict[_Unit, str] = {}
        for unit, fills_its_tensors in self._units(plain).items():
            try:
                if not fills_its_tensors:
                    raise _UnfitError("the file joins them with unquantized ones")
                written[unit] = keep(self._lay_out(unit))
            except _UnfitError as reason:
                reasons[unit] = str(reason)
        for unit in self._share_global_scales(written, keep):
            reasons[unit] = "vLLM joins them under one global scale, which can't hold their values"
            del written[unit]
        # Dequantizing a layer may force that of another, which vLLM joins with it.
        while units := self._half_joined(written, {*plain, *itertools.chain(*reasons)}):
            reasons |= dict.fromkeys(sorted(units), "vLLM joins them with unquantized ones")
            written = {unit: stored for unit, stored in written.items() if unit not in units}
        self.extras: dict[str, Tensor] = {}
        for key in itertools.chain(*reasons):
            weight, own = self._weights[key], key.rpartition(".")[2]
            self.extras |= keep(_stored.named(key, weight.map(lambda t: t.contiguous().clone())))
            plain[key] = keep(_stacked.values(self._arrangement(key), own, weight, model.dtype))
        for target in origin.repeated:
            if target not in held and (source := model.all_tied_weights_keys.get(target)) in plain:
                plain[target] = plain[source].clone()
        stems = {stem: stored for unit in written.values() for stem, stored in unit.items()}
        self.tensors: dict[str, Tensor] = {}
        for key, tensor in self._revert(dict(plain)).items():
            turns = _readers.wants_turned(model, key, tensor.shape)
            self.tensors[key] = tensor.mT if turns else tensor
        self.tensors |= {key: each for stored in stems.values() for key, each in stored.items()}
        # A layer that the model has gained since it was loaded replaces the source's unused one.
        unused = _stored.find_stored(origin.unused)
        replaced = {key for stem in (*stems, *self.tensors) for key in unused.get(stem, [stem])}
        self.tensors |= {key: t for key, t in origin.unused.items() if key not in replaced}
        dropped = origin.weights.keys() - stems.keys()
        self._drop_calibration(dropped)
        self.unquantized = {_module(stem) for stem in dropped}
        others = self._unquantized(plain, {key for unit in written for key in unit})
        if not _configs.matches_parts_of_names(self.config):
            self.unquantized |= others
        elif dropped or not origin.config:
            names = " ".join(stems)
            self.unquantized |= {name for name in others - self.unquantized if name not in names}
        _report(reasons)

    def _choose_format(self) -> None:
        sizes: collections.Counter[type[Quantized]] = collections.Counter()
        for weight in self._weights.values():
            # vLLM would round joined weights again to share one scale, but keeps one for each row.
            kind = type(rows.by_row(weight.map(lambda t: t.to("meta"))))
            sizes[kind] += math.prod(weight.shape)
        self._kind = max(sizes, key=sizes.__getitem__, default=formats.format_named("block"))
        self._int4 = [each for each in self._weights.values() if isinstance(each, Int4)]
        has_experts = any(len(weight.shape) == 3 for weight in self._weights.values())
        has_experts = has_experts and _conversions.takes_experts_one_by_one(self._model)
        is_gpt_oss = any(self._arrangement(key).interleaved for key in self._weights)
        self._is_in_blocks = is_gpt_oss and self._kind.name == _stored.FORMAT_IN_BLOCKS
        own = (
            {"quant_method": self._kind.name}
            if self._is_in_blocks
            else _configs.config_for(self._empty(_ANY_SHAPE), has_experts)
        )
        self.config: dict[str, Any] = self._origin.config or own
        self._gptq_version = _configs.gptq_version(self.config)

    def _empty(self, shape: tuple[int, ...]) -> Quantized:
        """A weight in a new checkpoint's format. For INT4, the smallest group holds all others."""
        empty = self._kind.zeros(shape, "meta")
        if not isinstance(empty, Int4):
            return empty
        group = min((each.block[1] for each in self._int4 if each.block[1] > 0), default=WHOLE)
        if shape[-1] % group:
            raise _UnfitError("the checkpoint's format can't hold their values")
        scale = self._int4[0].scale.new_empty(scale_shape(shape, (1, group)), device="meta")
        empty = Int4(empty.data, scale).with_block((1, group))
        has_zero_points = any(each.zero_point is not None for each in self._int4)
        return _stored.with_zero_points(empty) if has_zero_points else empty

    def _arrangement(self, key: str) -> Arrangement:
        return getattr(self._model.get_submodule(_module(key)), "arrangement", Arrangement())

    def _units(self, plain: dict[str, Tensor]) -> dict[_Unit, bool]:
        """Those of a layer, or of layers that share a tensor in the file, as q, k and v may.

        Each comes with whether no plain weight belongs to it too.
        """
        groups = collections.defaultdict(list)
        for key in (*self._weights, *(key for key, each in plain.items() if each.dim() > 1)):
            is_stack = key.endswith(_stacked.PROJECTIONS)
            groups[
                _module(key) if is_stack else rename_source_key(key, [], self._converters)[0]
            ].append(key)
        units = {tuple(k for k in keys if k in self._weights): keys for keys in groups.values()}
        return {unit: len(unit) == len(keys) for unit, keys in units.items() if unit}

    def _lay_out(self, unit: _Unit) -> dict[str, Stored]:
        """By their stems in the file."""
        arrangement, is_stack = self._arrangement(unit[0]), unit[0].endswith(_stacked.PROJECTIONS)
        if not self._is_as_it_came:
            for key in unit:
                shape = self._weights[key].shape
                if reason := _readers.unsupported_reason(self._model, key, shape, self._kind):
                    raise _UnfitError(reason)
        found = {}
        for keys in [(key,) for key in unit] if is_stack else [unit]:
            for stem, piece in self._pieces(keys, arrangement).items():
                like = self._form(stem, piece.shape, arrangement, is_stack)
                turned = _stored.is_turned(like, piece.shape[-2], arrangement.transposed)
                if not (stored := _stored.lay_out(piece, like, turned, self._gptq_version)):
                    raise _UnfitError("the checkpoint's format can't hold their values")
                found[stem] = stored
        return found

    def _pieces(self, keys: _Unit, arrangement: Arrangement) -> dict[str, Quantized]:
        """Undoes transformers' conversions, which join, split or permute the rows."""
        spread = {
            key: rows.by_row(
                _stacked.own_weight(arrangement, key.rpartition(".")[2], self._weights[key])
            )
            for key in keys
        }
        first = spread[keys[0]]
        if len({_stored.kind_of(weight) for weight in spread.values()}) > 1:
            raise _UnfitError("the file joins them, but they are in different formats")
        pieces = _stored.through(self._revert, spread)
        matched = [each for each in self._converters if each.rename_source_key(keys[0])[1]]
        names = (name.rstrip("$") for each in matched for name in each.target_patterns)
        is_new_block = not self._origin.config and self.config["quant_method"] == "fp8"
        if is_new_block and len(first.shape) == 2 and not all(n.endswith("weight") for n in names):
            raise _UnfitError("transformers would split them, and drop their scales")
        if len(first.shape) == 3 and all(map(_stored.only_turns, matched)):
            return dict.fromkeys(pieces, first)
        for piece in pieces.values():
            if piece.shape[-1] != first.shape[-1] or not piece.fits(piece.block):
                raise _UnfitError("the file transposes them, or splits their columns")
        return pieces

    def _form(
        self, stem: str, shape: tuple[int, ...], arrangement: Arrangement, is_stack: bool
    ) -> Stored:
        """The names, types and shapes that the checkpoint has for a weight."""
        if self._origin.config:
            if stem not in self._origin.weights:
                raise _UnfitError("the checkpoint had them unquantized")
            return self._origin.weights[stem]
        if shape[-1] % self._kind.layer_k_multiple:
            raise _UnfitError("the checkpoint's format can't hold their values")
        empty = self._empty(shape)
        if self._is_in_blocks:
            if not is_stack:
                raise _UnfitError("gpt-oss's format has only experts")
            return _stored.named_in_blocks(stem, empty)
        if len(shape) == 3:  # without a GPU, transformers would drop even block FP8's scales
            raise _UnfitError("other libraries can't read stacked experts in this format")
        if not stem.endswith(".weight"):  # as in `in_proj_weight`
            raise _UnfitError("other libraries look for no scales under their names")
        if _configs.is_modelopt(self.config):
            return _stored.named(stem, empty.replace(global_scale=torch.empty((), device="meta")))
        return _stored.named_for_compressed_tensors(stem, empty)

    def _share_global_scales(
        self, written: dict[_Unit, dict[str, Stored]], keep: Callable[[Any], Any]
    ) -> set[_Unit]:
        """vLLM keeps one for the NVFP4 weights that it joins. Returns those that can't share one.

        Weights whose global scales are still the source's are left as they came.
        """
        stems = {_module(stem): (unit, stem) for unit, each in written.items() for stem in each}
        unfit, has_nvfp4 = set(), any(isinstance(each, Nvfp4) for each in self._weights.values())
        for group in _readers.joined_groups(stems) if has_nvfp4 else ():
            places = [stems[name] for name in group]
            weights: list[Any] = [_stored.read(written[unit][stem]) for unit, stem in places]
            if not all(isinstance(each, Nvfp4) for each in weights) or all(
                self._came_with(stem, written[unit][stem]) for unit, stem in places
            ):
                continue
            largest = max((each.global_scale for each in weights), key=float)
            for (unit, stem), weight in zip(places, weights, strict=True):
                if weight.global_scale.equal(largest):
                    continue
                moved = _stored.with_global_scale(weight, largest)
                if stored := moved and _stored.lay_out(moved, written[unit][stem]):
                    written[unit][stem] = keep(stored)
                else:
                    unfit.add(unit)
        return unfit

    def _came_with(self, stem: str, stored: Stored) -> bool:
        """Whether the source had this very global scale."""
        *_, (key, global_scale) = stored.items()
        source = self._origin.weights.get(stem)
        return source is not None and source[key].equal(global_scale)

    def _half_joined(self, written: dict[_Unit, dict[str, Stored]], plain: set[str]) -> set[_Unit]:
        """The linear layers that vLLM joins with unquantized ones."""
        linear = (unit for unit in written if not unit[0].endswith(_stacked.PROJECTIONS))
        units = {_module(stem): unit for unit in linear for stem in written[unit]}
        linear_keys = (key for key in plain if key.endswith(".weight"))
        others = {_module(rename_source_key(key, self._renamings, [])[0]) for key in linear_keys}
        groups = _readers.joined_groups(units.keys() | others)
        mixed = (group for group in groups if not units.keys() >= {*group})
        return {units[name] for group in mixed for name in group if name in units}

    def _drop_calibration(self, stems: set[str]) -> None:
        """vLLM refuses an input's scale beside an unquantized weight."""
        starts = {stem.removesuffix("weight").rstrip(".") for stem in stems}
        for key in list(self.tensors):
            if (match := _CALIBRATION.fullmatch(key)) and match[1] in starts:
                del self.tensors[key]

    def _unquantized(self, plain: dict[str, Tensor], quantized: set[str]) -> set[str]:
        """Under the file's names and the model's, since readers go by either."""
        model = self._model
        head = output_heads(model)[:1]
        heads = {name for name, module in model.named_modules() if module in head}
        stored = _stored.find_stored(self.tensors)
        scales = {key for each in stored.values() for key in each}
        matrices = {
            key: tensor.dim()
            for key, tensor in (plain | self.tensors).items()
            if tensor.dim() > 1 and key not in scales and not holds_codes(tensor)
        }
        # Listing a module exempts all that is under it, so one with a quantized layer is left out.
        paths = {_module(key) for key in (*quantized, *stored)}
        above = {name.rsplit(".", up)[0] for name in paths for up in range(name.count(".") + 1)}
        modules = (heads | {_module(key) for key in matrices}) - above - {""}
        if self.config.get("quant_method") != "compressed-tensors":
            return modules
        stacks = {_module(key) for key, dims in matrices.items() if dims == 3 and "expert" in key}
        # vLLM asks about stacked experts as if each had its own layers, under a prefix of its own.
        tails = {re.sub(r"^\D*\.(?=\w+\.\d)", "", name) for name in stacks & modules}
        return modules | {rf"re:(.*\.)?{re.escape(tail)}\..*" for tail in tails}


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _report(reasons: dict[_Unit, str]) -> None:
    modules: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for unit, reason in reasons.items():
        modules[reason] |= dict.fromkeys(map(_module, unit))
    if lines := [f"  {reason}: {', '.join(names)}" for reason, names in modules.items()]:
        _logger.warning(
            "save_pretrained writes these layers dequantized for other libraries; "
            "octile.hf.from_pretrained gets them back as they are:\n%s",
            "\n".join(lines),
        )
