"""What the frozen layers share: moving, sharding, saving and loading their quantized weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from octile._checks import check_choice
from octile.errors import ArgumentError, OctileError, UnsupportedError
from octile.formats import CLASSES, Int4, Nvfp4, Packed, Quantized
from octile.formats.int4 import GPTQ_OFFSETS, GptqVersion
from octile.nn import _offloading, _pickles
from octile.nn._callers import arguments_of
from octile.nn._loading import WeightLoad
from octile.nn.weight import sharding, state
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import Held, copied
from octile.nn.weight.tensor import held_by, values_of, wrap
from octile.ops.pack import for_caller
from octile.ops.tracing import is_distributed
from octile.options import Options, check_options
from octile.scaled import FLOAT_DTYPES

_COPY_TO_TRAIN = ("peft.utils.other", "peft.tuners.ln_tuning")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuantizedModule(torch.nn.Module):
    """Each weight is one parameter, and several tensors in the state.

    Attributes:
        arrangement: The order in which the parameters show their values.
        options: Those of each call, such as `cast_input`. The state doesn't hold them.
        gptq_version: That of the `qzeros` that `load_state_dict` is given, as for `Int4.from_gptq`.
        _stored_names: For each weight and each of its tensors, the names that a state may use.
        _biases: The name of each weight's bias.
        _kept_names: Tensors of a checkpoint that the layer only keeps for saving.
        _unquantized_version: That of a state with an unquantized weight. The next is the newest,
            and may have INT4 and NVFP4 weights too.
    """

    arrangement = Arrangement()
    options: Options | None = None
    gptq_version: GptqVersion | None = None
    _stored_names: ClassVar[dict[str, tuple[tuple[str, ...], ...]]]
    _biases: ClassVar[dict[str, str]]
    _kept_names: ClassVar[tuple[str, ...]] = ()
    _unquantized_version: ClassVar[int]

    # `torch.jit.save` would crash on a parameter without memory, and a trace has the weight's
    # tensors as constants anyway. It heeds this list only in a module with an exported method.
    __jit_ignored_attributes__ = (
        *("weight", "gate_up_proj", "down_proj"),
        *("arrangement", "options", "gptq_version"),
    )
    __jit_unused_properties__: ClassVar = ["_version", "is_transposed"]

    @torch.jit.export
    def _exported(self) -> None:
        return None

    def _default_names(self, name: str, format: type[Quantized]) -> Sequence[str]:
        return [name + suffix for suffix in format.checkpoint_suffixes]

    def _names_of(self, name: str, held: Held) -> Sequence[str]:
        if held.published:
            return [*held.published]
        return (held.names or self._default_names(name, CLASSES[held.format]))[: len(held.forms)]

    def _hold(self, name: str, weight: Held | Tensor, dtype: torch.dtype) -> None:
        shard = wrap(Contents(weight, self.arrangement.of_weight(name)), dtype)
        self._parameters[name] = frozen(sharding.with_local(self._parameters.get(name), shard))

    def _held(self, name: str) -> Held | None:
        return held_by(sharding.local(self._parameters.get(name)))

    def _unquantized(self) -> dict[str, Any]:
        """The weights that a merge, or another write, has left as plain values."""
        weights = self._parameters.keys() & self._stored_names.keys()
        return {name: self._parameters[name] for name in weights if not self._held(name)}

    def _has_newest_format(self) -> bool:
        held = filter(None, map(self._held, self._stored_names))
        return any(CLASSES[each.format] in (Int4, Nvfp4) for each in held)

    def _format_name(self, name: str) -> str:
        return CLASSES[held.format].name if (held := self._held(name)) else "unquantized"

    def _operand(self, name: str) -> Packed | Quantized:
        if not (held := self._held(name)):
            raise UnsupportedError(
                f"{name} is unquantized, as after a merge; use it as it is, or convert it again"
            )
        return for_caller(held.operand())

    def _stored(self, name: str) -> dict[str, Tensor]:
        """The named weight's entries in the state."""
        weight, held = self._parameters[name], self._held(name)
        assert weight is not None
        shard = sharding.local(weight)
        if not held:
            return {name: sharding.with_local(weight, values_of(shard))}
        tensors = state.lend(shard.contents)
        if is_distributed(weight):
            tensors = sharding.as_distributed(weight, tensors)
        return dict(zip(self._names_of(name, held), tensors, strict=True))

    def _weight_with(self, key: str) -> str | None:
        """The name of the quantized weight that has this key in the state."""
        for name, choices in self._stored_names.items():
            held = any(key in names for names in choices) and self._held(name)
            if held and key in self._names_of(name, held):
                return name
        return None

    def __getattr__(self, name: str) -> Any:
        """Every key of the state is an attribute, which `torch.distributed.checkpoint` assumes."""
        if name not in self._stored_names and (weight := self._weight_with(name)):
            return self._stored(weight)[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._stored_names and name in self._parameters and is_distributed(value):
            self._parameters[name] = value  # FSDP2 hands over the shards that it has made
            return
        if name not in self._stored_names and self._weight_with(name):
            raise UnsupportedError(
                f"{name} is a part of a quantized weight, and can't be replaced by itself; "
                "load it with load_state_dict"
            )
        if name == "options":
            check_options(value, of_layer="weight" not in self._stored_names)
        if name == "gptq_version" and value is not None:
            check_choice(name, value, GPTQ_OFFSETS)
        if name == "_hf_hook":
            _offloading.assemble_weights(self, value)
        super().__setattr__(name, value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        _pickles.upgrade(self)
        # An adapter's file holds plain values for a module that PEFT copies to train it.
        if any(arguments_of(package, "adapter_name") for package in _COPY_TO_TRAIN):
            self.requires_grad_().requires_grad_(False)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """`parallelize_module` hands over a shard of the values. The layer cuts its own instead."""
        whole: Any = self._parameters.get(name)
        if is_distributed(param) and held_by(whole):
            given: Any = param
            param = frozen(sharding.distribute(whole, given.device_mesh, given.placements))
            ours, theirs = (sharding.local(each).detach().float() for each in (param, given))
            if not param.is_meta and ours.dist(theirs) > 0.01 * ours.norm():  # both are rounded
                raise ArgumentError(
                    f"the shard of {name} differs from this rank's own quantized weight; "
                    "load the checkpoint on every rank before sharding"
                )
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and their like change the type that a weight shows, and not its format."""
        parameters = dict(self._parameters)
        ours = [name for name in self._stored_names if self._held(name)]
        kept = {name: self._buffers[name] for name in self._kept_names if name in self._buffers}
        self._parameters.update(dict.fromkeys(ours))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update({name: parameters[name] for name in ours})
        self._buffers.update({name: _keep_dtype(fn, each) for name, each in kept.items()})
        for name in ours:
            self._parameters[name] = _applied(fn, parameters[name])
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        # Under this option, PyTorch removes each frozen parameter from the state by its name.
        options = arguments_of("torch.distributed.checkpoint.state_dict", "info").get("info")
        drops_frozen = getattr(options, "ignore_frozen_params", False)
        for name, tensor in own.items():
            entries = {name: tensor}
            if name in self._stored_names and drops_frozen and self._held(name):
                entries = {name: getattr(self, name)}
            elif name in self._stored_names and not keep_vars:
                entries = self._stored(name)
            destination.update({prefix + key: each for key, each in entries.items()})

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """The weights load after all other hooks, such as the one with which FSDP2 reshards."""
        with self._register_load_state_dict_pre_hook(self._load_weights):
            super()._load_from_state_dict(*arguments)

    def _load_weights(
        self,
        given: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Changes nothing if any tensor is unfit. PyTorch is left to copy each weight to itself."""
        weights = [name for name in self._stored_names if name in self._parameters]
        names = [each for name in weights for some in self._stored_names[name] for each in some]
        own = {
            name: given.pop(prefix + name)
            for name in (*names, *self._kept_names)
            if isinstance(given.get(prefix + name), Tensor)
        }
        try:
            version = metadata.get("version", 1)
            if version > self._unquantized_version + 1:
                raise ArgumentError(f"{names[0]} has layout version {version}; upgrade Octile")
            self._check_biases(given, prefix)
            assign = metadata.get("assign_to_params_buffers", False)
            steps = {name: WeightLoad(self, name, own, version, assign) for name in weights}
            self._order_biases(given, prefix, steps)
        except OctileError as error:
            errors.append(f"{prefix}{error}")
            own_tensors = [*self._parameters.items(), *self._buffers.items()]
            given.update({prefix + k: t for k, t in own_tensors if t is not None})
            return
        for name, step in steps.items():
            step.finish()
            missing.extend(prefix + each for each in step.missing if strict)
            given[prefix + name] = self._parameters[name] if step.values is None else step.values
        for name in own.keys() & self._kept_names:
            device = (own[name] if assign else given[prefix + weights[0]]).device
            self.register_buffer(name, copied(own[name], device))
            given[prefix + name] = self._buffers[name]

    def _order_biases(self, given: dict[str, Any], prefix: str, steps: dict[str, Any]) -> None:
        """Puts the state's biases in the order of the layer's. `steps` has each weight's load."""

    def _check_biases(self, given: Mapping[str, Any], prefix: str) -> None:
        for name in self._biases.values():
            bias, own = given.get(prefix + name), self._parameters.get(name)
            if not isinstance(bias, Tensor) or own is None:
                continue
            if bias.dtype not in FLOAT_DTYPES or bias.shape != own.shape:
                size = " x ".join(map(str, own.shape))
                raise ArgumentError(
                    f"{name} is {state.spell(bias)}, but the layer needs {size} floats"
                )


def frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor, requires_grad=False)


def _applied(fn: Callable[[Tensor], Tensor], weight: Any) -> Any:
    """The same parameter where PyTorch would keep it, which is on any device but the meta one."""
    shard = sharding.local(weight)
    dtype = fn(torch.empty(0, dtype=shard.dtype, device=shard.device)).dtype
    contents = shard.contents.map(functools.partial(_keep_dtype, fn))
    if (shard.is_meta and contents.tensors[0].is_meta) or contents.tensors[0] is shard.part0:
        contents = shard.contents
    if contents is shard.contents and dtype == shard.dtype:
        return weight
    new = sharding.with_local(weight, wrap(contents, dtype))
    if is_distributed(weight) or new.is_meta != weight.is_meta:
        return Parameter(new, weight.requires_grad)
    weight.become(new)
    return weight


def _keep_dtype(fn: Callable[[Tensor], Tensor], tensor: Any) -> Any:
    """A module's methods leave integers as they are. Only `type` converts every tensor."""
    bits = tensor.view(_BITS[tensor.element_size()])
    moved = fn(bits)
    if moved is bits:  # a new view of an inference tensor would be unusable
        return tensor
    return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(tensor.dtype)
