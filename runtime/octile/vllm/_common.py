"""What the linear layers and the experts share."""

import functools
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

import octile
from octile.vllm import CAST_SWITCH, read_switch
from octile.vllm._formats import Format

logger = init_logger("vllm.octile")  # vLLM shows only the loggers under its own name
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def unsupported_device_reason() -> str | None:
    if current_platform.is_cuda() and current_platform.is_device_capability(90):
        return None
    return "Octile's kernels need a Hopper card"


def unsupported_input_reason(format: Format, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES or (format.is_4_bit and dtype == torch.float32):
        return f"their input is {dtype}"
    return unsupported_device_reason()


def options_for(format: Format) -> octile.Options | None:
    """Call it when a layer is built: it also loads the library, which a CUDA graph could not."""
    octile.kernels()
    if format.is_4_bit:
        return constant_options(read_switch(CAST_SWITCH))
    return octile.Options(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else None


def constant_options(cast_input: bool | None = None) -> octile.Options:
    """vLLM changes weights only between steps, so they count as constant."""
    is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
    return octile.Options(constant_b=True, batch_invariant=is_invariant, cast_input=cast_input)


def add_mixin(method: Any, mixin: type) -> None:
    """Models and loaders ask a layer's method for its class, its name and its attributes.

    So the method stays vLLM's object, and only gains a mixin, whose `super()` is vLLM's class.
    """
    method.__class__ = _with_mixin(method.__class__, mixin)


@functools.cache
def _with_mixin(stock: type, mixin: type) -> type:
    # Python changes an object's class only to one whose first base has the same memory layout.
    first = type(stock.__name__, (stock,), {})
    ours = (each for each in mixin.__mro__ if each not in stock.__mro__)
    return type(stock.__name__, (first, *ours, stock), {})
