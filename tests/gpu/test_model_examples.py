"""The examples for models and engines. Each also exits with an error if its own check fails."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(device, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--device", device, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("layout", [None, "offsets", "indices", "masked"])
def test_moe(run, device, layout):
    printed = run("moe.py", *(["--layout", layout] if layout else []))
    assert printed.count("against bfloat16") == 3
    assert printed.startswith("One CUDA graph") == (device == "cuda")


def test_compiled(run, device):
    assert run("compiled.py").count("the same bits as eager") == 4


def test_from_deep_gemm(run, device, monkeypatch):
    for module in ("", ".utils", ".utils.layout", ".utils.math"):  # restored afterwards
        monkeypatch.setitem(sys.modules, f"deep_gemm{module}", None)
    assert run("from_deep_gemm.py").startswith("deep_gemm is octile.deep_gemm")


def with_a_download(run, *command):
    pytest.importorskip("transformers")
    try:
        return run(*command)
    except SystemExit as exit:
        if "cannot load" in str(exit):
            pytest.skip("the model cannot be downloaded")
        raise


def test_embeddings(run, device):
    assert with_a_download(run, "embeddings.py").startswith("37 layers in FP8")


def test_perplexity(run, device):
    printed = with_a_download(run, "perplexity.py", "--tokens", "512")
    before, _, after, _ = map(float, re.findall(r"\d+\.\d+", printed))
    assert before < 40 and after != before


@pytest.mark.parametrize("flags", [[], ["--mxfp8"], ["--moe"]], ids=["blocks", "mxfp8", "moe"])
def test_train(run, device, flags):
    sizes = [] if device == "cuda" else ["--steps", "25", "--width", "64", "--batch", "2"]
    start, bfloat16, fp8 = map(float, re.findall(r": (\d\.\d+)", run("train.py", *flags, *sizes)))
    assert max(bfloat16, fp8) < 0.7 * start and fp8 != bfloat16
