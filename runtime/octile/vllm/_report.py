"""The log line that says how much of a model Octile runs, and why vLLM runs the rest."""

import collections
from typing import Any

import torch
from vllm.model_executor.kernels.linear import FP8ScaledMMLinearLayerConfig
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from octile.vllm import _linear, _methods
from octile.vllm._common import DTYPES, logger

# The attributes that lead from a linear layer to its method, its scheme and its FP8 kernel.
_PATH_TO_KERNEL = ("quant_method", "scheme", "linear_method", "fp8_linear", "kernel")


def log_share(model: torch.nn.Module) -> None:
    sizes: collections.Counter[str | None] = collections.Counter()
    for name, parameter in model.named_parameters():
        sizes[_left_to_vllm(model.get_submodule(name.rpartition(".")[0]))] += parameter.nbytes
    total = sizes.total() or 1
    ours = sizes.pop(None, 0)
    rest = "; ".join(f"{size / total:.1%} {why}" for why, size in sizes.most_common())
    log = logger.info_once if ours else logger.warning_once
    log(
        "Octile runs %s of %s's %s GB of weights. vLLM runs the rest: %s",
        *(f"{ours / total:.1%}", type(model).__name__, f"{total / 1e9:.3g}", rest or "nothing"),
    )


def _left_to_vllm(layer: Any) -> str | None:
    """What kind of layer this is and why it stays with vLLM, or None if Octile runs it."""
    method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None) or layer
    if not _is_quantized(layer, method):
        return "is not quantized"
    if isinstance(layer, RoutedExperts):
        reason = _methods.unsupported_reason(method)
        return reason and f"in experts, because {reason}"
    path = [layer]
    for attribute in _PATH_TO_KERNEL:
        path += [getattr(each, attribute) for each in path if hasattr(each, attribute)]
    config = getattr(path[-1], "config", None)
    if not isinstance(config, FP8ScaledMMLinearLayerConfig):
        return f"in other layers, because the plugin does not take {type(method).__name__}"
    reason = _linear.unsupported_reason(config, layer)
    if not (reason or isinstance(path[-1], _linear.OctileLinearKernel)):
        reason = f"--linear-backend or VLLM_DISABLED_KERNELS selects {type(path[-1]).__name__}"
    return reason and f"in FP8 linear layers, because {reason}"


def _is_quantized(layer: torch.nn.Module, method: object) -> bool:
    if isinstance(layer, (LinearBase, RoutedExperts)):
        return not any(kind.__name__.startswith("Unquantized") for kind in type(method).__mro__)
    return any(each.dtype not in DTYPES for each in layer.parameters(recurse=False))
