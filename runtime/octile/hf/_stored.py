"""How published checkpoints name and shape a quantized weight's two tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from octile.hf._stacked import PROJECTIONS, Arrangement
from octile.nn._checkpoint import block_of
from octile.nn._formats import format_named
from octile.nn.linear._product import features_of
from octile.scaled import MX_BLOCKS, PER_ROW, PER_TENSOR

_WEIGHT_SUFFIXES = ("_packed", "_blocks", "")
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales")
_SCALE_NAMES = ("scale", "qscale_weight")  # in the place of "weight"


class Stored(NamedTuple):
    """A weight in a file. The two tensors are on the meta device."""

    weight_key: str
    scale_key: str
    weight: Tensor
    scale: Tensor

    @property
    def is_in_blocks(self) -> bool:
        """gpt-oss's layout: `[E, N, K / 32, 16]`, however the model's own class turns it."""
        return self.weight_key.endswith("_blocks")

    def is_turned(self, rows: int, class_turns: bool) -> bool:
        """Whether stacked experts with this many rows lie transposed in the file."""
        if self.weight.dim() != 3 or self.weight.dtype != torch.float8_e4m3fn:
            return False
        first, second = self.weight.shape[1:]
        return class_turns if first == second else first != rows


class Origin(NamedTuple):
    """What it takes to write a quantized checkpoint as it was read."""

    config: dict[str, object]
    weights: dict[str, Stored]  # by the key that each would have unquantized
    unused: dict[str, Tensor]  # such as static scales of inputs


def find_stored(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """The weights that have scales, by the key that each would have unquantized."""
    found = {}
    for key, weight in tensors.items():
        if weight.dim() < 2 or (weight.is_floating_point() and weight.element_size() > 1):
            continue
        stem = next(key.removesuffix(end) for end in _WEIGHT_SUFFIXES if key.endswith(end))
        names = [stem + suffix for suffix in _SCALE_SUFFIXES]
        names += [stem.removesuffix("weight") + name for name in _SCALE_NAMES]
        if scale_key := next((name for name in names if name in tensors and name != key), None):
            found[stem] = Stored(key, scale_key, weight, tensors[scale_key])
    return found


def format_of(weight: Tensor, scale: Tensor) -> str:
    """By `convert`'s names. 1x128 counts as "block", which it is once rows are back in place."""
    block = block_of(*(torch.empty(t.shape, dtype=t.dtype, device="meta") for t in (weight, scale)))
    if block in MX_BLOCKS:
        return "mxfp8" if weight.dtype == torch.float8_e4m3fn else "mxfp4"
    if block == (1, 128) and scale.shape[-1] == 1:
        return "per_row"
    return {PER_ROW: "per_row", PER_TENSOR: "per_tensor"}.get(block, "block")


def stored_in(
    format: str, stem: str, data: Tensor, arrangement: Arrangement | None
) -> Stored | None:
    """As `config_for` describes it, or None where transformers could not read that.

    Args:
        arrangement: Of the experts that `data` holds, or is one of. None for a linear layer.
    """
    chosen = format_named(format)
    if arrangement and format == "mxfp8":
        return None
    arrangement = arrangement or Arrangement()
    has_own_name = stem.endswith(PROJECTIONS) and not arrangement.interleaved
    if data.dim() == 3 and (format != "block" or not has_own_name):
        return None
    weight, scale = chosen.zeros((*data.shape[:-1], features_of(data)), "meta").values()
    if (weight.dtype == torch.float8_e4m3fn) != (data.dtype == torch.float8_e4m3fn):
        return None
    weight_key, scale_key = (stem + name.removeprefix("weight") for name in chosen.names)
    return Stored(weight_key, scale_key, arrangement.turned(weight), arrangement.turned(scale))


def stored_in_blocks(stem: str, data: Tensor, arrangement: Arrangement | None) -> Stored | None:
    """As gpt-oss has it, which quantizes only its experts."""
    if data.dim() != 3 or data.dtype == torch.float8_e4m3fn:
        return None
    weight = torch.empty(data.shape, dtype=torch.uint8, device="meta").unflatten(-1, (-1, 16))
    return Stored(f"{stem}_blocks", f"{stem}_scales", weight, weight[..., 0])


def config_for(format: str) -> dict[str, object]:
    """The `quantization_config` that transformers and vLLM both read, but for the layers left."""
    if format == "block":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    weights = {"type": "float", "num_bits": 4 if format == "mxfp4" else 8, "symmetric": True}
    inputs = weights | {"dynamic": True, "strategy": "token"}
    if format.startswith("mx"):
        weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        inputs = weights | {"dynamic": True}
    else:
        weights["strategy"] = "channel" if format == "per_row" else "tensor"
    layout = {"mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}.get(
        format, "float-quantized"
    )
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": weights | {"dynamic": False},
        "input_activations": None if format == "mxfp4" else inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"group_0": group},
    }
