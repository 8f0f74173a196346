"""Runs the Python samples of the README and the manual, and follows their links."""

import re
from pathlib import Path

import pytest
from support.samples import program, run_program

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if program(p, "cuda")], ids=lambda p: p.name)
def test_samples_run(page, device, tmp_path):
    if not program(page, device):
        pytest.skip("its samples need a GPU")
    run_program(program(page, device), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
