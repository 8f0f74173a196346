"""Replaces a model's linear and expert layers with quantized ones."""

import logging
import sys
from collections.abc import Iterable

import torch
from torch.nn import Module

from octile._checks import check_bool, check_choice
from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats import format_named
from octile.formats.int4 import GPTQ_OFFSETS, GptqVersion
from octile.nn._module import QuantizedModule
from octile.nn.experts import _torchtitan
from octile.nn.linear.layer import Linear
from octile.nn.linear.training import TrainableLinear
from octile.nn.weight.held import Held
from octile.nn.weight.tensor import values_of
from octile.options import Options, check_options
from octile.scaled import FLOAT_DTYPES

_logger = logging.getLogger("octile.nn")


def convert(
    model: Module,
    skip: Iterable[str] | None = (),
    *,
    trainable: bool = False,
    format: str = "block",
    options: Options | None = None,
    gptq_version: GptqVersion | None = None,
) -> Module:
    """Replaces the model's `torch.nn.Linear` layers in place, and logs those it leaves and why.

    In a model of transformers it also takes experts, and layers that are quantized already. In a
    model with either, it leaves routers and output heads. `save_pretrained` then describes the
    weights in the config.

    Args:
        model: Any module. A bare linear layer can't change in place: use the result.
        skip: Layers, or modules that contain them, to leave. Each entry is a glob for whole parts
            of the dotted name, such as "lm_head", "layers.0" or "*_gate".
        trainable: Keep the same parameters, in `TrainableLinear` layers. By default the weights
            are quantized once, into `Linear` layers.
        format: Of those weights, as for `Linear`.
        options: For the calls of all the model's frozen layers, such as `cast_input`.
        gptq_version: That of a GPTQ state that they will load, as for `Int4.from_gptq`.
    """
    from octile.hf._choosing import choose, matches  # octile.hf builds on this package
    from octile.hf._routers import fuse_routers

    skip = () if skip is None else skip
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not isinstance(model, Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentTypeError("skip must hold names, as model.named_modules() gives them")
    check_bool("trainable", trainable)
    multiple = format_named(format).layer_k_multiple
    if trainable and format != "block":
        raise ArgumentError(
            f"format is {format!r}, but trainable layers cast in blocks of 128; "
            "train first, then convert again with this format"
        )
    check_options(options)
    if gptq_version is not None:
        check_choice("gptq_version", gptq_version, GPTQ_OFFSETS)
    if trainable and options:
        raise ArgumentError("options are for frozen layers; leave them out with trainable=True")
    chosen, left = choose(model, patterns, None if trainable else multiple)
    for pattern in patterns:
        if not any(
            matches(name, pattern) for name, _ in model.named_modules(remove_duplicate=False)
        ):
            _logger.warning("octile.nn.convert: skip's %r matches no module", pattern)
    has_frozen = any(isinstance(each, QuantizedModule) for each in model.modules())
    if (has_frozen or (chosen and not trainable)) and "transformers" in sys.modules:
        from octile.hf._adopting import adopt

        adopt(model)
    floats = (each.dtype for each in model.parameters() if each.dtype in FLOAT_DTYPES)
    dtype = getattr(model, "dtype", None)
    dtype = dtype if dtype in FLOAT_DTYPES else next(floats, None)
    # Only names are held, so each old weight is freed as soon as its layer is replaced.
    for names in chosen:
        layer = model.get_submodule(names[0])
        replacement = _replacement(layer, trainable, format, dtype)
        if replacement is not layer:
            _move_device_hook(layer, replacement)
        if layer is model:
            return configure(replacement, options=options, gptq_version=gptq_version)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, replacement)
    _disable_fused_encoders(model)
    fuse_routers(model)
    configure(model, options=options, gptq_version=gptq_version)
    if left:
        lines = [f"  {reason}: {', '.join(names)}" for reason, names in left.items()]
        count = sum(len(names) for names in left.values())
        _logger.warning(
            "octile.nn.convert converted %d layers and left %d:\n%s",
            *(len(chosen), count, "\n".join(lines)),
        )
    return model


def configure(model: Module, **settings: object) -> Module:
    """Sets these attributes on every frozen layer. None leaves each layer its own."""
    for layer in model.modules():
        for name, value in settings.items() if isinstance(layer, QuantizedModule) else ():
            if value is not None:
                setattr(layer, name, value)
    return model


def _replacement(
    layer: Module, trainable: bool, format: str, dtype: torch.dtype | None = None
) -> Module:
    """`dtype` is the model's, for a layer that is quantized already."""
    from octile.hf import _stacked
    from octile.hf._choosing import quantized_state

    if isinstance(layer, QuantizedModule):
        for name, weight in layer._unquantized().items():
            values = values_of(weight)
            quantized = _stacked.quantized(layer.arrangement, name, values, format)
            layer._hold(name, Held.of(type(quantized), quantized.as_bytes()), values.dtype)
        return layer
    if not isinstance(layer, torch.nn.Linear):
        if not trainable:
            return _stacked.frozen_copy(layer, format, dtype)
        (_torchtitan if _torchtitan.is_experts(layer) else _stacked).make_trainable(layer)
        return layer
    if state := quantized_state(layer):  # the other library's marks would have it step in again
        replacement = Linear(layer.in_features, layer.out_features, "bias" in state, "meta", dtype)
        replacement.load_state_dict(state, assign=True)
        return replacement.train(layer.training)
    result = _share_parameters(layer) if trainable else Linear.from_linear(layer, format=format)
    _copy_marks(layer, result)
    return result


def _share_parameters(layer: torch.nn.Linear) -> TrainableLinear:
    result = TrainableLinear(layer.in_features, layer.out_features, device="meta")
    result.weight, result.bias = layer.weight, layer.bias
    return result.train(layer.training)


def _copy_marks(layer: Module, replacement: Module) -> None:
    """Libraries mark their layers with plain attributes. A callable may be bound to the layer."""
    for name, value in vars(layer).items():
        if not callable(value) and name != "_hf_hook":
            vars(replacement).setdefault(name, value)


def _move_device_hook(layer: Module, replacement: Module) -> None:
    """In a model on several devices, accelerate's hook brings each layer its inputs."""
    if hook := vars(layer).get("_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(replacement, hook)


def _disable_fused_encoders(model: Module) -> None:
    """In inference, PyTorch's own encoders read their layers' weights instead of calling them."""
    for module in model.modules():
        encoder = isinstance(module, torch.nn.TransformerEncoder)
        if not encoder and not isinstance(module, torch.nn.TransformerEncoderLayer):
            continue
        if any(isinstance(part, (Linear, TrainableLinear)) for part in module.modules()):
            setattr(module, "use_nested_tensor" if encoder else "activation_relu_or_gelu", False)
