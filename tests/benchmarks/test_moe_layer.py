"""The expert layer's suites on the CPU, with a simulated clock and stand-in peers."""

import collections
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

import octile
from benchmarks import warm_up
from benchmarks.contenders import deepgemm, deepgemm_experts, humming, ours, vllm_experts
from benchmarks.contest import Entry, Settings
from benchmarks.report import tables
from benchmarks.suites import layers
from benchmarks.workloads import layers as workloads
from benchmarks.workloads.layers import ExpertsCase, Model
from octile.tune import timing

MODEL = Model(16, 256, 128, 2)
TABLE = layers.TABLES["moe-layer"]
FUSED_MOE = octile.fused_moe
PLAN = octile.MoePlan("first", "second", "cost model", "", 2, 1, True, True, 128, 4, 10**6, 1.0)


def right_result(layer):
    x, ids, weights = layer.feed.tensors
    return FUSED_MOE(x, layer.weights.gate_up, layer.weights.down, ids, weights)


@pytest.fixture
def peers(gpu, in_process, monkeypatch):
    """Octile takes 100 us. Each peer has the variants that a test puts in the result."""
    variants = collections.defaultdict(dict)

    def entries(name):
        return [
            Entry(name, lambda layer, run=run: lambda _: run(layer), variant)
            for variant, run in variants[name].items()
        ]

    monkeypatch.setattr(vllm_experts, "entries", lambda: entries("vLLM"))
    monkeypatch.setattr(humming, "expert_entries", lambda case: entries("Humming"))
    monkeypatch.setattr(deepgemm_experts, "entries", lambda case: entries("DeepGEMM"))
    monkeypatch.setattr(octile, "fused_moe", lambda *a, **k: gpu.spend(100) or FUSED_MOE(*a, **k))
    monkeypatch.setattr(
        octile, "explain_moe", create_autospec(octile.explain_moe, return_value=PLAN)
    )
    monkeypatch.setattr(workloads, "_HOST_CALLS", 1)
    monkeypatch.setattr(workloads, "_HOST_BURSTS", 1)
    monkeypatch.setattr(TABLE, "cases", [ExpertsCase(MODEL, n) for n in (1, 16, 128)])
    return variants


def taking(gpu, us):
    return lambda layer: gpu.spend(us) or right_result(layer)


def test_each_peer_gets_its_fastest_variant(peers, gpu, measured):
    peers["vLLM"] |= {"slow": taking(gpu, 400), "fast": taking(gpu, 150)}
    peers["Humming"]["only"] = taking(gpu, 200)
    rows = measured("moe-layer")
    assert len(rows) == 3
    for row in rows:
        assert row["us"] == pytest.approx({"Octile": 100, "vLLM": 150, "Humming": 200}, rel=0.01)
        assert row["variants"] == {"vLLM": "fast", "Humming": "only"}
        assert (row["launches"], row["workspace_bytes"]) == (4, 10**6) and row["host_us"] > 0
    assert "- 16 and 128 tokens (2 problems): 1.50x in the" in tables.render("moe-layer", rows)


def test_a_peer_that_fails_costs_only_its_own_time(peers, gpu, measured, capsys):
    peers["vLLM"]["raises"] = lambda layer: __import__("no_such_module")
    peers["Humming"]["dies"] = lambda layer: sys.exit()
    peers["DeepGEMM"] |= {"wrong": lambda layer: -right_result(layer), "right": taking(gpu, 120)}
    rows = measured("moe-layer")
    assert [set(row["us"]) for row in rows] == [{"Octile", "DeepGEMM"}] * 3
    assert [row["failures"]["Humming (dies)"] for row in rows] == [
        *["its process died"] * 2,
        "left out after 2 stalls or faults",
    ]
    assert rows[0]["failures"]["DeepGEMM (wrong)"] == "wrong result: relative error 2"
    assert capsys.readouterr().err.count("ModuleNotFoundError") == 1


def test_a_wrong_result_of_ours_fails_the_run(peers, measured, monkeypatch):
    monkeypatch.setattr(octile, "fused_moe", lambda x, *rest, **settings: x.clone())
    assert measured("moe-layer", succeeds=False)[0]["us"] == {}


def test_warming_up_calls_each_variant_of_the_chosen_problems(peers):
    calls = []

    def counted(layer):
        calls.append(layer.case.tokens)
        return right_result(layer)

    peers["vLLM"]["a"] = peers["DeepGEMM"]["b"] = counted
    settings = Settings(tokens=(1, 128), experts=(16,), device="cpu")
    assert warm_up.compile_peers([TABLE], settings)
    assert sorted(calls) == [1, 1, 128, 128]
    peers["Humming"]["dies"] = lambda layer: sys.exit()
    assert not warm_up.compile_peers([TABLE], settings)


def test_only_the_chosen_peers_run(peers, gpu, measured):
    peers["vLLM"]["a"] = peers["Humming"]["b"] = taking(gpu, 150)
    (row,) = measured("moe-layer", peers=("Humming",), tokens=(1,))
    assert set(row["us"]) == {"Octile", "Humming"}


@pytest.mark.parametrize("fault", ["slot", "nan"])
def test_the_check_sees_one_wrong_token(fault, gpu):
    layer = workloads.Experts(ExpertsCase(Model(16, 256, 128, 8), 40), "cpu")
    layer.checked_call(ours.EXPERTS)
    layer.routing_weights[17, 3] = 0 if fault == "slot" else torch.nan
    with pytest.raises(ArithmeticError, match="wrong result"):
        layer.checked_call(ours.EXPERTS)


def test_one_token_meets_new_experts_in_each_call(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 13 * 3 * MODEL.hidden * MODEL.inner)
    layer = workloads.Experts(ExpertsCase(MODEL, 1), "cpu")
    read = layer.feed.before(lambda _: layer.expert_ids.flatten().tolist())
    used = list(itertools.chain(*map(read, range(layer.feed.sets))))
    assert len(set(used)) == len(used) > 12


def test_skewed_routing_is_uneven_and_repeats_no_expert_in_a_token(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    for skewed in (False, True):
        ids = workloads.Experts(ExpertsCase(MODEL, 2048, skewed), "cpu").expert_ids
        counts = ids.flatten().bincount()
        assert (counts.max() > 8 * counts.min()) == skewed and (ids[:, 0] != ids[:, 1]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [0, 1], ids=["psum", "masked"])
def test_the_casts_around_deepgemm_give_the_layer(variant, monkeypatch):
    """With Octile's grouped GEMM in its place."""
    pytest.importorskip("triton")

    def psum(a, b, out, ends, **hints):
        octile.grouped_gemm(a, b, octile.Offsets(ends, 32), out=out)

    def masked(a, b, out, counts, expected_m, **hints):
        octile.grouped_gemm(a, b, octile.Masked(counts), out=out)

    library = SimpleNamespace(
        set_mk_alignment_for_contiguous_layout=lambda alignment: None,
        m_grouped_fp8_gemm_nt_contiguous=psum,
        m_grouped_fp8_fp4_gemm_nt_masked=masked,
    )
    monkeypatch.setattr(deepgemm, "library", lambda: library)
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    layer = workloads.Experts(ExpertsCase(Model(16, 384, 256, 3), 37), "cuda")
    assert layer.checked_call(deepgemm_experts.entries(layer.case)[variant])
