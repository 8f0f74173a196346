"""Runs the Python samples of the README and the manual, and follows their links."""

import re
from pathlib import Path

import pytest
from support.samples import program, run_program

ROOT = Path(__file__).parents[1]
RATIO = re.compile(r"\d\.\d\dx")
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if program(p, "cuda")], ids=lambda p: p.name)
def test_samples_run(page, device, tmp_path):
    if not program(page, device):
        pytest.skip("its samples need a GPU")
    run_program(program(page, device), tmp_path)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def sections(page):
    """The text under each heading, by the anchor that GitHub gives the heading."""
    _, *parts = re.split(r"^#+ (.*)$", prose(page), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def resolves(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in sections(target))

    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(*link)] == []


def test_headline_figures_are_those_of_the_results():
    text = (ROOT / "docs/performance.md").read_text()
    rows = re.findall(r"^\| \[.*?\]\((results/.*?)#(.*?)\)(.*)$", text, re.MULTILINE)
    assert rows
    for file, suite, cells in rows:
        table = sections(ROOT / "docs" / file)[suite]
        assert set(RATIO.findall(cells)) <= set(RATIO.findall(table)), suite
    assert set(RATIO.findall((ROOT / "README.md").read_text())) <= set(RATIO.findall(text))
