"""Reads and writes the description of a checkpoint's quantization."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from octile import formats
from octile.errors import UnsupportedError
from octile.formats.int4 import GptqVersion
from octile.scaled import WHOLE

MODELOPT_FILE = "hf_quant_config.json"
# GPTQ's and AWQ's libraries describe a checkpoint in these too, and once did only there.
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_VERSION_FIELDS = ("checkpoint_format", "format", "meta")
_FIELDS = ("quantization_config", "compression_config")
_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "fbgemm_fp8", "gptq", "awq")
_BLOCKS = sorted({block for kind in formats.PAIR_FORMATS for block in kind.blocks if block[1] > 1})


def take_quantization(config: Any) -> dict[str, Any] | None:
    """Removes the description from a model's config and its parts, and returns the first."""
    found = [vars(part).pop(field, None) for part in _parts(config) for field in _FIELDS]
    if not (given := next(filter(None, found), None)):
        return None
    described: dict[str, Any] = given if isinstance(given, dict) else given.to_dict()
    # An early `compression_config` holds the description beside that of the sparsity.
    return described.get("quantization_config") or described


def with_own_file(config: dict[str, Any] | None, folder: Path) -> dict[str, Any] | None:
    """For a checkpoint in GPTQ's or AWQ's layout. `config.json` may lack its version, or all."""
    for name, method in OWN_FILES.items():
        if (folder / name).exists() and (config or {}).get("quant_method", method) == method:
            own = {"quant_method": method} | json.loads((folder / name).read_bytes())
            config = {key: own[key] for key in _VERSION_FIELDS if key in own} | (config or own)
            if _layout_name(config) != _layout_name(config | own):
                raise UnsupportedError(
                    f"config.json has the layout {_layout_name(config)!r}, but {name} has "
                    f"{_layout_name(config | own)!r}; correct the one that is wrong"
                )
    return config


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
    if method in ("gptq", "awq") and (lacked := _lacked_variant(config)):
        raise UnsupportedError(
            f"the checkpoint's {method.upper()} has {lacked}, which Octile can't run; load one "
            "in 4 bits, in the usual layout and with its groups in order"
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


def _lacked_variant(config: dict[str, Any]) -> str | None:
    if (bits := config.get("bits", config.get("w_bit", 4))) != formats.Int4.bits:
        return f"{bits} bits"
    if (layout := _layout_name(config)) not in ("gptq", "gptq_v2", "awq", "gemm"):
        return f"the layout {layout!r}"
    if (
        config.get("desc_act")
        and not config.get("static_groups")
        and config.get("group_size") != -1
    ):
        return "desc_act, whose g_idx reorders the columns"
    return None


def _layout_name(config: dict[str, Any]) -> str:
    """Of a GPTQ or AWQ checkpoint. Each of their libraries has another field for it."""
    fields = ("checkpoint_format", "format", *["version"] * (config["quant_method"] == "awq"))
    names = (config.get(field) for field in (*fields, "quant_method"))
    return "marlin" if config.get("is_marlin_format") else str(next(filter(None, names))).lower()


def gptq_version(config: dict[str, Any] | None) -> GptqVersion:
    if config is None or config.get("quant_method") != "gptq":
        return 1
    if _layout_name(config) == "gptq_v2":
        return 2
    return "gptqmodel" if "gptqmodel" in str((config.get("meta") or {}).get("quantizer")) else 1


def has_zero_points(config: dict[str, Any], module: str) -> bool:
    """Whether compressed-tensors' config gives them to this INT4 layer."""
    groups = (config.get("config_groups") or {}).values()
    integer = [
        g for g in groups if isinstance(g, dict) and (g.get("weights") or {}).get("type") == "int"
    ]
    named = [g for g in integer if any(_targets(each, module) for each in g.get("targets", ()))]
    by_class = [g for g in integer if "Linear" in g.get("targets", ())]
    return any(not g["weights"].get("symmetric", True) for g in (named or by_class)[:1])


def _targets(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


def matches_parts_of_names(config: dict[str, Any]) -> bool:
    """Whether its readers exempt each module whose name contains a listed one."""
    return is_modelopt(config) or config["quant_method"] in ("gptq", "awq")


def _lacked_scheme(weights: dict[str, Any]) -> str | None:
    bits, block = weights.get("num_bits", 8), weights.get("block_structure")
    is_integer = weights.get("type") == "int"
    if is_integer and bits != formats.Int4.bits:
        return f"INT{bits} weights"
    if all(bits != kind.bits for kind in formats.FORMATS.values()):
        return f"FP{bits} weights"
    if not is_integer and not weights.get("symmetric", True):
        return "floating-point weights with zero points"
    if weights.get("actorder") in (True, "group", "dynamic"):
        return "groups of scattered columns, by its actorder"
    if isinstance(block, list) and tuple(block) not in _BLOCKS:
        return f"blocks of {block}"
    return None


def config_for(kind: formats.Quantized, has_experts: bool) -> dict[str, Any]:
    """The description of weights like `kind`, without the unquantized layers."""
    block = kind.block
    if isinstance(kind, formats.Nvfp4) and has_experts:
        # From compressed-tensors, transformers would silently drop the experts' global scales.
        return {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": block[1]}
    if kind.compressed_tensors is None:
        scheme = {"activation_scheme": "dynamic", "weight_block_size": list(block)}
        return {"quant_method": "fp8", "fmt": "e4m3"} | scheme
    number = {
        "type": "int" if isinstance(kind, formats.Int4) else "float",
        "num_bits": kind.bits,
        "symmetric": "zero_point" not in kind.tensors(),
    }
    weights, inputs = number | {"strategy": "channel"}, number | {"strategy": "token"}
    if block[1] != WHOLE:
        strategy = "tensor_group" if isinstance(kind, formats.Nvfp4) else "group"
        weights = inputs = number | {"strategy": strategy, "group_size": block[1]}
        if kind.scale.element_size() == 1:
            weights["scale_dtype"] = str(kind.as_bytes()[1].dtype)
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
    section, modules = dict(_section(config)), set(modules)
    if not modules and matches_parts_of_names(config):
        return config
    if config.get("quant_method") == "gptq":
        # Without its own list, vLLM goes by the tensors' types. It asks about experts as a whole.
        section.pop("modules_in_block_to_quantize", None)
        layers = sorted({re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", name) for name in modules})
        skipped: dict[str, Any] = {rf"-:{re.escape(name)}(\.|$)": {} for name in layers}
        return section | {"dynamic": skipped | (section.get("dynamic") or {})}
    if is_modelopt(config):
        fields = ["exclude_modules" if "quantization" in config else "ignore", "exclude_modules"]
    elif config["quant_method"] == "compressed-tensors":
        fields = ["ignore"]
    else:
        fields = ["modules_to_not_convert", "ignored_layers"]
    listed = dict.fromkeys(name for field in fields for name in section.get(field) or ())
    names = [*listed, *sorted(modules - listed.keys())]
    section |= {field: names for field in fields if field in section or field == fields[0]}
    return config | {"quantization": section} if "quantization" in config else section
