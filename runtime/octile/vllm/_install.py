"""Hooks Octile into vLLM, which has no public way to put a kernel first."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm

import octile
from octile.vllm import CAST_SWITCH, SWITCH, read_switch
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
    from vllm.compilation.backends import VllmBackend
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.model_loader import base_loader, utils
    from vllm.model_executor.model_loader.weight_cache import ipc_loader
    from vllm.platforms import PlatformEnum

    from octile.vllm import _linear
    from octile.vllm._experts import OctileExperts
    from octile.vllm._mlp import take_over_mlps
    from octile.vllm._moe_choice import take_over_experts
    from octile.vllm._moe_methods import OctileMoEMethod
    from octile.vllm._norm_pass import NormFusion
    from octile.vllm._report import log_share
    from octile.vllm._router import OctileRunner, take_over_routers, take_over_shared_experts

    first_kernels = [
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA], _linear.OctileFp8Kernel),
        (kernels._POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA], _linear.OctileFp8Kernel),
        (kernels._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CUDA], _linear.OctileMxfp8Kernel),
        (kernels._POSSIBLE_MXFP4_KERNELS[PlatformEnum.CUDA], _linear.OctileMxfp4Kernel),
        (kernels._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.CUDA], _linear.OctileWeightOnlyFp8Kernel),
    ]
    for _, kernel in first_kernels:
        _check_complete(kernel)
        _check_override(kernel, "apply_weights")
    _check_complete(OctileExperts)
    _check_override(OctileExperts, "apply")
    _check_override(OctileMoEMethod, "apply")
    _check_override(OctileRunner, "forward")
    _check_override(OctileRunner, "_forward_impl")
    invariant_kernel = kernels.CutlassFP8ScaledMMLinearKernel
    record_metadata = utils.record_metadata_for_reloading
    choose_method = RoutedExperts._get_quant_method
    process_weights = utils.process_weights_after_loading
    make_cache_key = ipc_loader.WeightCacheKey.from_model_config
    configure_passes = VllmBackend.configure_post_pass
    variables: dict[str, Callable[[], Any]] = envs.environment_variables

    def take_over_and_record(model: Any) -> None:
        """vLLM calls this as soon as it has built a model."""
        _linear.take_over_linears(model)
        take_over_mlps(model)
        take_over_routers(model)
        record_metadata(model)

    def configure_and_add_pass(backend: Any) -> None:
        """vLLM's config has room for one custom pass, which is left to the user."""
        configure_passes(backend)
        if not envs.VLLM_BATCH_INVARIANT:  # the order of the norm's sum depends on the batch
            backend.pass_manager.add(NormFusion(backend.vllm_config))

    def log_and_process(model: Any, *args: Any, **kwargs: Any) -> None:
        log_share(model)  # before processing, every weight is still a parameter
        process_weights(model, *args, **kwargs)
        take_over_shared_experts(model)

    def cache_key(*args: Any, **kwargs: Any) -> Any:
        key = make_cache_key(*args, **kwargs)
        return dataclasses.replace(key, moe_backend=f"{key.moe_backend} with Octile")

    for candidates, kernel in first_kernels:
        candidates.insert(0, kernel)
    # Under VLLM_BATCH_INVARIANT, vLLM dequantizes FP8 weights on every call, except for this class.
    invariant_kernel.register(_linear.OctileFp8Kernel)
    utils.record_metadata_for_reloading = take_over_and_record
    VllmBackend.configure_post_pass = configure_and_add_pass
    RoutedExperts._get_quant_method = lambda *a, **kw: take_over_experts(choose_method(*a, **kw))
    for module in (utils, base_loader, ipc_loader):
        module.process_weights_after_loading = log_and_process
    # vLLM's caches must not hand out weights or compiled graphs that were made for other kernels.
    ipc_loader.WeightCacheKey.from_model_config = staticmethod(cache_key)
    variables[SWITCH] = lambda: octile.__version__
    variables[CAST_SWITCH] = lambda: read_switch(CAST_SWITCH)


def _check_complete(kind: type) -> None:
    """Raises if vLLM's base class has gained an abstract method."""
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise TypeError(f"the base of {kind.__name__} also asks for {', '.join(missing)}")


def _check_override(kind: type, name: str) -> None:
    """Raises if vLLM's base class has other arguments for the method `name`."""
    base = next(each for each in kind.__mro__ if each.__module__.startswith("vllm."))
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (kind, base))
    if list(ours.parameters) != list(theirs.parameters):
        raise TypeError(f"{name} of {base} takes {', '.join(theirs.parameters)}")
