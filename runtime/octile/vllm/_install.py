"""Hooks Octile into vLLM, which has no public way to put a kernel first."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm

import octile
from octile.vllm import SWITCH
from octile.vllm._common import logger

TESTED_VERSIONS = ("0.33",)


@functools.cache
def install() -> None:
    try:
        _hook()
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise octile.UnsupportedError(
            f"vLLM {vllm.__version__} has changed an interface that Octile's plugin needs: "
            f"{error!r}; install vLLM {TESTED_VERSIONS[-1]}, upgrade Octile, or unset {SWITCH}"
        ) from error
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        logger.warning(
            "Octile's plugin is tested with vLLM %s, not %s; compare some results without it",
            *(", ".join(TESTED_VERSIONS), vllm.__version__),
        )


def _hook() -> None:
    """Looks up every name that it needs first, so that a failure leaves vLLM unchanged."""
    from vllm import envs
    from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.model_loader import base_loader, utils
    from vllm.model_executor.model_loader.weight_cache import ipc_loader
    from vllm.platforms import PlatformEnum

    from octile.vllm._experts import OctileExperts
    from octile.vllm._linear import OctileLinearKernel
    from octile.vllm._methods import take_over
    from octile.vllm._report import log_share

    _check_override(OctileExperts, "apply")
    _check_override(OctileLinearKernel, "apply_weights")
    kernels = _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]
    choose_method = RoutedExperts._get_quant_method
    process_weights = utils.process_weights_after_loading
    make_cache_key = ipc_loader.WeightCacheKey.from_model_config
    variables: dict[str, Callable[[], Any]] = envs.environment_variables

    def log_and_process(model: Any, *args: Any, **kwargs: Any) -> None:
        log_share(model)  # before processing, every weight is still a parameter
        process_weights(model, *args, **kwargs)

    def cache_key(*args: Any, **kwargs: Any) -> Any:
        key = make_cache_key(*args, **kwargs)
        return dataclasses.replace(key, moe_backend=f"{key.moe_backend} with Octile")

    kernels.insert(0, OctileLinearKernel)
    RoutedExperts._get_quant_method = lambda *args, **kw: take_over(choose_method(*args, **kw))
    for module in (utils, base_loader, ipc_loader):
        module.process_weights_after_loading = log_and_process
    # vLLM's caches must not hand out weights or compiled graphs that were made for other kernels.
    ipc_loader.WeightCacheKey.from_model_config = staticmethod(cache_key)
    variables[SWITCH] = lambda: octile.__version__


def _check_override(kind: type, name: str) -> None:
    """Raises if the base class has gained an abstract method, or `name` other arguments."""
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise TypeError(f"{kind.__base__} also asks for {', '.join(missing)}")
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (kind, kind.__base__))
    if list(ours.parameters) != list(theirs.parameters):
        raise TypeError(f"{name} of {kind.__base__} takes {', '.join(theirs.parameters)}")
