"""What the linear kernel and the experts share."""

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

import octile

logger = init_logger("vllm.octile")  # vLLM shows only the loggers under its own name
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_BLOCK = (128, 128)


def unsupported_device_reason() -> str | None:
    if current_platform.is_cuda() and current_platform.is_device_capability(90):
        return None
    return "Octile's kernels need a Hopper card"


def unsupported_scales_reason(rows: int, columns: int) -> str | None:
    """For FP8 weights with one scale for each rows x columns. vLLM writes -1 for a whole side."""
    if (rows, columns) == FP8_BLOCK:
        return None
    unit = "channel" if min(rows, columns) < 0 else f"{rows}x{columns} block"
    unit = "tensor" if max(rows, columns) < 0 else unit
    return f"they have a scale for each {unit}, and the plugin takes 128x128 blocks"


def options() -> octile.Options | None:
    return octile.Options(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else None
