"""Writes the tables and plots of saved runs into the manual's page for each card."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import results, tables
from benchmarks.report.results import Run
from octile_gen.files import write_atomically

FOLDER = Path(__file__).resolve().parents[2] / "docs" / "results"
_HEADER = """# Results on {card}

`python -m benchmarks report` writes this page. [Performance](../performance.md) describes the
suites and the method.
"""
_HEADING = re.compile(r"^## `(.+)`$", re.MULTILINE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON", help="saved with --json")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="default: docs/results")


def run(options: argparse.Namespace) -> int:
    runs = [results.load(path) for path in options.runs]
    for card in dict.fromkeys(run["card"] for run in runs):
        print(write_page([run for run in runs if run["card"] == card], options.folder))
    return 0


def write_page(runs: Sequence[Run], folder: Path) -> Path:
    """Replaces each table that these runs of one card hold by its last, and keeps the rest."""
    from benchmarks.report import plots  # only this command needs matplotlib

    card = runs[0]["card"].partition(",")[0]
    page = folder / ("-".join(re.findall("[a-z0-9]+", card.lower().removeprefix("nvidia"))) + ".md")
    _, *parts = _HEADING.split(page.read_text(encoding="utf-8") if page.exists() else "")
    sections = {name: text.strip() for name, text in zip(parts[::2], parts[1::2], strict=True)}
    measured = {}
    for run in runs:
        for name, rows in run["tables"].items():
            if rows:
                measured[name] = rows
                sections[name] = f"{tables.provenance(run)}\n\n{tables.render(name, rows)}"
    body = "".join(f"\n## `{name}`\n\n{text}\n" for name, text in sections.items())
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(page, (_HEADER.format(card=card) + body).encode())
    plots.write(measured, page)
    return page
