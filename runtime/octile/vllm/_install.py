"""Puts Octile first among vLLM's kernels. vLLM has no public way to do that for either kind."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm
from vllm.logger import init_logger

import octile
from octile.errors import UnsupportedError
from octile.vllm import SWITCH

TESTED_VERSIONS = ("0.33",)
logger = init_logger("vllm.octile")  # vLLM shows only the loggers under its own name


@functools.cache
def install() -> None:
    try:
        _hook()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise UnsupportedError(
            f"vLLM {vllm.__version__} has changed an interface that Octile's plugin needs: "
            f"{error!r}; install vLLM {TESTED_VERSIONS[-1]}, upgrade Octile, or unset {SWITCH}"
        ) from error
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        logger.warning(
            "Octile's plugin is tested with vLLM %s, not %s; compare some results without it",
            *(", ".join(TESTED_VERSIONS), vllm.__version__),
        )


def _hook() -> None:
    """Changes nothing until it has found all that it needs."""
    from vllm import envs
    from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.platforms import PlatformEnum

    from octile.vllm._experts import OctileExperts
    from octile.vllm._linear import OctileLinearKernel
    from octile.vllm._methods import on_octile

    choose, kernels = (
        RoutedExperts._get_quant_method,
        _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA],
    )
    for kind, name in ((OctileExperts, "apply"), (OctileLinearKernel, "apply_weights")):
        _check_override(kind, name)
    variables: dict[str, Callable[[], Any]] = envs.environment_variables
    kernels.insert(0, OctileLinearKernel)
    RoutedExperts._get_quant_method = lambda *given, **named: on_octile(choose(*given, **named))
    # vLLM's compile cache is keyed by these, and must not hand out a graph of other kernels.
    variables[SWITCH] = lambda: octile.__version__


def _check_override(kind: type, name: str) -> None:
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise TypeError(f"{kind.__base__} also asks for {', '.join(missing)}")
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (kind, kind.__base__))
    if list(ours.parameters) != list(theirs.parameters):
        raise TypeError(f"{name} of {kind.__base__} takes {', '.join(theirs.parameters)}")
