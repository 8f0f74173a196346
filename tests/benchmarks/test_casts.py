"""The casts suite on the CPU: small sizes, a simulated clock and uncompiled peers."""

import pytest

from benchmarks.report import results
from benchmarks.suites import casts


@pytest.fixture(autouse=True)
def small(monkeypatch):
    cases = [casts.CastCase(cast, 128, 256) for cast in casts.CASTS]
    cases += [casts.CastCase(cast, 1, 256) for cast in casts.CASTS if cast.row_wise]
    monkeypatch.setattr(casts.TABLE, "cases", cases)
    monkeypatch.setattr(casts, "_compile", lambda cast: cast.plain)


def test_each_peer_computes_its_cast_and_bytes_count_once(measured):
    rows = measured("casts")
    assert len(rows) == len(casts.TABLE.cases)
    for row in rows:
        assert not row["failures"]
        peers = set() if "MXFP4" in row["cast"] else {"torch.compile"}
        assert set(results.cast_bandwidths(row)) == {"octile", "ceiling", *peers}
    moved = {row["cast"]: row["bytes"] / (128 * 256) for row in rows if row["rows"] == 128}
    assert moved["1x128"] == 3 + 4 / 128
    assert moved["scale_dim1"] == 4 + 2 / 32
    assert moved["MXFP4 dim1"] == 2.5 + 1 / 32
    assert moved["both, MX"] == 4 + 2 / 32
    assert [row["ceiling_bytes"] / row["rows"] for row in rows] == [256 * 3 + 8] * len(rows)


def test_a_wrong_peer_is_reported_and_not_timed(measured, monkeypatch):
    def negating(cast):
        return lambda x, *others: cast.plain(-x.float(), *others)

    monkeypatch.setattr(casts, "_compile", negating)
    first = measured("casts")[0]
    assert "wrong result" in first["failures"]["torch.compile"]
    assert set(first["us"]) == {"octile"}


def test_without_compiled_casts_only_the_ceiling_is_compiled(measured):
    rows = measured("casts", compiled_casts=False)
    assert {row["cast"] for row in rows if "torch.compile" in row["us"]} == {"1x128"}
    assert all("ceiling" in row["us"] for row in rows)
