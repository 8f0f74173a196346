"""Whether there is a card to test on, and CUDA graphs."""

import functools

import torch


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a Hopper GPU, and PyTorch sees no CUDA device"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"needs a Hopper GPU, not {torch.cuda.get_device_name()}"
    return None


def context_is_lost():
    """After an illegal address or a trap, every CUDA call of the process fails."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def capture(*calls):
    """A CUDA graph of `calls`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph
