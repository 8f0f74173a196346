"""The package's lazy names."""

import os
import subprocess
import sys

import pytest

import octile


def test_every_lazy_name_loads():
    assert len(octile.__all__) > 40
    for name in octile.__all__:
        assert getattr(octile, name).__name__.rpartition(".")[2] == name
        assert name in vars(octile)
    with pytest.raises(AttributeError, match="gemmm"):
        octile.gemmm  # noqa: B018


def test_the_dispatcher_answers_without_torch():
    script = """
import sys
sys.modules["torch"] = None
import octile
plan = octile.explain(16, 4096, 4096, options=octile.Options(pdl=False))
assert plan.kernel in [kernel.name for kernel in octile.kernels()]
octile.gemm
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "octile.gemm needs PyTorch" in result.stderr
