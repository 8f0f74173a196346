"""Replaces a model's linear layers with FP8 ones."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch.nn import Module, Parameter

from octile._checks import check_bool
from octile.errors import ArgumentError, ArgumentTypeError
from octile.nn._adapters import is_adapter_part
from octile.nn._formats import format_named
from octile.nn.inference import Linear
from octile.nn.training import TrainableLinear
from octile.scaled import FLOAT_DTYPES

_logger = logging.getLogger("octile.nn")


def convert(
    model: Module,
    skip: Iterable[str] | None = (),
    *,
    trainable: bool = False,
    format: str = "block",
) -> Module:
    """Replaces the model's `torch.nn.Linear` layers in place, and logs those it leaves and why.

    Args:
        model: Any module. A bare linear layer can't change in place: use the result.
        skip: Layers, or modules that contain them, to leave. Each entry is a glob for whole parts
            of the dotted name, such as "lm_head", "layers.0" or "*_gate".
        trainable: Keep the same parameters, in `TrainableLinear` layers. By default the weights
            are quantized once, into `Linear` layers.
        format: Of those weights: "block", "per_row", "per_tensor", "mxfp8" or "mxfp4".
    """
    skip = () if skip is None else skip
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError("skip must hold names, as model.named_modules() gives them")
    check_bool("trainable", trainable)
    multiple = format_named(format).k_multiple
    if trainable and format != "block":
        raise ArgumentError(
            f"format is {format!r}, but trainable layers cast in blocks of 128; "
            "train first, then convert again with this format"
        )
    chosen, left = _choose(model, patterns, None if trainable else multiple)
    # Only names are held, so each old weight is freed as soon as its layer is replaced.
    for names in chosen:
        layer = model.get_submodule(names[0])
        assert isinstance(layer, torch.nn.Linear)
        replacement = (
            _share_parameters(layer) if trainable else Linear.from_linear(layer, format=format)
        )
        _copy_marks(layer, replacement)
        if layer is model:
            return replacement
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacement)
    _disable_fused_encoders(model)
    if stacked := _stacked_experts(model):
        _logger.warning("octile.nn.convert left stacked experts: %s", ", ".join(stacked))
    if left:
        lines = [f"  {reason}: {', '.join(names)}" for reason, names in left.items()]
        count = sum(len(names) for names in left.values())
        _logger.warning(
            "octile.nn.convert converted %d linear layers and left %d:\n%s",
            *(len(chosen), count, "\n".join(lines)),
        )
    return model


def _choose(
    model: Module, patterns: list[str], k_multiple: int | None
) -> tuple[list[list[str]], dict[str, list[str]]]:
    """All the names of each layer to convert, and the layers to leave, by reason.

    `k_multiple` is what frozen layers need of `in_features`, and None for trainable ones.
    """
    names_of: dict[torch.nn.Linear, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, torch.nn.Linear) or isinstance(module, Linear):
            continue
        if not is_adapter_part(model, name):
            names_of[module].append(name)
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    chosen, left = [], defaultdict(list)
    for layer, names in names_of.items():
        if any(_matches(name, pattern) for name in names for pattern in patterns):
            reason: str | None = "matched by skip"
        else:
            reason = _obstacle(layer)
            if k_multiple and not reason:
                reason = _inference_obstacle(layer, k_multiple, owners)
        if reason:
            left[reason].append(names[0] or "the model itself")
        else:
            chosen.append(names)
    for pattern in patterns:
        if not any(
            _matches(name, pattern) for name, _ in model.named_modules(remove_duplicate=False)
        ):
            _logger.warning("octile.nn.convert: skip's %r matches no module", pattern)
    return chosen, left


def _stacked_experts(model: Module) -> list[str]:
    """They hold most of such a model's weights, but are no linear layers."""
    return [
        name
        for name, module in model.named_modules()
        if "expert" in name and any(p.dim() == 3 for p in module.parameters(recurse=False))
    ]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _obstacle(layer: torch.nn.Linear) -> str | None:
    if type(layer) not in (torch.nn.Linear, TrainableLinear):
        return f"a {type(layer).__name__} may compute something else, or be read by its parent"
    hooks = [value for name, value in vars(layer).items() if name.endswith("_hooks")]
    if any(hooks) or "forward" in vars(layer):
        return "its hooks would be lost"
    if layer._buffers or layer._modules or layer._parameters.keys() - {"weight", "bias"}:
        return "its other parameters, buffers or modules would be lost"
    if type(layer.weight) is not Parameter or layer.weight.dtype not in FLOAT_DTYPES:
        return "its weight is not a plain bfloat16, float16 or float32 parameter"
    return None


def _inference_obstacle(
    layer: torch.nn.Linear, k_multiple: int, owners: Counter[int]
) -> str | None:
    if layer.weight.shape[1] % k_multiple:
        return f"in_features is not a multiple of {k_multiple}"
    if owners[id(layer.weight)] > 1:
        return "its weight is tied to another module's"
    return None


def _share_parameters(layer: torch.nn.Linear) -> TrainableLinear:
    result = TrainableLinear(layer.in_features, layer.out_features, device="meta")
    result.weight, result.bias = layer.weight, layer.bias
    return result.train(layer.training)


def _copy_marks(layer: Module, replacement: Module) -> None:
    """Libraries mark their layers with plain attributes. A callable may be bound to the layer."""
    for name, value in vars(layer).items():
        if not callable(value):
            vars(replacement).setdefault(name, value)


def _disable_fused_encoders(model: Module) -> None:
    """In inference, PyTorch's own encoders read their layers' weights instead of calling them."""
    for module in model.modules():
        encoder = isinstance(module, torch.nn.TransformerEncoder)
        if not encoder and not isinstance(module, torch.nn.TransformerEncoderLayer):
            continue
        if any(isinstance(part, (Linear, TrainableLinear)) for part in module.modules()):
            setattr(module, "use_nested_tensor" if encoder else "activation_relu_or_gelu", False)
