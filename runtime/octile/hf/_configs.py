"""Reads and writes the description of a checkpoint's quantization."""

from collections.abc import Iterable, Iterator
from typing import Any

from octile import formats
from octile.errors import UnsupportedError
from octile.scaled import WHOLE

MODELOPT_FILE = "hf_quant_config.json"
_FIELDS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "fbgemm_fp8")
_BLOCKS = sorted(
    {block for kind in formats.FORMATS.values() for block in kind.blocks if block[1] > 1}
)


def take_quantization(config: Any) -> dict[str, Any] | None:
    """Removes the description from a model's config and its parts, and returns the first."""
    found = [vars(part).pop(field, None) for part in _parts(config) for field in _FIELDS]
    if not (given := next(filter(None, found), None)):
        return None
    described: dict[str, Any] = given if isinstance(given, dict) else given.to_dict()
    # An early `compression_config` holds the description beside that of the sparsity.
    return described.get("quantization_config") or described


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if hasattr(value, "sub_configs"):
            yield from _parts(value)


def is_modelopt(config: dict[str, Any]) -> bool:
    method = str(config.get("quant_method", "")).lower()
    return method.startswith("modelopt") or (not method and "quant_algo" in _section(config))


def _section(config: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file nests what `config.json` holds at the top."""
    section: dict[str, Any] = config.get("quantization", config)
    return section


def method_of(config: dict[str, Any]) -> str:
    if is_modelopt(config):
        return f"ModelOpt's {_section(config).get('quant_algo')}"
    return str(config.get("quant_method"))


def check(config: dict[str, Any]) -> None:
    """Refuses what Octile can't run, where the tensors alone might pass for one of its formats."""
    if (method := config.get("quant_method")) not in _METHODS and not is_modelopt(config):
        raise UnsupportedError(
            f"the checkpoint's quant_method is {method!r}, but Octile reads modelopt, "
            f"{', '.join(_METHODS)}; load the unquantized checkpoint instead"
        )
    if (block := config.get("weight_block_size")) and tuple(block) not in _BLOCKS:
        raise UnsupportedError(
            f"the checkpoint's weight_block_size is {block}, but Octile reads only {_BLOCKS}"
        )
    if config.get("transform_config"):
        raise UnsupportedError(
            "the checkpoint's transform_config rotates its weights, which Octile's layers don't "
            "undo; load the unquantized checkpoint instead"
        )
    for name, group in (config.get("config_groups") or {}).items():
        if isinstance(group, dict) and (lacked := _lacked_scheme(group.get("weights") or {})):
            raise UnsupportedError(
                f"the checkpoint's {name} has {lacked}, which Octile can't run; load a checkpoint "
                f"that is unquantized, or in one of {', '.join(formats.FORMATS)}"
            )


def _lacked_scheme(weights: dict[str, Any]) -> str | None:
    bits, block = weights.get("num_bits", 8), weights.get("block_structure")
    if weights.get("type") == "int":
        return f"INT{bits} weights"
    if all(bits != kind.bits for kind in formats.FORMATS.values()):
        return f"FP{bits} weights"
    if weights.get("strategy") == "tensor_group":
        return "scales on two levels, like NVFP4"
    if not weights.get("symmetric", True):
        return "weights with zero points"
    if weights.get("actorder") in (True, "group", "dynamic"):
        return "groups of scattered columns, by its actorder"
    if isinstance(block, list) and tuple(block) not in _BLOCKS:
        return f"blocks of {block}"
    return None


def config_for(kind: type[formats.Quantized]) -> dict[str, Any]:
    """The description that transformers and vLLM both read, without the unquantized layers."""
    block = kind.blocks[0]
    if kind.compressed_tensors is None:
        scheme = {"activation_scheme": "dynamic", "weight_block_size": list(block)}
        return {"quant_method": "fp8", "fmt": "e4m3"} | scheme
    number = {"type": "float", "num_bits": kind.bits, "symmetric": True}
    weights, inputs = number | {"strategy": "channel"}, number | {"strategy": "token"}
    if block[1] != WHOLE:
        groups = {"strategy": "group", "group_size": block[1], "scale_dtype": "torch.uint8"}
        weights = inputs = number | groups
    group = {
        "targets": ["Linear"],
        "format": kind.compressed_tensors,
        "weights": weights | {"dynamic": False},
        "input_activations": inputs | {"dynamic": True} if kind.for_inputs else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": kind.compressed_tensors,
        "config_groups": {"group_0": group},
    }


def with_unquantized(config: dict[str, Any], modules: Iterable[str]) -> dict[str, Any]:
    """A copy that also lists these modules as unquantized, in each field that a reader asks."""
    section = dict(_section(config))
    if is_modelopt(config):
        fields = ["exclude_modules" if "quantization" in config else "ignore", "exclude_modules"]
    elif config["quant_method"] == "compressed-tensors":
        fields = ["ignore"]
    else:
        fields = ["modules_to_not_convert", "ignored_layers"]
    listed = dict.fromkeys(name for field in fields for name in section.get(field) or ())
    names = [*listed, *sorted(set(modules) - listed.keys())]
    section |= {field: names for field in fields if field in section or field == fields[0]}
    return config | {"quantization": section} if "quantization" in config else section
