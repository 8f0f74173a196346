import re
import shutil

import pytest

from benchmarks import suites
from benchmarks.report import page as report
from benchmarks.report import plots, results, tables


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


def run_of(command, **rows):
    versions = {"PyTorch": "2.11"}
    return {"format": 1, "command": command, "card": "H100", "versions": versions, "tables": rows}


def cells(text, first):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {first} "))
    return [cell.strip() for cell in line.strip("|").split("|")]


def block(page, name):
    return re.search(rf"begin {name} -->\n(.*)\n<!-- end {name} ", page.read_text(), re.DOTALL)[1]


@pytest.fixture
def page(tmp_path):
    return shutil.copy(report.GEMMS, tmp_path / "performance.md")


def test_a_speedup_is_against_the_best_peer_and_never_a_yardstick():
    assert [results.speedup(row) for row in (WIN, LOSS, FAILED)] == [8, 0.5, None]
    assert results.speedup(gemm_row(1, 2.0, Yardstick=1.0)) is None


def test_a_suite_has_its_geometric_mean_and_worst_problem():
    assert results.summarize([WIN, LOSS, FAILED]) == (pytest.approx(2), 0.5, "16x576x7168", 2)
    assert results.summarize([FAILED]) is None


def test_losses_and_failures_are_shown():
    text = tables.render("decode", [WIN, LOSS, FAILED])
    assert cells(text, "16x576x7168")[1:] == ["20.0", "16.0", "", "10.0", "", "0.50x", "400", "200"]
    assert cells(text, "64x576x7168")[1] == "missing"
    assert "2.00x in the geometric mean of 2 problems, 0.50x at worst" in text
    assert "Octile has no time on 1 of 3 rows: wrong result" in text
    overview = tables.overview({"decode": [WIN, LOSS, FAILED], "casts": [CAST]})
    assert cells(overview, "`decode`")[1:] == ["2 of 3", "2.00x", "0.50x", "16x576x7168"]


def test_a_cast_and_its_ceiling_each_count_their_own_bytes():
    row = cells(tables.render("casts", [CAST]), "mx dim1")
    assert row[2:] == ["20.0", "2700", "30.0", "1800", "1.50x", "0.90"]


def test_the_scan_counts_its_losses():
    points = [{"128": 10.0, "64": 5.0}, {"128": 10.0, "64": 20.0}, {"128": 10.0}]
    rows = [{"baseline": 128, "alignment": 64, "us": us} for us in points]
    summary = cells(tables.render("alignment-scan", rows), "64")
    assert summary[1:] == ["2 of 3", "1.00x", "2.00x", "0.50x", "1"]


def test_the_plot_holds_each_speedup_in_the_order_of_m():
    axes = plots.speedup_over_m(
        {"decode": [LOSS, WIN], "row-major": [gemm_row(2, 1, CUTLASS=3)]}
    ).axes[0]
    assert list(axes.lines[0].get_ydata()) == [8, 0.5]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "16"]


def test_the_pages_have_a_block_for_each_table_of_a_whole_run():
    names = re.findall(r"<!-- begin (\S+) -->", "".join(page.read_text() for page in report.PAGES))
    extras = ["overview", *["runs"] * len(report.PAGES[1:]), "speedup-over-m", "cast-bandwidth"]
    assert sorted(names) == sorted(suites.tables_of(["all"]) + extras)


def test_the_last_run_of_a_table_counts_and_is_credited(page):
    runs = [run_of("first", decode=[WIN], casts=[CAST]), run_of("second", decode=[LOSS], casts=[])]
    report.write_report(runs, page)
    assert "0.50x" in block(page, "decode") and "8.00x" not in page.read_text()
    assert block(page, "prefill") == "Not measured."
    assert block(page, "runs").splitlines() == [
        "- `casts`: `first` on H100; PyTorch 2.11.",
        "- `decode`: `second` on H100; PyTorch 2.11.",
    ]


def test_a_report_keeps_the_prose_and_repeats_exactly(page):
    shutil.copy(report.FRONT, page)

    def prose():
        return re.sub(r"<!-- begin.*?<!-- end", "", page.read_text(), flags=re.DOTALL)

    def write():
        report.write_report([run_of("all", decode=[WIN], casts=[CAST])], page)
        return {path.name: path.read_bytes() for path in page.parent.iterdir()}

    before, files = prose(), write()
    assert sorted(files) == ["cast-bandwidth.svg", "performance.md", "speedup-over-m.svg"]
    assert (prose(), write()) == (before, files)


@pytest.mark.parametrize("content", ["", "[]", '{"format": 2, "tables": {}}'])
def test_a_bad_run_leaves_the_page_alone(page, content, capsys):
    (path := page.with_name("run.json")).write_text(content)
    assert report.main([str(path), "--page", str(page)]) == 1
    assert "run.json is not" in capsys.readouterr().err
    assert page.read_text() == report.GEMMS.read_text()


def test_an_unclosed_block_is_refused(page):
    page.write_text(page.read_text().replace("<!-- end batch -->", ""))
    with pytest.raises(ValueError, match="needs pairs"):
        report.write_report([], page)
