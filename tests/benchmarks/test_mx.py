"""The `mx` suite on the CPU, with a simulated clock and a stand-in for Humming."""

import gc
import re
import weakref

import pytest
import torch

import octile
from benchmarks import warm_up
from benchmarks.contenders import humming, pytorch
from benchmarks.contest import Settings
from benchmarks.report import tables
from benchmarks.suites import layers
from benchmarks.workloads.layers import Layer, LinearCase

HUMMING_US = {"bfloat16": 300, "per-token": 150}
LINEAR = octile.quantized_linear
CASES = [
    *(LinearCase("mxfp8", rows, 48, 256) for rows in (8, 130)),
    LinearCase("per_row", 8, 48, 256),
    LinearCase("mxfp8", 130, 48, 256, both_sides=True),
]


@pytest.fixture
def suite(gpu, in_process, monkeypatch):
    """Octile's linear layers take 80 us, or 100 on both sides; cuBLAS 400."""
    calls = []

    def taking(us, layer):
        calls.append(us)
        return lambda _: gpu.spend(us) or layer.expected.clone()

    def scaled_mm(a, b, a_scale, b_scale, out_dtype, use_fast_accum):
        assert a_scale.is_contiguous() and b_scale.is_contiguous() and b.stride(0) == 1
        return gpu.spend(120) or (a.float() @ b.float() * a_scale * b_scale).to(out_dtype)

    bfloat16 = pytorch._bfloat16
    monkeypatch.setattr(
        pytorch, "_bfloat16", lambda layer: lambda i: gpu.spend(400) or bfloat16(layer)(i)
    )
    monkeypatch.setattr(humming, "_linear", lambda mode, _, layer: taking(HUMMING_US[mode], layer))
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(
        octile, "quantized_linear", lambda *a, **k: gpu.spend(80) or LINEAR(*a, **k)
    )
    monkeypatch.setattr(layers.TABLES["mx"], "cases", CASES)
    return calls


def summaries(rows):
    assert [row["failures"] for row in rows] == [{}] * len(rows)
    lines = re.findall(r"- (.*), against.*: (.*)x in.*, (.*)x", tables.render("mx", rows))
    return {label: (float(mean), float(worst)) for label, mean, worst in lines}


def test_each_class_is_held_against_its_own_peers(suite, measured):
    expected = {
        "MXFP8": (150 / 80, 150 / 80),
        "MXFP8 on both sides and not packed": (4, 4),
        "Per-channel": (1, 1),
    }
    assert summaries(measured("mx")) == {
        name: pytest.approx(pair, rel=0.03) for name, pair in expected.items()
    }


def test_it_runs_without_humming(suite, measured):
    rows = measured("mx", peers=("vLLM",), tokens=(8,), experts=(0,))
    assert not suite and len(rows) == 2
    assert summaries(rows)["MXFP8"] == pytest.approx((5, 5), rel=0.03)


def test_without_peers_only_octile_runs(suite, measured):
    rows = measured("mx", peers=())
    assert {name for row in rows for name in row["us"]} == {"Octile", "Octile, 128x128"}


def test_warming_up_calls_only_hummings_modes(suite):
    settings = Settings(tokens=(8,), formats=("mxfp8",), device="cpu")
    assert warm_up.compile_peers([layers.TABLES["mx"]], settings)
    assert sorted(suite) == sorted(HUMMING_US.values())


def test_a_problem_is_freed_as_soon_as_it_is_measured(suite, measured, monkeypatch):
    """Operands that waited for the garbage collector would fill the GPU's memory."""
    alive, build = weakref.WeakSet(), Layer.__init__
    monkeypatch.setattr(Layer, "__init__", lambda self, sets: alive.add(self) or build(self, sets))
    gc.disable()
    try:
        assert measured("mx", peers=()) and not alive
    finally:
        gc.enable()
