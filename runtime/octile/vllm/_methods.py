"""Takes over the method that vLLM chose for a layer of experts, where Octile can run it.

Models and loaders ask a layer's method for its class, its name and its attributes. So the method
stays vLLM's object, and only gains a mixin: one for each weight format.
"""

import functools
from typing import Any

from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase

import octile
from octile.vllm._common import DTYPES, unsupported_device_reason
from octile.vllm._experts import OctileExperts
from octile.vllm._moe_formats import BlockFp8MoEMethod, Mxfp4MoEMethod, OctileMoEMethod

# vLLM's methods are matched by name, since a subclass may lay its weights out in another way.
_MIXINS: dict[str, type[OctileMoEMethod]] = {
    "Fp8MoEMethod": BlockFp8MoEMethod,
    "CompressedTensorsW8A8Fp8MoEMethod": BlockFp8MoEMethod,
    "Mxfp4MoEMethod": Mxfp4MoEMethod,
    "GptOssMxfp4MoEMethod": Mxfp4MoEMethod,
    "CompressedTensorsW4A4Mxfp4MoEMethod": Mxfp4MoEMethod,
    "CompressedTensorsW4A8Mxfp4MoEMethod": Mxfp4MoEMethod,
}


def take_over(method: Any) -> Any:
    if unsupported_reason(method) is None:
        octile.kernels()  # a library that cannot load fails now, and not inside a CUDA graph
        method.__class__ = _with_mixin(method.__class__)
        method.experts_cls = OctileExperts
        method.configure()
    return method


@functools.cache
def _with_mixin(stock: type) -> type:
    return type(stock.__name__, (_MIXINS[stock.__name__], stock), {})


def unsupported_reason(method: Any) -> str | None:
    """Why a layer of experts stays with vLLM."""
    name, moe = type(method).__name__, method.moe
    if isinstance(method, OnlineMoEMethodBase):
        return f"vLLM quantizes them while loading, and the plugin does not take {name}"
    if name not in _MIXINS:
        return f"the plugin does not take {name}"
    if reason := _MIXINS[name].unsupported_format_reason(method) or unsupported_device_reason():
        return reason
    if moe.moe_backend != "auto":
        return f"--moe-backend asks for {moe.moe_backend}"
    if moe.in_dtype not in DTYPES:
        return f"their input is {moe.in_dtype}"
    if not OctileExperts._supports_parallel_config(moe.moe_parallel_config):
        return f"the plugin does not take tokens from {moe.moe_parallel_config.all2all_backend}"
    layout = OctileExperts.activation_format()
    _, reason = OctileExperts.is_supported_config(OctileExperts, moe, None, None, layout)
    return f"Octile's {reason}" if reason else None
