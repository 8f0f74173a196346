"""When a product takes its input as it is, with no cast to FP8, and what its weights then need."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octile.errors import UnsupportedError
from octile.formats import Quantized
from octile.options import Options

_16_BITS = (torch.bfloat16, torch.float16)


def is_uncast(x: torch.dtype, weights: Sequence[Quantized], options: Options | None) -> bool:
    """Whether the reference multiplies uncast. The GPU may still cast, where `options` allow it."""
    if any(weight.bits != 4 for weight in weights):
        return False
    if any(_refuses_fp8(weight, options) for weight in weights):
        return True
    return x in _16_BITS and not (options and options.cast_input)


def as_16_bits(x: Tensor, result: torch.dtype) -> Tensor:
    """A float32 input is rounded: to the result's type under autocast, and else to bfloat16."""
    return x if x.dtype in _16_BITS else x.to(result if result in _16_BITS else torch.bfloat16)


def check_packed(weights: Mapping[str, Quantized], options: Options | None) -> None:
    """Raises if a weight must be multiplied uncast, which the kernels do only when it is packed."""
    if cause := _uncast_cause(weights, options):
        for name, weight in weights.items():
            if not weight.is_packed and weight.data.numel():
                raise UnsupportedError(
                    f"{cause}, so the GPU needs {name} packed; call octile.pack({name}) once, "
                    "and pass the result"
                )


def check_takes_fp8(
    weights: Mapping[str, Quantized], options: Options | None, but: str, remedy: str
) -> None:
    """For a call that can only multiply in FP8. The message gives the reason after "but"."""
    if cause := _uncast_cause(weights, options):
        raise UnsupportedError(f"{cause}, so the input must stay uncast, but {but}; {remedy}")


def _refuses_fp8(weight: Quantized, options: Options | None) -> bool:
    is_forbidden = options is not None and options.cast_input is not None and not options.cast_input
    return weight.record.needs_packing or (weight.bits == 4 and is_forbidden)


def _uncast_cause(weights: Mapping[str, Quantized], options: Options | None) -> str | None:
    for name, weight in weights.items():
        if _refuses_fp8(weight, options):
            setting = "" if weight.record.needs_packing else " under cast_input=False"
            return f"{name} is {weight.name.upper()}{setting}"
    return None
