"""The package's lazy names."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import octile


def test_type_checkers_see_every_lazy_name():
    tree = ast.parse(Path(octile.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    assert {alias.name for node in block.body for alias in node.names} == set(octile._LAZY)


def test_every_lazy_name_loads():
    for name in octile._LAZY:
        assert getattr(octile, name).__name__.rpartition(".")[2] == name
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
