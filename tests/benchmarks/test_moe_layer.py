"""The expert layer's suites on the CPU, with a simulated clock and stand-in peers."""

import collections
import itertools
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

import octile
from benchmarks import cli
from benchmarks.contenders.moe import deepgemm
from benchmarks.report import page, results
from benchmarks.settings import Settings
from benchmarks.suites import moe_layer, warm_up
from benchmarks.workloads.experts import Layer, LayerCase, LayerEntry, Model, check
from octile.tune import timing

MODEL = Model(16, 256, 128, 2)
SETTINGS = Settings(timing.Method(rounds=3, graph_calls=1), device="cpu")
FUSED_MOE = octile.fused_moe
PLAN = octile.MoePlan("first", "second", "cost model", "", 2, 1, True, True, 128, 4, 10**6, 1.0)


def right_result(layer):
    x, ids, weights = layer.feed.tensors
    return FUSED_MOE(x, layer.weights.gate_up, layer.weights.down, ids, weights)


@pytest.fixture
def peers(gpu, in_process, monkeypatch):
    """Octile takes 100 us. Each peer has the variants that a test puts in the result."""
    variants = collections.defaultdict(dict)

    def entries(name, case):
        return [
            LayerEntry(name, lambda layer, run=run: lambda _: run(layer), variant)
            for variant, run in variants[name].items()
        ]

    for name in results.LAYER_PEERS:
        peer = SimpleNamespace(entries=lambda case, name=name: entries(name, case))
        monkeypatch.setitem(moe_layer._CONTENDERS, name, peer)
    monkeypatch.setattr(octile, "fused_moe", lambda *a: gpu.spend(100) or FUSED_MOE(*a))
    monkeypatch.setattr(
        octile, "explain_moe", create_autospec(octile.explain_moe, return_value=PLAN)
    )
    monkeypatch.setattr(moe_layer, "_HOST_CALLS", 1)
    monkeypatch.setitem(moe_layer.CASES, "moe-layer", [LayerCase(MODEL, n) for n in (1, 16, 128)])
    return variants


def taking(gpu, us):
    return lambda layer: gpu.spend(us) or right_result(layer)


def measured():
    run = {"format": 1, "command": "", "card": "", "versions": {}, "tables": {}}
    return cli.measure("moe-layer", SETTINGS, run, None), run


def test_each_peer_gets_its_fastest_variant_and_the_page_its_figures(peers, gpu, tmp_path):
    peers["vLLM"] |= {"slow": taking(gpu, 400), "fast": taking(gpu, 150)}
    peers["Humming"]["only"] = taking(gpu, 200)
    succeeded, run = measured()
    assert succeeded and len(run["tables"]["moe-layer"]) == 3
    for row in run["tables"]["moe-layer"]:
        assert row["us"] == pytest.approx({"Octile": 100, "vLLM": 150, "Humming": 200}, rel=0.01)
        assert row["variants"] == {"vLLM": "fast", "Humming": "only"}
        assert (row["launches"], row["workspace_bytes"]) == (4, 10**6) and row["host_us"] > 0
    assert page.pages_for([run]) == [page.PAGES[2]]
    (copy := tmp_path / "page.md").write_text(page.PAGES[2].read_text())
    page.write_report([run], copy)
    lines = [" ".join(line.split()) for line in copy.read_text().splitlines()]
    assert any(line.startswith("| 16 and 128 | 2 | 1.50x | 1.50x |") for line in lines)


def test_a_peer_that_fails_costs_only_its_own_time(peers, gpu, capsys):
    peers["vLLM"]["raises"] = lambda layer: __import__("no_such_module")
    peers["Humming"]["dies"] = lambda layer: sys.exit()
    peers["DeepGEMM"] |= {"wrong": lambda layer: -right_result(layer), "right": taking(gpu, 120)}
    succeeded, run = measured()
    rows = run["tables"]["moe-layer"]
    assert succeeded and [set(row["us"]) for row in rows] == [{"Octile", "DeepGEMM"}] * 3
    assert [row["failures"]["Humming (dies)"] for row in rows] == [
        *["its process died"] * 2,
        "left out after 2 stalls or faults",
    ]
    assert rows[0]["failures"]["DeepGEMM (wrong)"] == "wrong result: relative error 2"
    assert capsys.readouterr().err.count("ModuleNotFoundError") == 1


def test_a_wrong_result_of_ours_fails_the_run(peers, monkeypatch):
    monkeypatch.setattr(octile, "fused_moe", lambda x, *rest: x.clone())
    succeeded, run = measured()
    assert not succeeded and run["tables"]["moe-layer"][0]["us"] == {}


def test_warming_up_calls_each_variant_of_the_chosen_problems(peers, monkeypatch):
    calls = []
    peers["vLLM"]["a"] = peers["DeepGEMM"]["b"] = lambda layer: calls.append(layer.case.tokens)
    monkeypatch.setattr(warm_up, "_workers", lambda: 2)
    settings = Settings(tokens=(1, 128), experts=(16,), device="cpu")
    assert warm_up.compile_layer_peers(["moe-layer", "decode"], settings)
    assert sorted(calls) == [1, 1, 128, 128]
    peers["Humming"]["dies"] = lambda layer: sys.exit()
    assert not warm_up.compile_layer_peers(["moe-layer"], settings)


@pytest.mark.parametrize("fault", ["slot", "nan"])
def test_the_check_sees_one_wrong_token(fault, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    layer = Layer(LayerCase(Model(16, 256, 128, 8), 40), "cpu")
    check(right_result(layer), expected := layer.reference())
    layer.routing_weights[17, 3] = 0 if fault == "slot" else torch.nan
    with pytest.raises(ArithmeticError, match="wrong result"):
        check(right_result(layer), expected)


def test_one_token_meets_new_experts_in_each_call(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 12 * MODEL.expert_bytes)
    layer = Layer(LayerCase(MODEL, 1), "cpu")
    read = layer.feed.before(lambda _: layer.expert_ids.flatten().tolist())
    used = list(itertools.chain(*map(read, range(layer.feed.sets))))
    assert len(set(used)) == len(used) > 12


def test_skewed_routing_is_uneven_and_repeats_no_expert_in_a_token(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    for skewed in (False, True):
        ids = Layer(LayerCase(MODEL, 2048, skewed), "cpu").expert_ids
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
    monkeypatch.setattr(deepgemm.deepgemm, "library", lambda: library)
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    layer = Layer(LayerCase(Model(16, 384, 256, 3), 37), "cuda")
    check(deepgemm.entries(layer.case)[variant].prepare(layer)(0), layer.reference())
