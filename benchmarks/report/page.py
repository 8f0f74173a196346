"""Rewrites the tables and plots of the manual's performance pages from saved benchmark runs."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.report import plots, results, tables
from benchmarks.report.results import Run
from octile_gen.files import write_atomically

DOCS = Path(__file__).resolve().parents[2] / "docs"
FRONT, GEMMS = DOCS / "performance.md", DOCS / "gemm-performance.md"
PAGES = (FRONT, GEMMS, DOCS / "moe-performance.md", DOCS / "mx-performance.md")

_BLOCK = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
_PLOTS = {
    "speedup-over-m": (plots.speedup_over_m, "Speedup of the dense GEMM over M"),
    "cast-bandwidth": (plots.cast_bandwidth, "Bandwidth of the casts against the ceiling"),
}


def write_report(runs: Sequence[Run], page: Path) -> None:
    """Fills each marked block. Of several runs that hold a table, the last one counts."""
    text = page.read_text(encoding="utf-8")
    names = _block_names(page)
    if not names or len(names) != text.count("<!-- begin "):
        raise ValueError(f"{page} needs pairs of <!-- begin NAME --> and <!-- end NAME --> lines")
    shown = _tables_on(page)
    sources = {name: run for run in runs for name in shown if run["tables"].get(name)}
    rows = {name: sources[name]["tables"][name] for name in shown if name in sources}
    blocks = {name: tables.render(name, rows.get(name, ())) for name in names}
    blocks |= {"overview": tables.overview(rows), "runs": _origins(runs, sources)}
    for name, (draw, caption) in _PLOTS.items():
        if name in names and (figure := draw(rows)):
            plots.save(figure, page.with_name(f"{name}.svg"))
            blocks[name] = f"![{caption}]({name}.svg)"
    text = _BLOCK.sub(lambda match: f"{match[1]}{blocks[match[2]]}\n{match[3]}", text)
    write_atomically(page, text.encode())


def pages_for(runs: Sequence[Run]) -> list[Path]:
    """Those that show one of the runs' tables. The others keep their figures."""
    measured = {name for run in runs for name, rows in run["tables"].items() if rows}
    return [page for page in PAGES if measured & set(_tables_on(page))]


def _block_names(page: Path) -> list[str]:
    return [match[2] for match in _BLOCK.finditer(page.read_text(encoding="utf-8"))]


def _tables_on(page: Path) -> list[str]:
    """An overview sums up the tables of the GEMMs' page."""
    names = _block_names(page)
    return [*names, *_block_names(GEMMS)] if "overview" in names else names


def _origins(runs: Sequence[Run], sources: Mapping[str, Run]) -> str:
    lines = []
    for run in runs:
        if names := [f"`{name}`" for name, source in sources.items() if source is run]:
            scope = "Everything" if len(names) == len(sources) else ", ".join(names)
            lines.append(f"- {scope}: {tables.provenance(run)}")
    return "\n".join(lines) or "Not measured."


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="JSON", help="from `python -m benchmarks --json`")
    add("--page", type=Path, help="rewrite this page, not each that shows one of the tables")
    options = parser.parse_args(arguments)
    try:
        runs = [results.load(path) for path in options.runs]
        for page in [options.page] if options.page else pages_for(runs):
            write_report(runs, page)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
