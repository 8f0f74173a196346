"""Tests under tests/gpu/ need a Hopper card, but for the CPU half of those that take `device`."""

import functools
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

GPU_TESTS = Path(__file__).parent / "gpu"


@functools.cache
def why_no_gpu():
    import torch

    if not torch.cuda.is_available():
        return "needs a Hopper GPU, and PyTorch sees no CUDA device"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"needs a Hopper GPU, not {torch.cuda.get_device_name()}"
    return None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference and on the kernels."""
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU; select these with -m gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if GPU_TESTS in item.path.parents and "device" not in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))
