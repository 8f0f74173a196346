"""How published checkpoints name and shape the tensors of a quantized weight."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile import formats
from octile.errors import ArgumentError
from octile.formats import Int4, Nvfp4, Quantized, rows
from octile.formats.int4 import GptqVersion
from octile.formats.nibbles import fresh
from octile.nn.weight import published
from octile.nn.weight.published import GPTQ_NAMES, INT4_SUFFIXES, NVFP4_SUFFIXES
from octile.nn.weight.published import Stored as Stored
from octile.scaled import as_uint8

_SUFFIXES = [kind.checkpoint_suffixes for kind in formats.FORMATS.values()]
FORMAT_IN_BLOCKS, _IN_BLOCKS = "mxfp4", "_blocks"  # gpt-oss holds its data as [E, N, K / 32, 16]
_DATA = sorted({_IN_BLOCKS, *(each[0] for each in _SUFFIXES)}, key=len, reverse=True)
_SCALE = ["_weight_scale", "_scales", *dict.fromkeys(each[1] for each in _SUFFIXES)]
_GLOBAL_SCALE = (Nvfp4.checkpoint_suffixes[2], NVFP4_SUFFIXES[2])
_SCALE_NAMES = ("scale", "qscale_weight")  # these stand in the place of "weight"
_NO_ZERO_POINT = 8


class Origin(NamedTuple):
    """What a model keeps of its checkpoint, so that saving writes it as it came.

    Attributes:
        config: The description of its quantization, if it has one.
        weights: The outlines of its quantized weights, by their stems.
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


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is a quantized weight's data, unlike the masks and positions of old files."""
    is_matrix = tensor.dim() > 1
    return is_matrix and holds_codes(tensor) and tensor.dtype not in (torch.bool, torch.int64)


def stem_of(key: str) -> str:
    """The key that a weight would have unquantized, from the key of any of its tensors."""
    module, _, name = key.rpartition(".")
    if name in (*_SCALE_NAMES, *GPTQ_NAMES):
        return f"{module}.weight"
    ends = (*_GLOBAL_SCALE, INT4_SUFFIXES[2], *_SCALE, *_DATA)
    return next(key.removesuffix(end) for end in ends if key.endswith(end))


def find_stored(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """The weights that have scales, by their stems."""
    found = {}
    for key, data in tensors.items():
        if data.dim() < 2 or not holds_codes(data):
            continue
        module, _, name = key.rpartition(".")
        if name == GPTQ_NAMES[0]:
            stem, (scale, *further) = f"{module}.weight", (f"{module}.{n}" for n in GPTQ_NAMES[1:])
        else:
            stem = next(key.removesuffix(end) for end in _DATA if key.endswith(end))
            names = [stem + suffix for suffix in _SCALE]
            names += [stem.removesuffix("weight") + name for name in _SCALE_NAMES]
            scale = next((name for name in names if name in tensors and name != key), "")
            further = [stem + end for end in _further_suffixes(data, tensors.get(scale))]
        if scale in tensors:
            found[stem] = {
                name: tensors[name] for name in (key, scale, *further) if name in tensors
            }
    return found


def _further_suffixes(data: Tensor, scale: Tensor | None) -> tuple[str, ...]:
    """Those of INT4's or NVFP4's tensors after the scale. Other formats have no such tensors."""
    if data.dtype == torch.int32:
        return INT4_SUFFIXES[2:]
    return _GLOBAL_SCALE if scale is not None and scale.dtype == torch.float8_e4m3fn else ()


def is_turned(stored: Stored, row_count: int, class_turns: bool) -> bool:
    """Whether stacked experts with this many rows lie transposed in the file."""
    data = next(iter(stored.values()))
    if data.dim() != 3 or not data.is_floating_point():  # packed data always runs along K
        return False
    return class_turns if data.shape[1] == data.shape[2] else data.shape[1] != row_count


def read(stored: Stored, turned: bool = False, gptq_version: GptqVersion = 1) -> Quantized:
    """The weight as `[..., N, K]`. It raises if the tensors are in none of the formats."""
    (key, data), (scale_key, scale), *_ = stored.items()
    if key.endswith(_IN_BLOCKS):
        data = data.flatten(-2)
    if turned:
        data, scale = data.mT, scale.mT if scale.dim() == 3 else scale
    if scale.dim() == data.dim() + 2:  # ModelOpt keeps an axis for each side of a block
        scale = scale.squeeze((-3, -1))
    if data.dim() == 3 and scale.dim() == 2:
        scale = scale[..., None]
    return published.read(stored | {key: data, scale_key: scale}, gptq_version)


def lay_out(
    weight: Quantized, like: Stored, turned: bool = False, gptq_version: GptqVersion = 1
) -> Stored | None:
    """The inverse of `read`, or None if tensors like those can't hold the values exactly."""
    wanted = read(like, turned, gptq_version)
    if weight.record is not wanted.record or weight.shape != wanted.shape:
        return None
    if not (fitted := _in_form_of(rows.by_row(weight), wanted)):
        return None
    if turned:
        fitted = fitted.map(lambda tensor: tensor.mT if tensor.dim() == 3 else tensor)
    try:
        written = published.write(fitted, like, gptq_version)
    except ArgumentError:  # the layout has no room for its zero points
        return None
    return {key: fresh(as_uint8(each)).view(each.dtype) for key, each in written.items()}


def _in_form_of(weight: Quantized, wanted: Quantized) -> Quantized | None:
    """The same values in tensors of the same types and sizes as `wanted`'s."""
    if isinstance(weight, Int4) and isinstance(wanted, Int4):
        weight = (
            with_zero_points(weight)
            if wanted.zero_point is not None
            else without_default_zero_points(weight)
        )
        repeats = max(wanted.scale.shape[-1] // weight.scale.shape[-1], 1)  # smaller groups
        weight = Int4(weight.data, *(t.repeat_interleave(repeats, -1) for t in weight.grids()))
    if isinstance(weight, Nvfp4):
        weight = with_global_scale(weight, weight.global_scale.amax(-2, keepdim=True)) or weight
    shared = rows.share_scales(weight, (wanted.block[0], weight.block[1]))
    if not shared or shared.data.dtype != wanted.data.dtype:
        return None
    if shared.tensors().keys() != wanted.tensors().keys():
        return None
    tensors = []
    for tensor, typed in zip(shared, wanted, strict=True):
        if tensor.dtype != typed.dtype or typed.numel() == 1:
            values = tensor.float()
            tensor = (values.flatten()[:1] if typed.numel() == 1 else values).to(typed.dtype)
            if not torch.allclose(tensor.float().expand_as(values), values, 0, 0, equal_nan=True):
                return None
        if tensor.numel() != typed.numel():
            return None
        tensors.append(tensor.reshape(typed.shape))
    return type(wanted)(*tensors).with_block(wanted.block)


def with_zero_points(weight: Int4) -> Int4:
    absent = torch.full_like(weight.scale, _NO_ZERO_POINT, dtype=torch.uint8)
    return weight if weight.zero_point is not None else weight.replace(zero_point=absent)


def without_default_zero_points(weight: Quantized) -> Quantized:
    """Drops the zero points if all are 8, which is what a weight without any means."""
    zeros = weight.tensors().get("zero_point")
    is_idle = zeros is not None and bool((zeros == _NO_ZERO_POINT).all())
    return weight.replace(zero_point=None) if is_idle else weight


def with_global_scale(weight: Nvfp4, global_scale: Tensor) -> Nvfp4 | None:
    """The same values under another global scale, or None if the e4m3 scales can't make up for it.

    They can if the two differ by a power of two, as Octile's own do, and no scale underflows.
    """
    if (weight.global_scale == global_scale).all():
        return weight.replace(global_scale=global_scale)
    products = weight.scale.double() * weight.global_scale
    scale = (products / global_scale).to(weight.scale.dtype)
    is_exact = torch.equal(scale.double() * global_scale, products)
    return weight.replace(scale=scale, global_scale=global_scale) if is_exact else None


def named(stem: str, weight: Quantized) -> Stored:
    """Its tensors under its format's own names."""
    tensors = zip(weight.checkpoint_suffixes, weight.as_bytes(), strict=False)
    return {stem + suffix: tensor for suffix, tensor in tensors}


def named_for_compressed_tensors(stem: str, weight: Quantized) -> Stored:
    """The names, types and shapes that this library has for a matrix on the meta device."""
    if isinstance(weight, Nvfp4):
        tensors = (*weight.as_bytes()[:2], weight.global_scale.view(1))
        return {stem + end: each for end, each in zip(NVFP4_SUFFIXES, tensors, strict=True)}
    if not isinstance(weight, Int4):
        return named(stem, weight)
    parts = zip(INT4_SUFFIXES, weight.to_compressed_tensors(), strict=False)
    shape = torch.empty(2, dtype=torch.int64, device="meta")
    return {stem + end: each for end, each in (*parts, (INT4_SUFFIXES[3], shape))}


def named_in_blocks(stem: str, weight: Quantized) -> Stored:
    """Its tensors as gpt-oss has them."""
    data, scale = weight.as_bytes()
    return {stem + _IN_BLOCKS: data.unflatten(-1, (scale.shape[-1], -1)), f"{stem}_scales": scale}


def only_turns(converter: Any) -> bool:
    """Whether one of transformers' conversions moves no row, which `read` and `lay_out` cover."""
    return all(type(operation).__name__ == "Transpose" for operation in converter.operations)


def kind_of(weight: Tensor | Quantized) -> object:
    """Weights of one kind can be joined row by row."""
    if isinstance(weight, Tensor):
        return None
    return weight.block[1], *(tensor.dtype for tensor in weight)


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
