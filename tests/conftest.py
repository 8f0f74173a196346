"""Tests under tests/gpu/ need a Hopper card, but for the CPU half of those that take `device`."""

import os
from pathlib import Path

import pytest
from support.frugal import spare_cpu_time
from support.gpu import context_is_lost, why_no_gpu
from support.installed import build_folder

GPU_TESTS = Path(__file__).parent / "gpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the reference and on the kernels."""
    return request.param


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """The folder of a real build, with its objects and both libraries."""
    return build_folder(tmp_path_factory.mktemp("library"))


def pytest_configure(config):
    spare_cpu_time()
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU; select these with -m gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if GPU_TESTS in item.path.parents and "device" not in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))


def pytest_runtest_logreport(report):
    """Ends an xdist worker whose CUDA context died, so that a new one runs the other tests."""
    ended_on_gpu = report.when == "teardown" and "gpu" in report.keywords and not why_no_gpu()
    if ended_on_gpu and "PYTEST_XDIST_WORKER" in os.environ and context_is_lost():
        os._exit(1)
