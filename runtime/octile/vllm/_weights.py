"""Reads the parameters that vLLM has loaded as one of Octile's weights, and packs them in place.

Linear layers and experts give their parameters the same names, but for a prefix: "w13_" for the
experts' gate and up projections, and "w2_" for their down projection.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

import octile
from octile.formats.base import HELD_AS_BYTES
from octile.formats.nibbles import retyped
from octile.scaled import E8M0, FP4
from octile.vllm._formats import BLOCK_FP8, FP8, MXFP4, MXFP8, NVFP4, Format


class Loaded(NamedTuple):
    """A weight's class and its arguments, by the names of their parameters without the prefix."""

    kind: Callable[..., Any]
    tensors: dict[str, Tensor]


class Held(NamedTuple):
    """Which parameters hold a weight. Each call reads them anew, since vLLM may replace them."""

    kind: Callable[..., Any]
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]

    def as_stored(self, layer: torch.nn.Module) -> Any:
        """With FP4 and E8M0 as bytes: `quantized_linear` takes those, and compilers need them."""
        return self.kind(*[getattr(layer, name) for name in self.names])

    def typed(self, layer: torch.nn.Module) -> Any:
        pairs = zip(self.names, self.dtypes, strict=True)
        return self.kind(*[getattr(layer, name).view(dtype) for name, dtype in pairs])


def read(layer: torch.nn.Module, prefix: str, format: Format, widths: Sequence[int]) -> Loaded:
    """`widths` are the rows of the projections that vLLM has joined into this weight."""
    own = {name.removeprefix(prefix): each.data for name, each in _own(layer, prefix).items()}
    data = next(name for name in ("weight", "weight_packed", "qweight") if name in own)
    if format.name == "int4":
        return Loaded(octile.Int4, _read_int4(own))
    is_inverse = format == BLOCK_FP8 and "weight_scale_inv" in own
    scale = "weight_scale_inv" if is_inverse else "weight_scale"
    tensors = {
        data: own[data].view(FP4) if format.is_4_bit else own[data],
        scale: own[scale].view(E8M0) if format in (MXFP4, MXFP8) else own[scale],
    }
    if format == FP8 and own[scale].dim() == 2:
        tensors[scale] = _for_each_row(own[scale], widths)
    if format != NVFP4:
        return Loaded(octile.Scaled, tensors)
    divides = "weight_global_scale" in own  # in compressed-tensors; ModelOpt's multiplies
    name = "weight_global_scale" if divides else "weight_scale_2"
    factors = (1 / own[name] if divides else own[name]).view(*own[data].shape[:-2], len(widths))
    return Loaded(octile.Nvfp4, tensors | {name: _for_each_row(factors, widths)})


def _for_each_row(scale: Tensor, widths: Sequence[int]) -> Tensor:
    """From `[..., projections]` to a column that broadcasts over the weight's rows.

    vLLM's own kernels take one scale for all projections, which changes the weights' values.
    """
    if len(widths) == 1:
        return scale[..., None]
    parts = [scale[..., i, None].expand(*scale.shape[:-1], n) for i, n in enumerate(widths)]
    return torch.cat(parts, -1)[..., None]


def _read_int4(own: dict[str, Tensor]) -> dict[str, Tensor]:
    if "weight_packed" in own:
        names = "weight_packed", "weight_scale", "weight_zero_point"
        weight = octile.Int4.from_compressed_tensors(*(own[name] for name in names if name in own))
        return dict(zip(names, weight, strict=False))
    data, scale, zeros = own["qweight"], own["scales"], own["qzeros"]
    if data.dtype == torch.uint8:  # vLLM's loader has made it compressed-tensors' layout, in bytes
        words = retyped(zeros.mT, torch.int32).mT if zeros.numel() else None
        weight = octile.Int4.from_compressed_tensors(data.view(torch.int32), scale, words)
    elif data.shape[-1] == scale.shape[-1]:  # vLLM's GPTQ is symmetric, and ignores the zeros
        weight = octile.Int4(data.mT, scale.mT)
    else:
        weight = octile.Int4.from_awq(data, zeros, scale)
    return dict(zip(("qweight", "scales", "qzeros"), weight, strict=False))


def keep(prefix: str, loaded: Loaded) -> Held:
    """For FP8 that runs as it was loaded."""
    dtypes = tuple(tensor.dtype for tensor in loaded.tensors.values())
    return Held(loaded.kind, tuple(prefix + name for name in loaded.tensors), dtypes)


def pack(layer: torch.nn.Module, prefix: str, loaded: Loaded) -> Held:
    """Replaces the parameters with the packed weight's tensors.

    A reload copies new tensors into these, which CUDA graphs hold, so their shapes must not depend
    on the values.
    """
    packed = octile.pack(loaded.kind(*loaded.tensors.values()), keep_blocks=True)
    data, scale, *rest = (prefix + name for name in loaded.tensors)
    added = [f"{prefix}row_exponent"] if hasattr(packed, "row_exponent") else []
    names = data, scale, *added, *rest
    if f"{prefix}qzeros" in layer._parameters.keys() - names:
        delattr(layer, f"{prefix}qzeros")
    for name, tensor in zip(names, packed, strict=True):
        stored = tensor.view(torch.uint8) if tensor.dtype in HELD_AS_BYTES else tensor
        layer.register_parameter(name, torch.nn.Parameter(stored, requires_grad=False))
    for name, parameter in _own(layer, prefix).items():
        if name != "bias":  # a linear layer's bias keeps its loader through a reload
            parameter.weight_loader = _refuse_to_load
    return Held(type(packed), names, tuple(tensor.dtype for tensor in packed))


def is_packed(layer: torch.nn.Module) -> bool:
    """Whether `pack` has run since the layer's weights were last loaded."""
    return any(getattr(p, "weight_loader", None) is _refuse_to_load for p in layer.parameters())


def _own(layer: torch.nn.Module, prefix: str) -> dict[str, Any]:
    parameters = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in parameters if name.startswith(prefix)}


def _refuse_to_load(*args: Any, **kwargs: Any) -> NoReturn:
    raise octile.UnsupportedError(
        "this layer's weights are packed for the kernels, so a checkpoint's tensors no longer fit "
        "its parameters; call vLLM's reload_weights in place of load_weights"
    )
