"""The suites of whole models, on a tiny model and with a stand-in for vLLM's engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.contenders import vllm_engine
from benchmarks.report import tables
from benchmarks.suites import engines


def test_a_decode_step_excludes_the_first_token(measured, monkeypatch):
    switches = {}  # each engine has a thread of its own, in place of a process

    def start(folder, mode, environment, settings):
        switches[threading.get_ident()] = environment["OCTILE_VLLM"]

    def seconds(batch, prompt_tokens, new_tokens):
        return 0.5 + new_tokens * {"0": 3e-3, "1": 2e-3}[switches[threading.get_ident()]]

    monkeypatch.setattr(engines, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(vllm_engine, "start", start)
    monkeypatch.setattr(vllm_engine, "seconds", seconds)
    monkeypatch.setattr(vllm_engine, "draw_weights", lambda: None)
    monkeypatch.setattr(vllm_engine, "kernels", lambda: ["Experts", "Linear"])
    rows = measured("vllm")
    assert rows[1]["figures"] == pytest.approx({"vLLM": 3, "Octile": 2})
    assert tables.render("vllm", rows).count("1.50x") == 2


@pytest.fixture
def qwen3():
    """It must be imported before the simulated clock replaces the classes that it names."""
    pytest.importorskip("transformers.models.qwen3.modeling_qwen3")


def test_transformers_runs_each_model_in_both_forms(qwen3, measured, monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "head_dim": 4}
    monkeypatch.setattr(engines, "MODELS", {"Tiny": engines.MODELS["Qwen3-8B"] | sizes})
    monkeypatch.setattr(engines, "PREFILL_TOKENS", 16)
    monkeypatch.setattr(engines, "_EAGER_NEW_TOKENS", 2)
    monkeypatch.setattr(engines, "peak_bytes", lambda step: 0)
    generate, prefill, memory = (row["figures"] for row in measured("transformers", model_layers=1))
    assert list(generate) == list(prefill) == ["bfloat16", "Octile"]
    assert 1.5 < memory["bfloat16"] / memory["Octile"] < 2
