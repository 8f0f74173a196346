"""The log line that says how much of a model Octile runs, and why vLLM runs the rest."""

import collections
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from octile.vllm import _linear, _moe_choice, _moe_methods
from octile.vllm._common import DTYPES, logger


def log_share(model: torch.nn.Module) -> None:
    sizes: collections.Counter[str | None] = collections.Counter()
    for name, parameter in model.named_parameters():
        sizes[left_to_vllm(model.get_submodule(name.rpartition(".")[0]))] += parameter.nbytes
    total = sizes.total() or 1
    ours = sizes.pop(None, 0)
    rest = "; ".join(f"{size / total:.1%} {why}" for why, size in sizes.most_common())
    log = logger.info_once if ours else logger.warning_once
    log(
        "Octile runs %s of %s's %s GB of weights. vLLM runs the rest: %s",
        *(f"{ours / total:.1%}", type(model).__name__, f"{total / 1e9:.3g}", rest or "nothing"),
    )


def left_to_vllm(layer: Any) -> str | None:
    """What kind of layer this is and why it stays with vLLM, or None if Octile runs it."""
    method = getattr(layer, "quant_method", None)
    if not _is_quantized(layer, method):
        return "is not quantized"
    if isinstance(layer, RoutedExperts):
        if isinstance(method, _moe_methods.OctileMoEMethod):
            return None
        reason = _moe_choice.unsupported_reason(method)
        return f"in experts, because {reason or 'the model chooses their method itself'}"
    if not isinstance(layer, _linear.LINEARS):
        return f"in other layers, because the plugin does not take {type(method or layer).__name__}"
    reason = _linear.unsupported_reason(layer)
    return reason and f"in linear layers, because {reason}"


def _is_quantized(layer: torch.nn.Module, method: object) -> bool:
    if isinstance(layer, (LinearBase, RoutedExperts)):
        return not any(kind.__name__.startswith("Unquantized") for kind in type(method).__mro__)
    return any(each.dtype not in DTYPES for each in layer.parameters(recurse=False))
