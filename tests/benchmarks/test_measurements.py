import sys

import pytest
import torch

import octile
from benchmarks import cli, suites
from benchmarks.contenders import ours
from benchmarks.contest import DeviceLostError, Entry, hold, shortlist
from benchmarks.report import results
from benchmarks.settings import Settings
from benchmarks.suites import warm_up
from benchmarks.suites.cases import CASES
from octile.tune import timing
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

SHORT = timing.Method(rounds=3, graph_calls=1)
SETTINGS = Settings(SHORT, layouts=True, device="cpu")
TESTED_ELSEWHERE = {"casts", "alignment-survey", "moe-layer", "moe-layer-others", "mx"}


def measured(table):
    return list(suites.MEASUREMENTS[table](SETTINGS))


def rounded_times(row):
    return {name: round(us, -1) for name, us in row["us"].items()}


@pytest.mark.parametrize("table", sorted(set(suites.MEASUREMENTS) - TESTED_ELSEWHERE))
def test_every_contender_passes_its_check(table, gpu, small_suites, tmp_path, capsys):
    path = tmp_path / "run.json"
    assert cli.measure(table, SETTINGS, {"format": results.FORMAT, "tables": {}}, path)
    rows = results.load(path)["tables"][table]
    assert rows and [row["failures"] for row in rows] == [{}] * len(rows)
    assert capsys.readouterr().out.count("\n|") >= len(rows) + 2


def test_decode_reports_constant_b_apart(gpu, small_suites):
    row = measured("decode")[0]
    times = {"Octile": 100, results.CONSTANT_B: 80, "DeepGEMM": 120, "CUTLASS": 160}
    assert rounded_times(row) == times | {"cuBLASLt": 200}
    assert results.speedup(row) == pytest.approx(1.2, rel=0.01)
    assert row["kernel"] == "tuned_a"


def test_deepgemm_gets_its_best_layout(gpu, small_suites):
    assert measured("moe-decode")[0]["variants"] == {"DeepGEMM": "indices 32"}
    assert measured("moe-batch")[0]["variants"] == {"DeepGEMM": "masked"}


def test_a_missing_peer_is_shown_as_missing(gpu, small_suites, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert cli.measure("prefill", SETTINGS, {"tables": {}}, None)
    printed = capsys.readouterr().out
    assert "| missing" in printed and "DeepGEMM has no time on 2 of 2 rows" in printed
    assert "Against the best peer: 1.59x" in printed


def test_a_wrong_result_gets_no_time_and_fails_the_run(gpu, small_suites, monkeypatch):
    monkeypatch.setattr(octile, "gemm", lambda a, b, out, **keywords: out.zero_())
    run = {"tables": {}}
    assert not cli.measure("row-major", SETTINGS, run, None)
    for row in run["tables"]["row-major"]:
        assert rounded_times(row) == {"DeepGEMM": 120}
        assert row["failures"] == {"Octile": "wrong result: relative error 1"}


def test_a_fault_on_the_device_names_the_contender(gpu, monkeypatch):
    def fault(*arguments):
        raise RuntimeError("illegal address")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    problem = Problem(Shape(4, 16, 16), device="cpu")
    with pytest.raises(DeviceLostError, match="DeepGEMM left the GPU unusable: illegal address"):
        hold(problem, [ours.entry(), Entry("DeepGEMM", fault)], SHORT)


def test_only_possible_winners_get_every_round():
    names = [("A", "x"), ("A", "y"), ("A", "z"), ("B", "x"), ("B", "y")]
    ax, ay, az, bx, by = (Entry(name, None, variant) for name, variant in names)
    assert shortlist({ax: 105, ay: 100, az: 120, bx: 300, by: 111}) == ([ay, ax], [by])
    assert shortlist({}) == ([], [])


def test_the_scan_times_only_what_differs_from_the_baseline(gpu, small_suites):
    points = [(r["alignment"], r["psum"], sorted(r["us"])) for r in measured("alignment-scan")]
    timed = ["128", "16"]
    assert points == [(16, False, timed), (16, True, timed), (128, False, []), (128, True, [])]


def test_warming_up_checks_the_result(gpu, small_suites):
    assert warm_up.call_once((CASES["moe-decode"][0], 1), "cpu") == {}
    sys.modules["deep_gemm"].m_grouped_fp8_fp4_gemm_nt_masked = lambda *a, **k: None
    (message,) = warm_up.call_once((CASES["moe-decode"][0], 0), "cpu").values()
    assert message == "wrong result: relative error inf"


def test_suites_expand_to_each_table_once():
    expected = ["wgrad", "wgrad-grouped", "decode"]
    assert suites.tables_of(["wgrad", "decode", "wgrad-grouped"]) == expected
    assert set(suites.tables_of(["all", "alignment-survey"])) == set(suites.MEASUREMENTS)


def test_a_whole_run_records_how_to_repeat_it(gpu, small_suites, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cli.environment, "card", lambda: "A card")
    monkeypatch.setattr(cli, "Settings", lambda *fields: Settings(*fields, device="cpu"))
    path = tmp_path / "run.json"
    assert cli.main(["agreement", "--json", str(path), "--rounds", "2"]) == 0
    run = results.load(path)
    assert run["command"] == "python -m benchmarks agreement --rounds 2"
    assert (run["card"], run["method"]["rounds"]) == ("A card", 2)
    assert run["versions"]["PyTorch"] == torch.__version__


def test_json_never_overwrites_another_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("[]")
    with pytest.raises(SystemExit):
        cli.main(["decode", "--json", str(path)])
    assert "not an earlier run" in capsys.readouterr().err and path.read_text() == "[]"
