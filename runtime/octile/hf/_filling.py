"""Puts Octile's layers into a model while transformers loads it, and fills their parameters.

The layers go in while the model is on the meta device, with plain parameters. transformers then
shards and places those like any others. It doesn't load them, as the state_dict leaves them out.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.core_model_loading import rename_source_key
from transformers.distributed import sharding_utils
from transformers.integrations.accelerate import get_device

import octile
from octile import formats
from octile.errors import ArgumentError, UnsupportedError
from octile.formats import Quantized
from octile.hf import _stacked
from octile.hf._assembling import assemble
from octile.hf._files import on_disk
from octile.hf._inventory import Inventory
from octile.hf._stored import find_stored, read
from octile.nn import Experts, Linear, QuantizedWeight, conversion
from octile.nn._operands import K_MULTIPLE
from octile.nn.weight import sharding
from octile.ops.tracing import is_distributed

_logger = logging.getLogger("octile.nn")
_SCALE_BYTES = 3 / 32  # for each value: INT4 in groups of 32 with zero points, which takes most


class Filler:
    """Call `keep_formats` or `quantize`, then `reserve`, and `fill` once the rest is loaded.

    Attributes:
        sizes: The bytes that each value of a quantized parameter will take, by its key.
    """

    def __init__(self, model: Any, inventory: Inventory) -> None:
        self._model, self._inventory = model, inventory
        self._plain = dict(model.named_parameters(remove_duplicate=False))
        self._arrangements = {name: _stacked.arrangement_of(m) for name, m in model.named_modules()}
        self._sources = inventory.sources
        self._format: str | None = None
        self._extras: dict[str, Quantized] = {}
        self._left: dict[str, str] = {}  # why a module gets its weights dequantized
        self._owned = {*inventory.restacked}  # the keys that `fill` sets, and transformers doesn't
        self._offloaded: dict[str, Tensor] = {}
        self.sizes: dict[str, float] = {}

    def keep_formats(self, extras: Mapping[str, Tensor]) -> None:
        """For a quantized checkpoint. `extras` has the layers that Octile saved dequantized."""
        model = self._model
        for stem, stored in find_stored(extras).items():
            key = rename_source_key(stem, [], [], model.base_model_prefix, self._plain)[0]
            if key in self._sources:
                self._extras[key] = read(stored)
        bits = {key: weight.bits for key, weight in self._extras.items()} | self._inventory.bits
        self._untie(bits)
        self._owned |= bits.keys()
        for name in dict.fromkeys(key.rpartition(".")[0] for key in bits):
            if reason := self._unsupported_reason(name):
                self._left[name] = reason
            else:
                layer = conversion._replacement(model.get_submodule(name), False, "block")
                model.set_submodule(name, layer)
        self.sizes = {
            key: each / 8 + _SCALE_BYTES
            for key, each in bits.items()
            if key.rpartition(".")[0] not in self._left
        }

    def quantize(self, format: str, skip: Iterable[str]) -> None:
        """For an unquantized checkpoint. A layer that it lacks, such as a new head, stays plain."""
        model, self._format = self._model, format
        tied = model.all_tied_weights_keys  # they are not tied yet, so `convert` can't tell
        given = self._sources.keys() - {*tied, *tied.values()}
        left = [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) or _stacked.is_stacked(module)
            if any(p.dim() > 1 and key not in given for key, p in module.named_parameters(name))
        ]
        octile.nn.convert(model, [*skip, *left], format=format)
        size = formats.format_named(format).bits / 8 + _SCALE_BYTES
        self.sizes = {
            k: size for k, p in model.named_parameters() if isinstance(p, QuantizedWeight)
        }

    def _untie(self, quantized: Mapping[str, int]) -> None:
        """A quantized head beside tied embeddings is a weight of its own."""
        model, tied = self._model, self._model.all_tied_weights_keys
        for target in tied.keys() & quantized:
            source = tied.pop(target)
            if source not in self._sources:
                tied[source] = target
            elif isinstance(model._tied_weights_keys, dict):  # or `tie_weights` would tie it again
                model._tied_weights_keys = dict(model._tied_weights_keys)
                model._tied_weights_keys.pop(target, None)

    def _unsupported_reason(self, name: str) -> str | None:
        module = self._model.get_submodule(name)
        if _stacked.is_stacked(module):
            if not all(f"{name}.{own}" in self._owned for own in _stacked.PROJECTIONS):
                return "not both of its experts' products are quantized"
            return _stacked.unsupported_reason(module, K_MULTIPLE)
        if type(module) is not torch.nn.Linear:
            return f"Octile has no layer in place of a {type(module).__name__}"
        if f"{name}.weight" in self._model.all_tied_weights_keys.values():
            return "its weight is tied to another module's"
        return "in_features is not a multiple of 16" if module.in_features % K_MULTIPLE else None

    def reserve(self) -> None:
        """Gives the layers their plain parameters back, and hides those that `fill` will set."""
        for name, layer in self._model.named_modules():
            if isinstance(layer, (Linear, Experts)):
                layer._hf_quantized_needs_local_tp = True  # it multiplies its own shards
                for own, _ in list(layer.named_parameters(recurse=False)):
                    key = f"{name}.{own}"
                    layer._parameters[own] = self._plain[key].requires_grad_(False)
                    self._owned |= {key} & self._sources.keys()
        self._owned = {key for owned in self._owned for key in self._sources[owned].targets}

        def hide(module: Module, state: dict[str, Tensor], *rest: Any) -> None:
            for key in self._owned:
                state.pop(key, None)

        self._hiding = self._model.register_state_dict_post_hook(hide)

    def fill(self, device_map: dict[str, Any] | None, offload_folder: Any) -> None:
        """One source at a time, so that no more than one weight is ever held unquantized."""
        model, device_map = self._model, device_map or {"": "cpu"}
        # accelerate runs offloaded layers on the first accelerator, which also casts them fastest.
        main = next((d for d in device_map.values() if d not in ("cpu", "disk")), "cpu")
        # Under pipeline parallelism, a rank has only some of the layers.
        wanted = self._owned & dict(model.named_parameters(remove_duplicate=False)).keys()
        for first, source in self._sources.items():
            if first not in wanted or first != source.targets[0]:
                continue
            place = get_device(device_map, first)
            device = torch.device(main if place in ("cpu", "disk") else place)
            if device.type == "meta":
                raise UnsupportedError(f"device_map leaves {first} on meta; give it a real device")
            arrangement = self._arrangements[first.rpartition(".")[0]]
            for key, found in assemble(model, self._inventory, source, arrangement, device).items():
                value = self._shard(key, self._held(key, found, device))
                if (place := get_device(device_map, key)) == "disk":
                    value = on_disk(value.to("cpu"), offload_folder)
                else:
                    value = value.to(place)
                if place in ("cpu", "disk"):
                    self._offloaded[key] = value
                name, _, own = key.rpartition(".")
                parameter = Parameter(value, model.get_parameter(key).requires_grad)
                setattr(model.get_submodule(name), own, parameter)
        if self._owned & {*model.all_tied_weights_keys.values()}:
            model.tie_weights(recompute_mapping=False)
        if self._left:
            lines = "\n".join(f"  {name}: {reason}" for name, reason in self._left.items())
            _logger.warning(
                "Octile cannot run these layers, and holds them dequantized:\n%s", lines
            )

    def _held(self, key: str, value: Tensor | Quantized, device: torch.device) -> Tensor:
        """The whole parameter, as its module holds it."""
        name, _, own = key.rpartition(".")
        like, arrangement = self._plain[key], self._arrangements[name]
        shape = like.shape if isinstance(value, Tensor) else arrangement.turned(like).shape
        if tuple(value.shape) != shape:
            raise UnsupportedError(
                f"the checkpoint's tensors for {key} give the shape {tuple(value.shape)}, but its "
                f"config asks for {tuple(shape)}; check that the files are whole"
            )
        if key not in self.sizes:
            if not isinstance(value, Tensor):
                value = arrangement.turned(octile.dequantize(value, like.dtype))
            return value.to(device, like.dtype, copy=True).contiguous()
        weight: Quantized | None
        if not isinstance(value, Tensor):
            weight = _stacked.sorted_weight(arrangement, own, value)
        elif self._format:
            weight = _stacked.quantized(
                arrangement, own, value.to(device, like.dtype), self._format
            )
        else:
            # Another program may have changed the values since Octile saved them with their extras.
            value, extra = value.to(device, copy=True), self._extras.get(key)
            weight = extra.map(lambda tensor: tensor.to(device, copy=True)) if extra else None
            if not weight or not value.equal(
                _stacked.values(arrangement, own, weight, value.dtype)
            ):
                self._left[name] = "the files hold no quantized form of its values"
                return value.to(like.dtype)
        return QuantizedWeight.of(weight, like.dtype, arrangement.of_weight(own))

    def _shard(self, key: str, whole: Tensor) -> Tensor:
        """This rank's part, where transformers has sharded the parameter."""
        like = self._model.get_parameter(key)
        if not is_distributed(like):
            return whole
        if isinstance(whole, QuantizedWeight):
            shard, reason = None, "another rank's shard would end inside a block"
            try:
                shard = sharding.distribute(whole, like.device_mesh, like.placements)
            except (ArgumentError, UnsupportedError) as error:
                reason = str(error)
            if _on_every_rank(shard is not None, like.device_mesh) and shard is not None:
                return shard
            self._left[key.rpartition(".")[0]], whole = reason, whole.dequantize()
        local: Any = sharding_utils.DtensorShardOperation(like).shard_tensor(whole)
        return sharding_utils._dtensor_from_local_like(local.clone(), like)

    def finish(self) -> None:
        """Hands the offloaded parameters to accelerate's hooks, which share one dictionary."""
        self._hiding.remove()
        hooks = (getattr(module, "_hf_hook", None) for module in self._model.modules())
        if not (hook := next((each for each in hooks if getattr(each, "offload", False)), None)):
            return
        offloaded, tied = hook.weights_map.dataset, self._model.all_tied_weights_keys
        # It would open the checkpoint's files by name, but a save may replace those.
        for key, place in offloaded.index.items():
            source = self._sources.get(key) or self._sources.get(tied.get(key))
            if source and not source.converter and "safetensors_file" in place:
                offloaded.state_dict[key] = self._inventory.tensors[source.stems[0][0]]
        for key, value in self._offloaded.items():
            offloaded.state_dict |= dict.fromkeys(
                [key, *(k for k in tied if tied[k] == key)], value
            )


def _on_every_rank(condition: bool, mesh: Any) -> bool:
    flag = torch.tensor(int(condition), device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group)
    return bool(flag)
