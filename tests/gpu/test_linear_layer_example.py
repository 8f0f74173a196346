import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

safetensors_torch = pytest.importorskip("safetensors.torch")

SCRIPT = Path(__file__).parents[2] / "examples/linear_layer.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run(device, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--device", device, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())

    return run


def assert_accurate(printed):
    # e4m3 keeps 3 bits: each operand errs by about 2.6%, so their product by about 3.7%.
    assert 1 < float(printed["Error against bfloat16"].rstrip("%")) < 4.5
    assert float(printed["Error apart from quantization"].rstrip("%")) <= 0.25


def test_a_saved_layer(run, device, tmp_path):
    generator = torch.Generator().manual_seed(0)
    sizes = {"activations": (37, 576), "weight": (1536, 576)}
    tensors = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
    safetensors_torch.save_file(tensors, tmp_path / "layer.safetensors")
    printed = run("--load", tmp_path / "layer.safetensors")
    assert printed["Problem"] == "M = 37, N = 1536, K = 576"
    assert_accurate(printed)
    if device == "cuda":
        assert printed["Instance"].startswith(("tuned", "gemv"))
        assert float(printed["Time"].removesuffix(" us")) > 0


def test_the_real_layer_and_its_saved_copy(run, device, tmp_path):
    if device == "cuda":
        pytest.skip("the model always runs on the CPU, and a saved layer covers the rest")
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    printed = run("--save", tmp_path / "layer.safetensors")
    assert printed["Problem"].endswith("N = 1536, K = 576")
    assert_accurate(printed)
    assert run("--load", tmp_path / "layer.safetensors") == printed


def test_a_wrong_file_is_named_and_kept(run, device, tmp_path):
    path = tmp_path / "other.safetensors"
    safetensors_torch.save_file({"weight": torch.zeros(2, 2)}, path)
    with pytest.raises(SystemExit, match=re.escape(f"{path} must hold 'activations'")):
        run("--load", path)
    with pytest.raises(SystemExit):
        run("--save", path)
    assert list(safetensors_torch.load_file(path)) == ["weight"]
