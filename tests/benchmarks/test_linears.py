"""The `in-model` suite on the CPU, with a simulated clock and a stand-in for DeepGEMM."""

import pytest

from benchmarks import cli
from benchmarks.report import tables
from benchmarks.settings import Settings
from octile.tune import timing
from octile.tune.timing_in_model import Feed

SETTINGS = Settings(timing.Method(rounds=1, warm_ms=0.1, timed_ms=0.1, graph_calls=1), device="cpu")


@pytest.fixture
def measured(gpu, small_suites, monkeypatch):
    """Octile's GEMM takes 100 us, DeepGEMM's 120, and the kernel before each 30."""
    write = Feed.write
    monkeypatch.setattr(Feed, "write", lambda feed, index: gpu.spend(30) or write(feed, index))

    def measure(table):
        run = {"tables": {}}
        assert cli.measure(table, SETTINGS, run, None)
        assert not any(row["failures"] for row in run["tables"][table])
        return run["tables"][table]

    return measure


def test_a_layer_is_its_gemms_without_the_kernels_between_them(measured):
    rows = measured("in-model")
    assert [row["tokens"] for row in rows] == [1, 6, 64]
    for row in rows:
        assert row["us"] == pytest.approx({"Octile": 300, "DeepGEMM": 360}, rel=0.01)
    summary = tables.render("in-model", rows).split("\n\n")[1].splitlines()[2:]
    assert [line.replace(" ", "").split("|")[1:4] for line in summary] == [
        ["1to16", "2", "1.20x"],
        ["64and256", "1", "1.20x"],
    ]


def test_each_decode_gemm_stands_beside_the_reading_of_its_weights(measured):
    rows = measured("in-model-decode")
    assert [row["problem"] for row in rows] == ["1x136x256", "1x48x128", "1x16x384"]
    expected = {"Octile": 100, "DeepGEMM": 120, "Yardstick": 70}
    assert all(row["us"] == pytest.approx(expected, rel=0.01) for row in rows)
