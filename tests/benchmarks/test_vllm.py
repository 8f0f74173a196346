"""The suites in vLLM, with a thread in place of each engine's process, and stand-ins for work."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.contenders import vllm_engine, vllm_steps
from benchmarks.report import results, tables
from benchmarks.suites import vllm
from benchmarks.workloads.models import SERVED


@pytest.fixture
def engine(monkeypatch):
    """In each thread, the config and the switch of its engine. Octile fails to start gpt-oss."""
    own = threading.local()

    def start(config, switch, batches, folder):
        if (config["model_type"], switch) == ("gpt_oss", "1"):
            raise RuntimeError("out of memory")
        own.config, own.cost = config, {"0": 3, "1": 2}[switch]

    monkeypatch.setattr(vllm, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(vllm_steps, "start", start)
    return own


def test_layers_are_timed_for_each_model_that_starts(engine, measured, monkeypatch):
    def step(tokens=4096):
        us = tokens * engine.cost * engine.config["num_hidden_layers"]
        return vllm_steps.Step(us, {"gemm": us})

    monkeypatch.setattr(vllm_steps, "decode", step)
    monkeypatch.setattr(vllm_steps, "prefill", step)
    rows = measured("vllm-layers", succeeds=False)
    assert [row["problem"] for row in rows[::4]] == [*SERVED]
    assert rows[1]["us"] == {"vLLM": 48, "Octile": 32}
    assert [bool(results.own_failures(row)) for row in rows].count(True) == 4
    text = tables.render("vllm-layers", rows)
    assert "Decode at batch 16 (7 of 8 problems): 1.50x in the geometric mean" in text
    assert "Octile failed on 4 of 32 rows: RuntimeError: out of memory" in text
    assert len(measured("vllm-layers", models=("qwen3-14b-awq",))) == 4


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    spans = [(10, 14, "norm"), (11, 20, "gemm"), (12, 13, "other stream"), (30, 35, "gemm")]
    us, kernels = vllm_steps.busy_time(spans)
    assert us == 15 and kernels["gemm"] == 11


def test_a_decode_step_excludes_the_first_token(engine, measured, monkeypatch):
    monkeypatch.setattr(vllm_engine, "seconds", lambda *sizes: 0.5 + sizes[2] * engine.cost / 1e3)
    monkeypatch.setattr(vllm_engine, "kernels", lambda: ["Experts", "Linear"])
    rows = measured("vllm")
    assert rows[1]["figures"] == pytest.approx({"vLLM": 3, "Octile": 2})
    assert tables.render("vllm", rows).count("1.50x") == 2
