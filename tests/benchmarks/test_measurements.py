import os
import pickle
import re
import sys
from functools import partialmethod

import pytest
import torch

import octile
from benchmarks import cli, measure, suites, warm_up
from benchmarks.contenders import ours
from benchmarks.contest import DeviceLostError, Entry, Settings, hold, shortlist
from benchmarks.report import results
from benchmarks.suites import gemms
from benchmarks.suites.table import Table
from benchmarks.workloads.gemm import GemmCase
from octile.tune import timing
from octile_gen.shapes import Shape

GEMM_TABLES = [*gemms.TABLES, "alignment-scan", "held-out", "agreement", "host", "host-linear"]


def rounded_times(row):
    return {name: round(us, -1) for name, us in row["us"].items()}


@pytest.mark.parametrize("name", GEMM_TABLES)
def test_every_contender_passes_its_check(name, measured, small_suites, capsys):
    rows = measured(name, layouts=True)
    assert rows and [row["failures"] for row in rows] == [{}] * len(rows)
    assert capsys.readouterr().out.count("\n|") >= len(rows) + 2


def test_decode_reports_constant_b_apart(measured, small_suites):
    row = measured("decode")[0]
    times = {"Octile": 100, results.CONSTANT_B: 80, "DeepGEMM": 120, "CUTLASS": 160}
    assert rounded_times(row) == times | {"cuBLASLt": 200}
    assert results.speedup(row) == pytest.approx(1.2, rel=0.01)
    assert row["kernel"] == "tuned_a"


def test_deepgemm_gets_its_best_layout(measured, small_suites):
    assert measured("moe-decode")[0]["variants"] == {"DeepGEMM": "indices 32"}
    assert measured("moe-batch")[0]["variants"] == {"DeepGEMM": "masked"}


def test_a_missing_peer_is_shown_as_missing(measured, small_suites, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    measured("prefill")
    printed = capsys.readouterr().out
    assert "| missing" in printed and "DeepGEMM failed on 2 of 2 rows" in printed
    assert re.search(r"Against the best peer \(2 problems\): 1.(59|60)x", printed)


def test_a_wrong_result_gets_no_time_and_fails_the_run(measured, small_suites, monkeypatch):
    monkeypatch.setattr(octile, "gemm", lambda a, b, out, **keywords: out.zero_())
    for row in measured("row-major", succeeds=False):
        assert rounded_times(row) == {"DeepGEMM": 120}
        assert row["failures"] == {"Octile": "wrong result: relative error 1"}


def test_a_fault_on_the_device_names_the_contender(gpu, monkeypatch):
    def fault(*arguments):
        raise RuntimeError("illegal address")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    workload = GemmCase(Shape(4, 16, 16)).workload("cpu")
    with pytest.raises(DeviceLostError, match="DeepGEMM left the GPU unusable: illegal address"):
        hold(workload, [ours.entry(), Entry("DeepGEMM", fault)], timing.QUICK)


def test_only_possible_winners_get_every_round():
    names = [("A", "x"), ("A", "y"), ("A", "z"), ("B", "x"), ("B", "y")]
    ax, ay, az, bx, by = (Entry(name, None, variant) for name, variant in names)
    assert shortlist({ax: 105, ay: 100, az: 120, bx: 300, by: 111}) == ([ay, ax], [by])
    assert shortlist({}) == ([], [])


def test_the_scan_times_only_what_differs_from_the_baseline(measured, small_suites):
    rows = measured("alignment-scan")
    assert [(row["alignment"], row["layout"], sorted(row["us"])) for row in rows] == [
        (16, "indices", ["128", "16"]),
        (16, "psum", ["128", "16"]),
        (128, "indices", []),
        (128, "psum", []),
    ]


def test_warming_up_checks_the_result(small_suites, in_process, capsys):
    tables, settings = [gemms.TABLES["moe-decode"]], Settings(device="cpu")
    assert warm_up.compile_peers(tables, settings)
    assert "10 of 10 calls" in capsys.readouterr().out
    sys.modules["deep_gemm"].m_grouped_fp8_fp4_gemm_nt_masked = lambda *a, **k: None
    assert not warm_up.compile_peers(tables, settings)
    assert "wrong result: relative error inf" in capsys.readouterr().err


@pytest.mark.parametrize("own", [None, "my-kernels"])
def test_all_processes_keep_deepgemms_kernels_in_one_folder(own, monkeypatch):
    monkeypatch.setattr(os, "environ", {"DG_JIT_CACHE_DIR": own} if own else {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    seen = []
    monkeypatch.setattr(warm_up, "compile_peers", lambda *_: seen.append(dict(os.environ)))
    cli.main(["decode", "--warm-up"])
    assert seen[0]["DG_JIT_CACHE_DIR"].endswith(own or ".deep_gemm")


def test_tables_can_be_sent_to_a_worker():
    for table in suites.TABLES.values():
        if isinstance(table, Table):
            copy = pickle.loads(pickle.dumps(table))
            assert list(map(str, copy.cases)) == list(map(str, table.cases))


def test_suites_expand_to_each_table_once():
    expected = ["wgrad", "wgrad-grouped", "decode"]
    assert suites.tables_of(["wgrad", "decode", "wgrad-grouped"]) == expected
    assert set(suites.tables_of(suites.NAMES)) == set(suites.TABLES)


def test_a_whole_run_records_how_to_repeat_it(gpu, small_suites, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(measure, "_card", lambda: "A card")
    monkeypatch.setattr(
        measure.Settings, "__init__", partialmethod(Settings.__init__, device="cpu")
    )
    path = tmp_path / "run.json"
    assert cli.main(["agreement", "wgrad", "--json", str(path), "--rounds", "2"]) == 0
    run = results.load(path)
    assert run["command"] == "python -m benchmarks agreement wgrad --rounds 2"
    assert [*run["tables"]] == ["agreement", "wgrad", "wgrad-grouped"]
    assert (run["card"], run["method"]["rounds"]) == ("A card", 2)
    assert run["versions"]["PyTorch"] == torch.__version__


def test_json_never_overwrites_another_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("[]")
    assert cli.main(["decode", "--json", str(path)]) == 1
    assert "not an earlier run" in capsys.readouterr().err and path.read_text() == "[]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("decode prefil", "prefil is none of"),
        ("decode --rounds 0", "--rounds: must be a whole number of at least 1"),
        ("mx --tokens 3", "match no problem"),
    ],
)
def test_bad_arguments_are_named(line, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(cli.main(line.split()))
    assert message in capsys.readouterr().err
