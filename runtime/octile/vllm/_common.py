"""What the linear kernel and the experts share."""

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

import octile

logger = init_logger("vllm.octile")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def device_obstacle() -> str | None:
    if current_platform.is_cuda() and current_platform.is_device_capability(90):
        return None
    return "its kernels need a Hopper card"


def options() -> octile.Options | None:
    return octile.Options(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else None


def log_choice(layers: str, obstacle: str | None) -> None:
    """Once for each kind of layer and reason."""
    if obstacle:
        logger.warning_once("Octile leaves %s to vLLM: %s", layers, obstacle)
    else:
        octile.kernels()  # a library that cannot load fails now, and not inside a graph
        logger.info_once("Octile runs %s", layers)
