"""The casts suite on the CPU: small sizes, a simulated clock and uncompiled peers."""

import pytest

from benchmarks.report import results
from benchmarks.suites import casts
from octile.tune import timing


@pytest.fixture
def rows(gpu, monkeypatch):
    def run(compile_cast, **options):
        monkeypatch.setattr(casts, "LARGE_SIZES", ((128, 256),))
        monkeypatch.setattr(casts, "SIZES", ((128, 256), (1, 256)))
        monkeypatch.setattr(casts, "_compile", compile_cast)
        return list(casts.run(timing.QUICK, device="cpu", **options))

    return run


def test_each_peer_computes_its_cast_and_bytes_count_once(rows):
    measured = rows(lambda cast: cast.plain)
    assert len(measured) == len(casts.CASTS) + sum(cast.row_wise for cast in casts.CASTS)
    for row in measured:
        assert not row["failures"]
        peers = set() if "MXFP4" in row["cast"] else {"torch.compile"}
        assert set(results.cast_bandwidths(row)) == {"octile", "ceiling", *peers}
    moved = {row["cast"]: row["bytes"] / (128 * 256) for row in measured if row["rows"] == 128}
    assert moved["1x128"] == 3 + 4 / 128
    assert moved["scale_dim1"] == 4 + 2 / 32
    assert moved["MXFP4 dim1"] == 2.5 + 1 / 32
    assert moved["both, MX"] == 4 + 2 / 32


def test_chosen_casts_run_beside_the_ceiling(rows):
    measured = rows(lambda cast: cast.plain, names=["MXFP4 dim1"])
    assert [row["cast"] for row in measured] == ["1x128", "MXFP4 dim1"]


def test_a_wrong_peer_is_reported_and_not_timed(rows):
    first = rows(lambda cast: lambda *inputs: cast.plain(-inputs[0].float(), *inputs[1:]))[0]
    assert "wrong result" in first["failures"]["torch.compile"]
    assert set(first["us"]) == {"octile"}


def test_without_peers_only_the_ceiling_is_compiled(rows):
    measured = rows(lambda cast: cast.plain, peers=False)
    assert {row["cast"] for row in measured if "torch.compile" in row["us"]} == {"1x128"}
    assert all("ceiling" in row["us"] for row in measured)
