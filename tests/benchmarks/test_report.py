import re

import pytest

from benchmarks import cli, suites
from benchmarks.report import pages, plots, results, tables


def gemm_row(m, octile, **peers):
    times = ({"Octile": octile} if octile else {}) | peers
    return {
        "problem": f"{m}x576x7168",
        "shape": {"m": m, "n": 576, "k": 7168},
        "flops": 8e9,
        "bytes": 4e6,
        "us": times,
        "variants": {},
        "failures": {} if octile else {"Octile": "wrong result"},
    }


WIN = gemm_row(1, 2.0, DeepGEMM=16.0, cuBLASLt=20.0, Yardstick=1.0)
LOSS = gemm_row(16, 20.0, DeepGEMM=16.0, CUTLASS=10.0)
FAILED = gemm_row(64, None, DeepGEMM=16.0)
CAST = {
    "cast": "mx dim1",
    "rows": 4096,
    "columns": 4096,
    "bytes": 54e6,
    "ceiling_bytes": 48e6,
    "us": {"octile": 20.0, "torch.compile": 30.0, "ceiling": 16.0},
    "failures": {},
}


def run_of(command, card="NVIDIA H100 PCIe, 114 SMs", **rows):
    versions = {"PyTorch": "2.11"}
    return {"format": 1, "command": command, "card": card, "versions": versions, "tables": rows}


def cells(text, first):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {first} "))
    return [cell.strip() for cell in line.strip("|").split("|")]


def report(folder, *runs):
    """Runs the command, and returns the files that the manual's folder then holds."""
    paths = [folder / f"run{index}.json" for index in range(len(runs))]
    for run, path in zip(runs, paths, strict=True):
        results.save(run, path)
    assert cli.main(["report", *map(str, paths), "--folder", str(folder / "results")]) == 0
    return {path.name: path.read_text() for path in (folder / "results").iterdir()}


def test_a_speedup_is_against_the_best_peer_and_never_a_yardstick():
    assert [results.speedup(row) for row in (WIN, LOSS, FAILED)] == [8, 0.5, None]
    assert results.speedup(gemm_row(1, 2.0, Yardstick=1.0)) is None


def test_losses_and_failures_are_shown():
    text = tables.render("decode", [WIN, LOSS, FAILED])
    assert cells(text, "16x576x7168")[1:] == ["20.0", "16.0", "", "10.0", "", "0.50x", "400", "200"]
    assert cells(text, "64x576x7168")[1] == "missing"
    assert "best peer (2 of 3 problems): 2.00x in the geometric mean, 0.50x at worst" in text
    assert "Octile failed on 1 of 3 rows: wrong result" in text


def test_a_cast_and_its_ceiling_each_count_their_own_bytes():
    row = cells(tables.render("casts", [CAST]), "mx dim1")
    assert row[2:] == ["20.0", "2700", "30.0", "1800", "1.50x", "0.90"]


def test_the_scan_counts_its_losses():
    points = [{"128": 10.0, "64": 5.0}, {"128": 10.0, "64": 20.0}, {"128": 10.0}]
    rows = [{"baseline": 128, "alignment": 64, "us": us} for us in points]
    assert tables.render("alignment-scan", rows) == (
        "- Where 64 is recommended (2 of 3 problems): 1.00x in the geometric mean, "
        "0.50x at worst, 2.00x at best; 1 are over 2% slower."
    )


def test_the_plot_holds_each_speedup_in_the_order_of_m():
    axes = plots.speedup_over_m([LOSS, WIN]).axes[0]
    assert list(axes.lines[0].get_ydata()) == [8, 0.5]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "16"]


def test_the_manual_describes_every_suite_and_shows_no_other_table():
    text = "".join(page.read_text() for page in pages.FOLDER.glob("*.md"))
    shown = set(re.findall(r"^## `(.*)`", text, re.MULTILINE))
    assert shown and shown <= set(suites.TABLES)
    method = (pages.FOLDER.parent / "performance.md").read_text()
    assert [name for name in suites.NAMES if f"`{name}`" not in method] == []


def test_the_last_run_of_a_table_counts_and_other_tables_stay(tmp_path):
    first, second = run_of("first", decode=[WIN], batch=[WIN]), run_of("second", decode=[LOSS])
    together = report(tmp_path, first, second, run_of("stopped", batch=[]))
    _, decode, batch = together["h100-pcie.md"].split("\n## ")
    assert "`second` on NVIDIA H100 PCIe" in decode and "0.50x" in decode and "8.00x" not in decode
    assert "`first` on NVIDIA H100 PCIe" in batch and "8.00x" in batch
    assert report(tmp_path, second) == together


def test_each_card_has_its_page_and_a_plot_needs_all_of_its_tables(tmp_path):
    dense = dict.fromkeys(("decode", "batch", "ragged", "prefill"), (WIN,))
    runs = run_of("a", "NVIDIA H200, 132 SMs", **dense), run_of("b", decode=[WIN], casts=[CAST])
    files = report(tmp_path, *runs)
    assert set(files) == {
        *("h200.md", "h200-speedup-over-m.svg"),
        *("h100-pcie.md", "h100-pcie-cast-bandwidth.svg"),
    }
    assert report(tmp_path, *runs) == files


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1, "tables": {}}'])
def test_a_bad_run_writes_nothing(tmp_path, content, capsys):
    results.save(run_of("good", decode=[WIN]), good := tmp_path / "good.json")
    (bad := tmp_path / "run.json").write_text(content)
    assert cli.main(["report", str(good), str(bad), "--folder", str(tmp_path)]) == 1
    assert "run.json is not" in capsys.readouterr().err and not list(tmp_path.glob("*.md"))
