"""A quantized weight in a `state_dict`: the checkpoint's own tensors, under its names."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError, OctileError
from octile.formats import FORMATS, PAIR_FORMATS, Quantized, from_stored, read_weight
from octile.formats.base import BYTES, HELD_AS_BYTES
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import Held
from octile.nn.weight.linked import Linked
from octile.scaled import FLOAT_DTYPES

# Stored tensors by their number in the format, each with its name.
Given = dict[int, tuple[str, Tensor]]


def lend(contents: Contents) -> list[Tensor]:
    """The stored tensors. A write to any of them reaches the weight, as in any `state_dict`."""
    assert contents.held
    contents.check_complete()
    memory = {tensor.untyped_storage().data_ptr() for tensor in contents.tensors}
    load = functools.partial(_load_one, weakref.ref(contents), contents.held.forms)
    lent = contents.held.stored()
    for index, tensor in enumerate(lent):
        is_held = tensor.untyped_storage().data_ptr() in memory
        on_write = None if is_held else functools.partial(load, index, tensor)
        if on_write or index == 0:
            lent[index] = Linked.of(tensor, on_write, 0 if index else len(lent))
    return lent


def _load_one(owner: weakref.ref[Contents], forms: Any, index: int, tensor: Tensor) -> None:
    """Unless the weight is gone, or in another format by now."""
    if (contents := owner()) and (held := contents.held) and held.forms == forms:
        stored = held.stored()
        stored[index] = tensor
        contents.replace(contents.prepare(held.format, stored, held.names, held.cut))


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
    tensors = [data, *(tensor for _, tensor in others)]
    for format in _formats_for(shape):  # a plain pair can't be one of these
        if format not in PAIR_FORMATS and len(tensors) <= len(format.dtypes):
            with contextlib.suppress(OctileError, TypeError):  # TypeError: one is missing
                return read_weight("the weight", format.from_bytes(*tensors))
    if len(tensors) > 2:
        raise ArgumentError(f"{' and '.join(name for name, _ in others)} fit no format together")
    try:
        return from_stored("the weight", *tensors)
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


def blank(format: type[Quantized], shape: Sequence[int], device: torch.device | str | None) -> Held:
    """Zeros, to load a checkpoint into."""
    held = Held.of(format, format.zeros(shape, device).as_bytes(), pack=False)
    return dataclasses.replace(held, is_blank=True)


def spell(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _formats_for(shape: Sequence[int]) -> list[type[Quantized]]:
    return [each for each in FORMATS.values() if shape[-1] % each.layer_k_multiple == 0]
