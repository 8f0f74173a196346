"""The suite of whole models in transformers, on a tiny model."""

import pytest

from benchmarks.suites import engines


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
