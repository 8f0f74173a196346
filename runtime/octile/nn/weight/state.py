"""A quantized weight in a `state_dict`: the checkpoint's own tensors, under its names."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from octile.errors import ArgumentError, OctileError
from octile.formats import FORMATS, Quantized, from_stored
from octile.formats.base import BYTES, HELD_AS_BYTES
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import Held
from octile.scaled import FLOAT_DTYPES

# Stored tensors by their number in the format, each with its name.
Given = dict[int, tuple[str, Tensor]]


def lend(contents: Contents) -> list[Tensor]:
    """The stored tensors. A write to any of them reaches the weight, as in any `state_dict`."""
    assert contents.held
    contents.check_complete()
    memory = {tensor.untyped_storage().data_ptr() for tensor in contents.tensors}
    with torch.inference_mode(False), torch.no_grad():
        return [
            tensor
            if tensor.untyped_storage().data_ptr() in memory
            else _Linked.of(tensor.clone() if tensor.is_inference() else tensor, contents, index)
            for index, tensor in enumerate(contents.held.stored())
        ]


class _Linked(Tensor):
    """A stored tensor that the weight holds in another form. Each write to it is loaded.

    Its views are linked too. All else that comes from it is plain, pickles and copies included.
    """

    _load: Callable[[], None]

    @staticmethod
    def of(tensor: Tensor, contents: Contents, index: int) -> Tensor:
        assert contents.held
        owner, forms = weakref.ref(contents), contents.held.forms

        def load() -> None:
            if (weight := owner()) and (held := weight.held) and held.forms == forms:
                stored = [tensor if i == index else each for i, each in enumerate(held.stored())]
                weight.replace(weight.prepare(held.format, stored, held.names, held.cut))

        return _Linked._with(tensor, load)

    @staticmethod
    def _with(tensor: Tensor, load: Callable[[], None]) -> Tensor:
        linked = tensor.as_subclass(_Linked)
        linked._load = load
        return linked

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is Tensor.__deepcopy__:
                return args[0].clone()
            if function in (Tensor.__reduce_ex__, Tensor.__repr__):
                return function(args[0].as_subclass(Tensor), *args[1:], **(kwargs or {}))
            linked = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Linked)]
            versions = [each._version for each in linked]
            result = function(*args, **(kwargs or {}))
            for each, version in zip(linked, versions, strict=True):
                if each._version != version:
                    each._load()

            def link_view(tensor: Tensor) -> Tensor:
                is_plain = type(tensor) is Tensor and not tensor.is_inference()
                bases = (
                    each for each in linked if is_plain and torch._C._is_alias_of(each, tensor)
                )
                return next((cls._with(tensor, base._load) for base in bases), tensor)

            is_tensors = isinstance(result, Tensor) or type(result) in (tuple, list)
            return tree_map_only(Tensor, link_view, result) if is_tensors else result


def names_by_tensor(*conventions: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """For each of a weight's tensors, the names that these conventions give it."""
    columns = itertools.zip_longest(*conventions)
    return tuple(tuple(dict.fromkeys(filter(None, names))) for names in columns)


def find(state: Mapping[str, Tensor], names: Sequence[Sequence[str]]) -> Given:
    """A weight's tensors in a state. `names` has those that each tensor may go by."""
    given: Given = {}
    for index, choices in enumerate(names):
        found = [name for name in choices if name in state]
        if len(found) > 1:
            raise ArgumentError(f"{' and '.join(found)} are both given; keep one")
        if found:
            given[index] = found[0], state[found[0]]
    return given


def read(given: Given, shape: Sequence[int]) -> Quantized:
    """The weight that these tensors make. Each message starts with the name of one."""
    (name, data), *others = (given[index] for index in sorted(given))
    check_data(name, data, shape)
    try:
        return from_stored("the weight", data, *(tensor for _, tensor in others))
    except OctileError as error:
        name, scale = others[0]
        hint = "; NVFP4 is not supported" if scale.dtype == torch.float8_e4m3fn else ""
        raise ArgumentError(
            f"{name} is {spell(scale)}, which fits no format: {error}{hint}"
        ) from None


def check_part(given: Given, shape: Sequence[int]) -> None:
    """Raises unless a format has such tensors. The rest is in another file of the checkpoint."""
    if 0 in given:
        return check_data(*given[0], shape)
    on_meta = {i: (name, torch.empty_like(t, device="meta")) for i, (name, t) in given.items()}
    errors = []
    for format in _formats_for(shape):
        try:
            read({0: ("", format.zeros(shape, "meta").data)} | on_meta, shape)
            return
        except ArgumentError as error:
            errors.append(error)
    raise errors[0]


def check_data(name: str, data: Tensor, shape: Sequence[int]) -> None:
    if data.dtype in FLOAT_DTYPES:
        raise ArgumentError(
            f"{name} is {data.dtype}, but the layer holds a quantized weight; "
            "load an unquantized checkpoint before octile.nn.convert, or skip this layer"
        )
    forms = {
        (each.dtypes["data"][0], each.data_shape(shape, each.blocks[0])): None
        for each in _formats_for(shape)
    }
    for dtype, size in forms:
        is_typed = data.dtype == dtype or (dtype in HELD_AS_BYTES and data.dtype in BYTES)
        if is_typed and data.shape == size:
            return
    wanted = " or ".join(f"{dtype} of shape {size}" for dtype, size in forms)
    raise ArgumentError(f"{name} is {spell(data)}, but this layer needs {wanted}")


def check_values(name: str, weight: Tensor) -> None:
    """For a tensor that has been put in the place of a layer's quantized weight."""
    if weight.element_size() == 1 or not weight.is_floating_point():
        raise ArgumentError(
            f"the layer's {name} was replaced by data in {weight.dtype}, without its scales; "
            "load quantized tensors with load_state_dict"
        )


def blank(format: type[Quantized], shape: Sequence[int], device: torch.device | str | None) -> Held:
    """Zeros, to load a checkpoint into."""
    held = Held.of(format, format.zeros(shape, device).as_bytes(), pack=False)
    return dataclasses.replace(held, is_blank=True)


def spell(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _formats_for(shape: Sequence[int]) -> list[type[Quantized]]:
    return [each for each in FORMATS.values() if shape[-1] % each.layer_k_multiple == 0]
