"""The `in-model` suite on the CPU, with a simulated clock and a stand-in for DeepGEMM."""

import pytest

from benchmarks import contest
from benchmarks.report import tables
from octile.tune.timing import Replay
from octile.tune.timing_in_model import Feed


@pytest.fixture(autouse=True)
def slow_feed(gpu, small_suites, monkeypatch):
    """Octile's GEMM takes 100 us, DeepGEMM's 120, and the kernel before each 30."""
    write = Feed.write
    monkeypatch.setattr(Feed, "write", lambda feed, index: gpu.spend(30) or write(feed, index))


def test_a_layer_is_its_gemms_without_the_kernels_between_them(measured):
    rows = measured("in-model")
    assert [row["tokens"] for row in rows] == [1, 6, 64]
    for row in rows:
        assert row["us"] == pytest.approx({"Octile": 300, "DeepGEMM": 360}, rel=0.01)
    assert tables.render("in-model", rows).splitlines()[-2:] == [
        "- 1 to 16 tokens (2 problems): 1.20x in the geometric mean, 1.20x at worst.",
        "- 64 and 256 tokens (1 problem): 1.20x in the geometric mean, 1.20x at worst.",
    ]


def test_what_is_subtracted_takes_turns_with_the_contenders(measured, monkeypatch):
    """Here every launch becomes slower once the contenders' samples have begun."""
    sample, shortlist, extra = Replay.sample, contest.shortlist, []
    monkeypatch.setattr(Replay, "sample", lambda *arguments: sample(*arguments) + sum(extra))
    monkeypatch.setattr(contest, "shortlist", lambda times: extra.append(20) or shortlist(times))
    row = measured("in-model-decode", peers=())[0]
    assert (row["us"]["Octile"], row["feed_us"]) == pytest.approx((100, 50), abs=2)


def test_each_decode_gemm_stands_beside_the_reading_of_its_weights(measured):
    rows = measured("in-model-decode")
    assert [row["problem"] for row in rows] == ["1x136x256", "1x48x128", "1x16x384"]
    expected = {"Octile": 100, "DeepGEMM": 120, "Yardstick": 70}
    assert all(row["us"] == pytest.approx(expected, rel=0.01) for row in rows)


@pytest.mark.parametrize("name", ["in-model", "in-model-decode", "decode"])
def test_without_peers_only_octile_runs(name, measured):
    for row in measured(name, peers=()):
        assert row["us"] and all(contender.startswith("Octile") for contender in row["us"])
