"""A quantized weight in a `state_dict`: the checkpoint's own tensors, under its names."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError, OctileError
from octile.formats import FORMATS, Quantized
from octile.formats.base import BYTES, HELD_AS_BYTES
from octile.formats.int4 import GptqVersion
from octile.nn.weight import published
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import Held
from octile.nn.weight.linked import Linked, unlinked
from octile.scaled import FLOAT_DTYPES, FP4

# Stored tensors by their number in the format, each with its name.
Given = dict[int, tuple[str, Tensor]]
REDUNDANT = 3  # the number of `g_idx` and `weight_shape`, which change no value


def lend(contents: Contents) -> list[Tensor]:
    """The stored tensors. A write to any of them reaches the weight, as in any `state_dict`."""
    assert contents.held
    contents.check_complete()
    memory = {tensor.untyped_storage().data_ptr() for tensor in contents.tensors}
    load = functools.partial(_load_one, weakref.ref(contents), _form(contents.held))
    lent = contents.held.state()
    for index, tensor in enumerate(lent):
        is_held = tensor.untyped_storage().data_ptr() in memory
        on_write = None if is_held else functools.partial(load, index, tensor)
        lent[index] = Linked.of(tensor, on_write, 0 if index else len(lent))
    return lent


def _load_one(owner: weakref.ref[Contents], form: Any, index: int, tensor: Tensor) -> None:
    """Unless the weight is gone, or in another format by now."""
    if (contents := owner()) and (held := contents.held) and _form(held) == form:
        state = held.state()
        state[index] = tensor
        stored, outline = held.translated(state)
        contents.replace(contents.prepare(held.format, stored, held.names, held.cut, outline))


def _form(held: Held) -> object:
    return (
        [(n, t.dtype, t.shape) for n, t in held.published.items()] if held.published else held.forms
    )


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


def is_whole(given: Given) -> bool:
    """Whether they have all the tensors that no weight of their kind lacks."""
    if not given.keys() >= {0, 1}:
        return False
    (name, data), (_, scale) = given[0], given[1]
    is_nvfp4 = scale.dtype == torch.float8_e4m3fn and data.dtype in (FP4, *BYTES)
    return 2 in given or not (is_nvfp4 or name == published.GPTQ_NAMES[0])


def in_order(given: Given) -> published.Stored:
    return {name: unlinked(tensor) for _, (name, tensor) in sorted(given.items())}


def read(given: Given, shape: Sequence[int], version: GptqVersion = 1) -> Quantized:
    """The weight that these tensors make. Each message starts with the name of one."""
    check_data(*given[0], shape)
    name, scale = given[1]
    try:
        weight = published.read(in_order(given), version)
    except OctileError as error:
        raise ArgumentError(f"{name} is {spell(scale)}, which fits no format: {error}") from None
    if weight.shape != tuple(shape):
        raise ArgumentError(f"{given[0][0]} holds {weight.shape} values, not {tuple(shape)}")
    return weight


def gptq_version(given: Given, shape: Sequence[int], stated: GptqVersion | None) -> GptqVersion:
    """That of a whole weight's `qzeros`. Only those of a symmetric weight show it themselves."""
    (name, data), (zeros_name, zeros) = given[0], given.get(2, given[0])
    is_gptq = (name, zeros_name) == published.GPTQ_NAMES[::2] and data.shape[-1] == shape[0]
    if not is_gptq or zeros.is_meta:
        return 1
    if version := stated or published.symmetric_version(zeros):
        return version
    raise ArgumentError(
        "qzeros holds asymmetric zero points, which GPTQ's versions store differently; pass "
        "octile.nn.convert, or set on the layer, gptq_version=2 if the config's checkpoint_format "
        "is gptq_v2, else 'gptqmodel' if its meta names that quantizer, and else 1"
    )


def check_part(given: Given, shape: Sequence[int]) -> None:
    """Raises if no format has such tensors. The rest is in another file of the checkpoint."""
    if REDUNDANT in given:
        published.check_redundant(*given[REDUNDANT], shape)
    if 0 in given:
        return check_data(*given[0], shape)
    if given.keys() != {1} or given[1][0] == published.GPTQ_NAMES[1]:
        return
    if given[1][1].dtype == torch.float8_e4m3fn:
        given = given | {2: ("weight_scale_2", torch.ones(()))}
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
    if name == published.GPTQ_NAMES[0]:
        n, k = shape
        forms = dict.fromkeys([(torch.int32, (k // 8, n)), (torch.int32, (k, n // 8))])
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
