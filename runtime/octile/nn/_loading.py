"""Loads one weight of a frozen layer from a state, in two steps, so a fault changes nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from octile.errors import ArgumentError, OctileError
from octile.formats import CLASSES
from octile.formats.earlier import is_earlier_mxfp4, unpack_earlier_mxfp4
from octile.nn.weight import published, sharding, state
from octile.nn.weight.held import Held, copied
from octile.nn.weight.parts import Parts
from octile.nn.weight.tensor import QuantizedWeight, held_by, values_of
from octile.ops.tracing import is_distributed
from octile.scaled import FLOAT_DTYPES


class WeightLoad:
    """The constructor checks and packs the state's tensors, and `finish` gives them to the layer.

    Attributes:
        weight: The new weight, or None if there is none yet.
        values: Plain values for a weight that is unquantized already, which PyTorch loads.
        parts: What is left open, if the weight's tensors come in several calls.
        has_data: Whether the state has the weight's elements, quantized or not.
        has_stored: Whether the state has any of a quantized weight's own tensors.
        stays_quantized: Whether the weight is quantized, and no state of this version changes that.
        missing: The names that the state lacks.
    """

    def __init__(
        self, layer: Any, name: str, tensors: Mapping[str, Tensor], version: int, assign: bool
    ) -> None:
        self.layer, self.name, self.assign = layer, name, assign
        self.parameter, self.held = layer._parameters[name], layer._held(name)
        shard = sharding.local(self.parameter)
        self.contents = shard.contents if isinstance(shard, QuantizedWeight) else None
        self.weight: Held | Tensor | None = None
        self.values: Tensor | None = None
        self.parts: Parts | None = None
        # Only Octile gives a state such a version, and it writes `qzeros` in GPTQ's first.
        self.gptq_version: Any = 1 if version > layer._unquantized_version else layer.gptq_version
        own_names = layer._names_of(name, self.held) if self.held else [name]
        # PyTorch's distributed loaders put the parameters themselves beside the stored tensors.
        is_own = tensors.get(name) is self.parameter
        others = {key: each for key, each in tensors.items() if not (is_own and key == name)}
        given = state.find(others, layer._stored_names[name])
        self.missing = [each for index, each in enumerate(own_names) if index not in given]
        takes_values = version >= layer._unquantized_version
        self.stays_quantized = self.held is not None and not takes_values
        if given:
            self._read(given, takes_values)
        self.has_data = 0 in given
        is_parameter = self.has_data and isinstance(sharding.local(given[0][1]), QuantizedWeight)
        self.has_stored = bool(given) and not (is_parameter or self.is_unquantized)
        if is_own or state.is_whole(given) or self.is_unquantized:
            self.missing = []
        if self.weight is not None and self.contents and not assign:
            try:
                self.contents.check_replaceable(self.weight)
            except OctileError as error:
                raise ArgumentError(f"{name} can't be loaded: {error}") from None

    @property
    def is_unquantized(self) -> bool:
        return self.values is not None or isinstance(self.weight, Tensor)

    def finish(self) -> None:
        if self.weight is not None and self.contents and not self.assign:
            self.contents.replace(self.weight)
        elif self.weight is not None:
            dtype = (self.weight if isinstance(self.weight, Tensor) else self.parameter).dtype
            self.layer._hold(self.name, self.weight, dtype)
        if self.parts:
            self.layer._parameters[self.name].contents.note_parts(self.parts)

    def _read(self, given: state.Given, takes_values: bool) -> None:
        first = given[0][1] if 0 in given else None
        takes_values = takes_values or isinstance(first, QuantizedWeight)
        is_values = first is not None and first.dtype in FLOAT_DTYPES and len(given) == 1
        if source := held_by(sharding.local(first)):  # another layer's parameter
            self.weight, self.missing = self._copy_of(source), []
        elif is_values and not self.held:
            self.values = first
        elif is_values and takes_values and not is_distributed(self.parameter):
            self.weight = self._unquantized(given[0][1])
        elif is_distributed(self.parameter):
            self.weight = self._shard(given)
        else:
            self._whole(given)

    def _copy_of(self, source: Held) -> Held:
        shape = self.layer.arrangement.turned_shape(sharding.local(self.parameter).shape)
        if source.shape != shape:
            raise ArgumentError(f"{self.name} has shape {source.shape}, but must have {shape}")
        return self._hold(source.format, source.stored(), source.names, source.published)

    def _unquantized(self, tensor: Tensor) -> Tensor:
        if tensor.shape != self.parameter.shape:
            size = tuple(self.parameter.shape)
            raise ArgumentError(f"{self.name} is {state.spell(tensor)}, but must have shape {size}")
        tensor = values_of(tensor)
        if self.assign:
            return tensor.contiguous()
        return copied(tensor.to(self.parameter.dtype), self.parameter.device)

    def _shard(self, given: state.Given) -> Held:
        """The other ranks' shards are in the present format, so it has to stay."""
        if not self.held:
            raise ArgumentError(f"{self.name} is sharded unquantized; load before sharding")
        stored = self.held.stored()
        if published.is_translated(state.in_order(given)):
            if not state.is_whole(given):
                raise ArgumentError(f"{self.name} is sharded, so its tensors must come together")
            shape = self.parameter.shape
            weight = state.read(given, shape, state.gptq_version(given, shape, self.gptq_version))
            given = {index: (given[index][0], t) for index, t in enumerate(weight.as_bytes())}
        if max(given) >= len(stored) or (given.keys() >= {0, 1} and len(given) < len(stored)):
            raise ArgumentError(
                f"{self.name} comes as {len(given)} tensors, but the sharded layer holds "
                f"{len(stored)}; load the checkpoint before sharding"
            )
        for index, (name, tensor) in given.items():
            stored[index] = sharding.own_part(self.parameter, index, name, tensor.detach())
        return self._hold(self.held.format, stored, self.held.names)

    def _whole(self, given: state.Given) -> None:
        shape = self.layer.arrangement.turned_shape(self.parameter.shape)
        if not self.contents and not state.is_whole(given):
            raise ArgumentError(f"{self.name} and its scales must come together in one state")
        if not self.assign:
            given = {i: (name, t.to(self.parameter.device)) for i, (name, t) in given.items()}
        if given.keys() == {0, 1} and is_earlier_mxfp4(given[0][1], given[1][1]):
            # Earlier releases saved packed MXFP4 under FSDP2.
            pair = unpack_earlier_mxfp4(given[0][1], given[1][1]).as_bytes()
            given = {i: (given[i][0], tensor) for i, tensor in enumerate(pair)}
        present = self._present if self.held and not self.held.is_blank else None
        self.parts = parts = Parts(given, shape, self.contents, present, self.gptq_version)
        if not (weight := parts.weight):
            return
        tensors = state.in_order(parts.tensors)
        if parts.version != 1:  # so that each `qzeros` in a layer's state is in version 1
            form: Any = weight.as_bytes(), None
        elif published.is_translated(tensors):
            form = weight.as_bytes(), None, published.outline(tensors)
        else:
            stored = [*tensors.values()]
            if weight.is_packed:
                weight = weight.unpack()
                stored = [*weight.as_bytes()]
            form = stored, tuple(tensors)
        self.weight = self._hold(type(weight).__name__, *form)

    def _present(self) -> state.Given:
        own = zip(self.layer._names_of(self.name, self.held), self.held.state(), strict=True)
        return state.find(dict(own), self.layer._stored_names[self.name])

    def _hold(
        self,
        format: str,
        stored: Any,
        names: tuple[str, ...] | None,
        outline: published.Stored | None = None,
    ) -> Held:
        cut = self.held.cut if self.held else None
        if self.contents and not self.assign:
            return self.contents.prepare(format, stored, names, cut, outline)
        if not self.assign:
            stored = [copied(each, self.parameter.device) for each in stored]
        return dataclasses.replace(Held.of(CLASSES[format], stored, names, cut), published=outline)
