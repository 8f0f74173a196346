"""The layouts in which quantizers publish a weight, read as Octile's formats and written back.

| Layout                    | Tensors after the data and the scale                        |
|---------------------------|-------------------------------------------------------------|
| GPTQ, AWQ                 | `qzeros`, and perhaps `g_idx`, after `qweight` and `scales` |
| compressed-tensors' INT4  | perhaps a packed `weight_zero_point`, and `weight_shape`    |
| compressed-tensors' NVFP4 | `weight_global_scale`, which divides                        |

All others, such as ModelOpt's NVFP4, are a format's own tensors.
"""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octile.errors import ArgumentError
from octile.formats import FORMATS, PAIR_FORMATS, Int4, Nvfp4, Quantized, from_stored, read_weight
from octile.formats.int4 import MIDDLE, GptqVersion, check_order

# A weight's tensors by their names, in the order of its format's fields.
Stored = dict[str, Tensor]

GPTQ_NAMES = ("qweight", "scales", "qzeros", "g_idx")  # AWQ has the first three
INT4_SUFFIXES = ("_packed", "_scale", "_zero_point", "_shape")
NVFP4_SUFFIXES = ("_packed", "_scale", "_global_scale")
_DIVISOR, _ZERO_POINT, _SHAPE = NVFP4_SUFFIXES[2], *INT4_SUFFIXES[2:]


def is_translated(stored: Mapping[str, Tensor]) -> bool:
    """Whether the tensors are other than a format's own."""
    return any(
        name.endswith((GPTQ_NAMES[0], _DIVISOR, _SHAPE))
        or (name.endswith(_ZERO_POINT) and tensor.dtype != torch.uint8)
        for name, tensor in stored.items()
    )


def outline(stored: Mapping[str, Tensor]) -> Stored:
    """What `write` needs of them: the types and shapes, and the value of a global scale."""
    return {
        name: tensor.detach().to("cpu", copy=True)
        if name.endswith((_DIVISOR, Nvfp4.checkpoint_suffixes[2])) and not tensor.is_meta
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in stored.items()
    }


def read(stored: Mapping[str, Tensor], gptq_version: GptqVersion = 1) -> Quantized:
    """The checked weight."""
    (name, data), (_, scale), *rest = stored.items()
    further = {key: tensor.to(data.device) for key, tensor in rest}
    if name.endswith(GPTQ_NAMES[0]):
        return _read_gptq_or_awq(data, scale, further, gptq_version)
    if data.dtype == torch.int32:
        zero_point, shape = _only(further, _ZERO_POINT, _SHAPE)
        weight = read_weight(name, _int4(data, scale, zero_point))
        if shape is not None:
            check_redundant(_SHAPE, shape, weight.shape)
        return weight
    if scale.dtype == torch.float8_e4m3fn:
        factor, divisor = _only(further, Nvfp4.checkpoint_suffixes[2], _DIVISOR)
        if (factor is None) == (divisor is None):
            raise ArgumentError(
                "NVFP4 needs one global scale: weight_scale_2 or weight_global_scale"
            )
        factor = 1 / divisor.float() if divisor is not None else factor
        assert factor is not None
        grid = factor.float().view(*factor.shape, *[1] * (data.dim() - factor.dim()))
        return read_weight(name, Nvfp4.from_bytes(data, scale, grid))
    for kind in FORMATS.values() if further else ():
        if kind not in PAIR_FORMATS and len(stored) == len(kind.dtypes):
            with contextlib.suppress(ArgumentError, TypeError):
                return read_weight(name, kind.from_bytes(*stored.values()))
    _only(further)
    return from_stored(name, data, scale)


def symmetric_version(qzeros: Tensor) -> GptqVersion | None:
    """The version of GPTQ in which all these zero points are 8, if there is one."""
    words: dict[GptqVersion, int] = {1: 0x77777777, 2: 0x88888888 - 2**32}
    return next((version for version, word in words.items() if (qzeros == word).all()), None)


def check_redundant(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    """Raises unless `g_idx` or `weight_shape` says only what the data's own shape does."""
    if tensor.is_meta or not tensor.numel():
        return
    if not name.endswith(_SHAPE):
        check_order(tensor, shape[:-2], shape[-1], min(len(tensor.unique()), shape[-1]))
    elif tensor.tolist() != [*shape]:
        raise ArgumentError(f"weight_shape is {tensor.tolist()}, but the INT4 weight is {[*shape]}")


def write(weight: Quantized, like: Mapping[str, Tensor], gptq_version: GptqVersion = 1) -> Stored:
    """The inverse of `read`, for a weight that has the types and sizes that `like` gives."""
    tensors: tuple[Tensor, ...] = weight.as_bytes()
    name, data = next(iter(like.items()))
    if isinstance(weight, Int4) and name.endswith(GPTQ_NAMES[0]):
        is_gptq = data.shape[-1] == weight.shape[-2]
        packed = weight.to_gptq(version=gptq_version) if is_gptq else weight.to_awq()
        tensors = (packed[0], packed[2], packed[1], *packed[3:])  # the scales come second
    written = {}
    for index, (name, old) in enumerate(like.items()):
        if name.endswith(_SHAPE):
            tensor = torch.tensor(weight.shape, device=weight.data.device)
        elif name.endswith(_DIVISOR):
            # Two divisors may have one reciprocal, so the old one stays if it still fits.
            factor, tensor = tensors[index].reshape(old.shape), old
            if old.is_meta or factor.is_meta or not (1 / old.float()).equal(factor.cpu()):
                tensor = 1 / factor
            tensor = tensor.to(factor.device, copy=True)
        elif name.endswith(_ZERO_POINT) and old.dtype == torch.int32:
            assert isinstance(weight, Int4)
            tensor = weight.to_compressed_tensors()[index]
        elif name.endswith(_ZERO_POINT) and old.dtype == torch.int8:
            tensor = tensors[index].to(old.dtype) - MIDDLE
        else:
            tensor = tensors[index] if old.numel() else old.new_empty(0, device=weight.data.device)
        written[name] = (tensor.view if tensor.element_size() == 1 else tensor.to)(old.dtype)
    return {name: tensor.reshape(like[name].shape) for name, tensor in written.items()}


def _read_gptq_or_awq(
    qweight: Tensor, scales: Tensor, further: Stored, version: GptqVersion
) -> Int4:
    qzeros, g_idx = _only(further, *GPTQ_NAMES[2:])
    if qzeros is None:
        raise ArgumentError("qweight has no qzeros beside it")
    if g_idx is None and qweight.shape[-1:] != scales.shape[-1:]:
        return Int4.from_awq(qweight, qzeros, scales)
    return Int4.from_gptq(qweight, qzeros, scales, g_idx, version=version)


def _int4(data: Tensor, scale: Tensor, zero_point: Tensor | None) -> Int4:
    if zero_point is None or zero_point.dtype == torch.uint8:
        return Int4(data, scale, zero_point)
    if zero_point.dtype == torch.int8:  # compressed-tensors' first releases left it unpacked
        return Int4(data, scale, (zero_point + MIDDLE).view(torch.uint8))
    return Int4.from_compressed_tensors(data, scale, zero_point)


def _only(further: Stored, *ends: str) -> list[Tensor | None]:
    """The tensor whose name has each of these ends. It raises if there is any other."""
    if others := [name for name in further if not name.endswith(ends)]:
        raise ArgumentError(f"{' and '.join(others)} can't belong to this data and scale")
    return [next((t for name, t in further.items() if name.endswith(end)), None) for end in ends]
