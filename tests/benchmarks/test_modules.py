"""The suites of modules and training on the CPU, with a simulated clock and nothing compiled."""

import sys

import pytest
import torch

import octile
from benchmarks.contenders import plain
from benchmarks.report import tables
from benchmarks.suites import cliffs, host, modules

TORCHAO = "torchao.prototype.blockwise_fp8_training.linear"


@pytest.fixture(autouse=True)
def small(gpu, monkeypatch):
    monkeypatch.setattr(modules, "QWEN3_8B", [(1024, 512), (512, 1024)])
    monkeypatch.setattr(modules, "INFERENCE_TOKENS", (1, 16))
    monkeypatch.setattr(modules, "TRAINING_SIZE", (128, 128, 256))
    monkeypatch.setattr(modules, "EXPERT_SIZE", (64, 2, 2, 128, 128))
    monkeypatch.setattr(modules, "NORM_WEIGHTS", [(128, 256)])
    monkeypatch.setattr(modules, "_compile", lambda function: function)
    monkeypatch.setitem(sys.modules, TORCHAO, None)


def test_inference_times_every_layer_and_weighs_them(measured, gpu, monkeypatch):
    for layer, us in ((torch.nn.Linear, 160), (octile.nn.Linear, 80)):
        monkeypatch.setattr(layer, "forward", gpu.taking(us, layer.forward))
    rows = measured("inference")
    assert [row["problem"] for row in rows] == ["M = 1", "M = 16"]
    for row in rows:
        assert row["us"] == pytest.approx({"bfloat16": 2 * 160, "Octile": 2 * 80}, rel=0.02)
        assert list(row["figures"].values()) == pytest.approx([2.1, 1.05], rel=0.01)


def test_training_shows_a_missing_peer(measured, gpu, monkeypatch):
    monkeypatch.setattr(octile, "linear", gpu.taking(1000, octile.linear))
    (row,) = measured("training")
    assert row["us"]["Octile"] >= 1000 and list(row["failures"]) == ["torchao"]
    assert "| missing" in tables.render("training", [row])


def test_a_wrong_result_is_not_timed(measured, monkeypatch):
    linear = octile.linear
    monkeypatch.setattr(octile, "linear", lambda x, weight: 1.1 * linear(x, weight))
    (row,) = measured("training", succeeds=False)
    assert "Octile" not in row["us"] and "wrong result" in row["failures"]["Octile"]


def test_both_expert_layers_agree_on_every_gradient(measured, monkeypatch):
    monkeypatch.setattr(modules, "peak_bytes", lambda step: 5e6)
    (row,) = measured("expert-training")
    assert set(row["us"]) == {"bfloat16", "Octile"} and not row["failures"]
    assert row["figures"] == {"bfloat16, peak MB": 5, "Octile, peak MB": 5}


def test_large_experts_get_a_rate(measured, gpu, monkeypatch):
    monkeypatch.setattr(modules, "LARGE_EXPERT_SIZES", [(64, 2, 2, 128, 128)])
    monkeypatch.setattr(octile, "trainable_moe", gpu.taking(1000, octile.trainable_moe))
    (row,) = measured("large-expert-training")
    assert row["figures"]["TFLOPS"] * row["us"]["Octile"] == pytest.approx(18 * 128**3 / 1e6)


def test_eager_training_has_every_format(measured, monkeypatch):
    monkeypatch.setattr(host, "TRAINING_SHAPES", [host.Shape(4, 16, 32)])
    monkeypatch.setattr(host, "_BURST_STEPS", 1)
    rows = measured("eager-training")
    assert [row["problem"].split(", ")[1] for row in rows] == ["trainable", *host.FORMATS]
    assert all(set(row["us"]) == {"bfloat16", "Octile"} for row in rows)


@pytest.mark.parametrize("name", cliffs.CASES)
def test_both_calls_of_a_cliff_run_on_ragged_sizes(name):
    case = cliffs.CASES[name]
    operands = case.operands(lambda *size: torch.randn(size).bfloat16(), 9, 256 - case.multiple)
    for function, arguments in zip((case.ours, case.pytorch), operands, strict=True):
        assert cliffs.call_once(function, arguments, case.trains) is not None


@pytest.mark.parametrize("table", ["cliffs", "compiled-cliffs"])
def test_a_cliff_shows_beside_the_round_size(measured, gpu, monkeypatch, table):
    def operands(random, rows, columns):
        return [300 if rows % 2 else 100], [600]

    def take(us):
        return gpu.taking(us, list)()

    monkeypatch.setattr(cliffs, "CASES", {"call": cliffs.Case(take, take, operands)})
    monkeypatch.setattr(cliffs, "SIZES", {(16, 32): (15,)})
    monkeypatch.setattr(torch, "compile", lambda function, **settings: function)
    rows = measured(table)
    assert [row["problem"] for row in rows] == ["call: 15x32", "call: 16x31"]
    assert rows[0]["us"] == pytest.approx({"Octile": 300, "Round": 100, "PyTorch": 600}, rel=0.02)
    assert "Over the round size" in tables.render(table, rows)


def test_the_hosts_cliffs_are_those_of_the_smallest_size(measured, monkeypatch):
    monkeypatch.setattr(cliffs, "CASES", {"quantize": cliffs.CASES["quantize"]})
    monkeypatch.setattr(cliffs, "SIZES", {(16, 32): (15,), (64, 64): (63,)})
    rows = measured("host-cliffs")
    assert [row["problem"] for row in rows] == ["quantize: 15x32", "quantize: 16x31"]
    assert all(set(row["us"]) == {"Octile", "Round", "PyTorch"} for row in rows)


def test_the_norm_is_timed_with_its_gemm_once_both_contenders_agree(measured, gpu, monkeypatch):
    slow = gpu.taking(40, plain.rms_norm)
    monkeypatch.setattr(plain, "rms_norm", slow)
    for row in measured("norm"):
        assert row["us"] == pytest.approx({"torch.compile": 120, "Octile": 80}, rel=0.02)
    monkeypatch.setattr(plain, "rms_norm", lambda x, weight: slow(x, 2 * weight))
    assert "wrong result" in measured("norm", succeeds=False)[0]["failures"]["Octile"]
