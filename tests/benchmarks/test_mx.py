"""The `mx` suite on the CPU, with a simulated clock and a stand-in for Humming."""

import pytest
import torch

import octile
from benchmarks import cli
from benchmarks.contenders.formats import humming, pytorch
from benchmarks.report import page, tables
from benchmarks.settings import Settings
from benchmarks.suites import mx, warm_up
from benchmarks.workloads import weights
from benchmarks.workloads.experts import LayerCase, Model
from benchmarks.workloads.linear import LinearCase
from octile.tune import timing

METHOD = timing.Method(rounds=1, warm_ms=0.1, timed_ms=0.1, graph_calls=1)
HUMMING_US = {"bfloat16": 300, "per-128": 200, "per-token": 150}
FUSED_MOE = octile.fused_moe
CASES = [
    *(LinearCase(name, rows, 48, 256) for name in ("MXFP4", "MXFP8") for rows in (8, 130)),
    LinearCase("per-channel", 8, 48, 256),
    LinearCase("MXFP8", 130, 48, 256, both_sides=True),
    LayerCase(Model(4, 256, 128, 2), 3, mxfp4=True),
]


@pytest.fixture
def suite(gpu, in_process, monkeypatch):
    """Octile's linear layers take 80 us, or 100 on both sides; its experts 100; cuBLAS 400."""
    calls = []

    def taking(us, layer):
        calls.append(us)
        result = layer.reference()
        return lambda _: gpu.spend(us) or result.clone()

    def scaled_mm(a, b, a_scale, b_scale, out_dtype, use_fast_accum):
        assert a_scale.is_contiguous() and b_scale.is_contiguous() and b.stride(0) == 1
        return gpu.spend(120) or (a.float() @ b.float() * a_scale * b_scale).to(out_dtype)

    bfloat16 = pytorch._bfloat16
    monkeypatch.setattr(
        pytorch, "_bfloat16", lambda layer: lambda i: gpu.spend(400) or bfloat16(layer)(i)
    )
    monkeypatch.setattr(humming, "_call", lambda mode, _, layer: taking(HUMMING_US[mode], layer))
    monkeypatch.setattr(mx, "layer_call", lambda mode, _, layer: taking(HUMMING_US[mode], layer))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(octile, "fused_moe", lambda *a: gpu.spend(100) or FUSED_MOE(*a))
    monkeypatch.setattr(mx, "CASES", CASES)
    return calls


def measured(**settings):
    run = {"format": 1, "command": "", "card": "", "versions": {}, "tables": {}}
    assert cli.measure("mx", Settings(METHOD, device="cpu", **settings), run, None)
    assert [row["failures"] for row in run["tables"]["mx"]] == [{}] * len(run["tables"]["mx"])
    lines = tables.render("mx", run["tables"]["mx"]).split("\n\n")[1].splitlines()[2:]
    cells = [[cell.strip() for cell in line.split("|")] for line in lines]
    return run, {line[1]: (float(line[4][:-1]), float(line[5][:-1])) for line in cells}


def test_each_class_is_held_against_its_own_peers(suite):
    run, classes = measured()
    expected = {
        "MXFP4, up to 128 tokens": ((150 / 80 * 1.5) ** 0.5, 1.5),
        "MXFP4, 4,096 tokens": (2.5, 2.5),
        "MXFP8": (150 / 80, 150 / 80),
        "MXFP8 on both sides, not packed": (4, 4),
        "Per-channel": (1, 1),
    }
    assert classes == {name: pytest.approx(pair, rel=0.03) for name, pair in expected.items()}
    assert [each.name for each in page.pages_for([run])] == ["mx-performance.md"]


def test_it_runs_without_humming(suite):
    run, classes = measured(layer_peers=(), tokens=(8,), experts=(0,))
    assert not suite and len(run["tables"]["mx"]) == 3
    assert classes["MXFP8"] == pytest.approx((5, 5), rel=0.03)


def test_warming_up_calls_only_hummings_modes(suite, monkeypatch):
    monkeypatch.setattr(warm_up, "_workers", lambda: 1)
    assert warm_up.compile_layer_peers(["mx"], Settings(tokens=(3,), device="cpu"))
    assert sorted(suite) == sorted(HUMMING_US.values())


def test_every_expert_has_its_own_weights():
    values = octile.dequantize(weights.random_experts("MXFP4", 3, 16, 64, "cpu"))
    assert values.shape == (3, 16, 64) and len(values.flatten(1).unique(dim=0)) == 3
