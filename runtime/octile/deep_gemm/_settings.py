"""DeepGEMM's process-wide settings. They affect only the calls of `octile.deep_gemm`."""

import dataclasses
import functools
import os

import torch

import octile
from octile.deep_gemm import _original
from octile.errors import ArgumentError

_H100_SMS = 132

options = octile.Options(pdl=True)
zero_padding = True  # for calls that don't pass `ensure_zero_padding`

# The engines' modes in which a row's bits must not depend on the batch.
_INVARIANT_MODES = ("VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE")


def current_options() -> octile.Options:
    """Those modes rely on DeepGEMM never splitting K. SGLang sets its variable late."""
    for name in _INVARIANT_MODES:
        if os.environ.get(name, "").lower() not in ("", "0", "false", "no", "n"):
            return _invariant(options)
    return options


@functools.cache
def _invariant(given: octile.Options) -> octile.Options:
    return dataclasses.replace(given, batch_invariant=True)


def get_num_sms() -> int:
    """The limit in force, else the current card's SM count (without a card, an H100 SXM's)."""
    return options.sm_limit or _device_sms()


def set_num_sms(num_sms: int) -> None:
    """Limits the SMs that later GEMMs occupy. 0 lifts the limit."""
    global options
    available = _device_sms()
    if not isinstance(num_sms, int) or not 0 <= num_sms <= available:
        raise ArgumentError(
            f"num_sms is {num_sms!r}, but must be an integer from 0 (no limit) to {available}"
        )
    # Callers restore the limit by setting what they read, which is the card's full count.
    limit = num_sms if 0 < num_sms < available else None
    options = dataclasses.replace(options, sm_limit=limit)
    _original.pass_on("set_num_sms", limit or available)


def get_pdl() -> bool:
    """Whether GEMMs use programmatic dependent launch, as they do by default."""
    return bool(options.pdl)


def set_pdl(enabled: bool) -> None:
    global options
    options = dataclasses.replace(options, pdl=bool(enabled))
    _original.pass_on("set_pdl", bool(enabled))


def _device_sms() -> int:
    if not torch.cuda.is_available():
        return _H100_SMS
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
