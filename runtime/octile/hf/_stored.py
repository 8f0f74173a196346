"""How published checkpoints name and shape the tensors of a quantized weight."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile import formats
from octile.formats import Quantized, rows
from octile.scaled import as_uint8

# A weight's tensors by their keys in a file, in the order of its format's fields.
Stored = dict[str, Tensor]

_SUFFIXES = [kind.checkpoint_suffixes for kind in formats.FORMATS.values()]
FORMAT_IN_BLOCKS, _IN_BLOCKS = "mxfp4", "_blocks"  # gpt-oss holds its data as [E, N, K / 32, 16]
_DATA = sorted({_IN_BLOCKS, *(each[0] for each in _SUFFIXES)}, key=len, reverse=True)
_SCALE = ["_weight_scale", "_scales", *dict.fromkeys(each[1] for each in _SUFFIXES)]
_FURTHER = [*dict.fromkeys(suffix for each in _SUFFIXES for suffix in each[2:])]
_SCALE_NAMES = ("scale", "qscale_weight")  # these stand in the place of "weight"


class Origin(NamedTuple):
    """What a model keeps of its checkpoint, so that saving writes it as it came.

    Attributes:
        config: The description of its quantization, if it has one.
        weights: Its quantized weights on the meta device, by their stems.
        unused: Tensors that the model has no place for, such as those of an MTP layer.
        files: The contents of its other files, such as the tokenizer's.
        repeated: Tied parameters that it holds a second copy of.
    """

    config: dict[str, Any] | None
    weights: dict[str, Stored]
    unused: dict[str, Tensor]
    files: Mapping[str, bytes] = {}
    repeated: tuple[str, ...] = ()


class PickledStored:
    """Reads a `Stored` from a model that an earlier release pickled, where it was a tuple."""

    def __new__(cls, weight_key: str, scale_key: str, weight: Tensor, scale: Tensor) -> Any:
        return {weight_key: weight, scale_key: scale}


def holds_codes(tensor: Tensor) -> bool:
    """Whether its type could not be that of plain values of a weight."""
    return tensor.element_size() == 1 or not tensor.is_floating_point()


def stem_of(key: str) -> str:
    """The key that a weight would have unquantized, from the key of any of its tensors."""
    module, _, name = key.rpartition(".")
    if name in _SCALE_NAMES:
        return f"{module}.weight"
    return next(key.removesuffix(end) for end in (*_FURTHER, *_SCALE, *_DATA) if key.endswith(end))


def find_stored(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """The weights that have scales, by their stems."""
    found = {}
    for key, data in tensors.items():
        if data.dim() < 2 or not holds_codes(data):
            continue
        stem = next(key.removesuffix(end) for end in _DATA if key.endswith(end))
        names = [stem + suffix for suffix in _SCALE]
        names += [stem.removesuffix("weight") + name for name in _SCALE_NAMES]
        if scale := next((name for name in names if name in tensors and name != key), None):
            keys = (key, scale, *(stem + suffix for suffix in _FURTHER))
            found[stem] = {each: tensors[each] for each in keys if each in tensors}
    return found


def on_meta(stored: Stored) -> Stored:
    return {key: torch.empty_like(tensor, device="meta") for key, tensor in stored.items()}


def is_turned(stored: Stored, row_count: int, class_turns: bool) -> bool:
    """Whether stacked experts with this many rows lie transposed in the file."""
    data = next(iter(stored.values()))
    if data.dim() != 3 or not data.is_floating_point():  # packed data always runs along K
        return False
    return class_turns if data.shape[1] == data.shape[2] else data.shape[1] != row_count


def read(stored: Stored, turned: bool = False) -> Quantized:
    """The weight as `[..., N, K]`. It raises if the tensors are in none of the formats."""
    key, (data, scale, *further) = next(iter(stored)), stored.values()
    if key.endswith(_IN_BLOCKS):
        data = data.flatten(-2)
    if turned:
        data, scale = data.mT, scale.mT if scale.dim() == 3 else scale
    if scale.dim() == data.dim() + 2:  # ModelOpt keeps an axis for each side of a block
        scale = scale.squeeze((-3, -1))
    if data.dim() == 3 and scale.dim() == 2:
        scale = scale[..., None]
    return formats.from_stored(key, data, scale, *further)


def lay_out(weight: Quantized, like: Stored, turned: bool = False) -> Stored | None:
    """The inverse of `read`, or None if tensors like those can't hold the values exactly."""
    wanted, weight = read(like, turned), rows.by_row(weight)
    shared = rows.share_scales(weight, (wanted.block[0], weight.block[1]))
    if not shared or (shared.shape, shared.data.dtype) != (wanted.shape, wanted.data.dtype):
        return None
    if shared.tensors().keys() != wanted.tensors().keys():
        return None
    written = {}
    for (key, stored), tensor, typed in zip(like.items(), shared, wanted, strict=True):
        if tensor.dtype != typed.dtype or stored.numel() == 1:
            values = tensor.float()
            tensor = (values.flatten()[:1] if stored.numel() == 1 else values).to(typed.dtype)
            if not torch.allclose(tensor.float().expand_as(values), values, 0, 0, equal_nan=True):
                return None
        if tensor.numel() != stored.numel():
            return None
        tensor = as_uint8(tensor).mT if turned and tensor.dim() == 3 else as_uint8(tensor)
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        written[key] = tensor.view(stored.dtype).view(stored.shape)
    return written


def named(stem: str, weight: Quantized) -> Stored:
    """Its tensors under its format's own names."""
    tensors = zip(weight.checkpoint_suffixes, weight.as_bytes(), strict=False)
    return {stem + suffix: tensor for suffix, tensor in tensors}


def named_in_blocks(stem: str, weight: Quantized) -> Stored:
    """Its tensors as gpt-oss has them."""
    data, scale = weight.as_bytes()
    return {stem + _IN_BLOCKS: data.unflatten(-1, (scale.shape[-1], -1)), f"{stem}_scales": scale}


def only_turns(converter: Any) -> bool:
    """Whether one of transformers' conversions moves no row, which `read` and `lay_out` cover."""
    return all(type(operation).__name__ == "Transpose" for operation in converter.operations)


def kind_of(weight: Tensor | Quantized) -> object:
    """Weights of one kind can be joined row by row."""
    return None if isinstance(weight, Tensor) else (weight.block[1], *(t.dtype for t in weight))


def through(
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]], weights: Mapping[str, Quantized]
) -> dict[str, Quantized]:
    """Applies a conversion that moves rows to weights of one kind, with scales for each row."""
    first, fields = next(iter(weights.values())), []
    for name, typed in first.tensors().items():
        converted = convert({key: as_uint8(getattr(each, name)) for key, each in weights.items()})
        # A conversion may squeeze away a single column.
        matrices = {key: t[:, None] if t.dim() == 1 else t for key, t in converted.items()}
        fields.append({key: tensor.view(typed.dtype) for key, tensor in matrices.items()})
    return {
        key: type(first)(*(field[key] for field in fields)).with_block(first.block)
        for key in fields[0]
    }
