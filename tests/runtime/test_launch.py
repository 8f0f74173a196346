"""The device switch, on a stand-in for two GPUs."""

import contextlib

import pytest
import torch

import octile
from octile._native import abi
from octile._native import launch as _launch


@pytest.fixture
def current(monkeypatch):
    """A stack whose top is the current device."""
    stack = [0]

    @contextlib.contextmanager
    def device(index):
        stack.append(index)
        try:
            yield
        finally:
            stack.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(_launch, "_current_device", lambda: stack[-1])
    return stack


@pytest.mark.parametrize("index", [0, 1])
def test_a_call_runs_on_the_given_device(current, index):
    seen = []
    _launch.call(index, lambda argument: seen.append((argument, current[-1])), "args")
    assert seen == [("args", index)] and current == [0]


def test_a_failure_restores_the_device_and_raises_the_message_of_the_library(current):
    with pytest.raises(octile.ArgumentError, match="NULL"):
        _launch.call(1, abi.library().octile_gemm, None)
    assert current == [0]
