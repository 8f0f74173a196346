"""Calls into the library on a tensor's device and its current stream."""

from collections.abc import Callable

import torch

from octile._native.abi import check

# torch.cuda's public functions cost microseconds a call. CPU builds lack these two.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def call(device: int, function: Callable[..., int], args: object) -> None:
    """Calls `function` while CUDA device `device` is current, and raises if it fails."""
    if device == _current_device():
        status = function(args)
    else:
        with torch.cuda.device(device):
            status = function(args)
    if status:
        check(status)
