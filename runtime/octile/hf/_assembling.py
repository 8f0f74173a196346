"""Builds a model's parameters from a checkpoint's tensors, through transformers' conversions."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import octile
from octile.errors import UnsupportedError
from octile.formats import Int4, Quantized, rows
from octile.hf._inventory import Inventory, Source
from octile.hf._stored import (
    is_turned,
    kind_of,
    only_turns,
    read,
    through,
    with_zero_points,
    without_default_zero_points,
)
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.held import copied
from octile.scaled import PER_TENSOR


def assemble(
    model: Any,
    inventory: Inventory,
    source: Source,
    arrangement: Arrangement,
    device: torch.device,
) -> Mapping[str, Tensor | Quantized]:
    """By the model's keys. Plain values come on the CPU, laid out as the model's class has them.

    A quantized weight comes on `device` as `[..., N, K]`, with its rows in the order of that class.
    It comes as plain values if its parts differ in format, or a conversion mixes its columns.
    """
    like = model.get_parameter(source.targets[0])
    row_count = arrangement.turned(like).shape[-2] if like.dim() == 3 else 0
    keeps_rows = source.converter is None or (like.dim() == 3 and only_turns(source.converter))
    parts: dict[str, Any] = {}
    for stem, _ in source.stems:
        if stored := inventory.stored.get(stem):
            turned = keeps_rows and is_turned(stored, row_count, arrangement.transposed)
            moved = {key: copied(tensor, device) for key, tensor in stored.items()}
            parts[stem] = read(moved, turned, inventory.gptq_version).map(Tensor.contiguous)
        else:
            parts[stem] = inventory.tensors[stem]
    first = next(iter(parts.values()))
    if source.targets[0] not in inventory.bits:
        return _converted(model, source, parts)
    if keeps_rows:
        return {source.targets[0]: _coarsest(first, first)}
    if any(isinstance(part, Int4) and part.zero_point is not None for part in parts.values()):
        parts = {s: with_zero_points(p) if isinstance(p, Int4) else p for s, p in parts.items()}
    if len({kind_of(part) for part in parts.values()}) == 1:
        # Most conversions join, split or permute rows, so each row takes its scales along.
        parts = {stem: rows.by_row(parts.pop(stem)) for stem in list(parts)}
        with contextlib.suppress(UnsupportedError):
            joined = through(lambda tensors: _converted(model, source, tensors), parts)
            if all(
                each.fits(each.block) and each.shape[-1] == first.shape[-1]
                for each in joined.values()
            ):
                return {key: _coarsest(weight, first) for key, weight in joined.items()}
    for stem, part in parts.items():
        parts[stem] = part if isinstance(part, Tensor) else octile.dequantize(part, like.dtype)
    return _converted(model, source, {stem: t.to("cpu", like.dtype) for stem, t in parts.items()})


def _converted(model: Any, source: Source, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    first = source.targets[0]
    if source.converter is None:
        return {first: tensors[source.stems[0][0]]}
    converter = copy.deepcopy(source.converter)
    for stem, pattern in source.stems:
        converter.add_tensor(first, stem, pattern, tensors.pop(stem))
    try:
        results = converter.convert(first, model=model, config=model.config)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(
            f"the checkpoint's tensors for {first} don't fit together: {error}; "
            "check that the files are whole"
        ) from error
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def _coarsest(weight: Quantized, stored: Quantized) -> Quantized:
    """With one scale for each matrix or for each of the stored blocks, if its rows allow that."""
    if isinstance(weight, Int4):
        return without_default_zero_points(weight)
    if stored.block[1] == PER_TENSOR[1] and (whole := rows.share_scales(weight, PER_TENSOR)):
        return whole.replace(scale=whole.scale.view(whole.zeros(whole.shape, "meta").scale.shape))
    if weight is stored:
        return weight
    return rows.share_scales(weight, stored.block) or weight
