"""Runs the Python samples of the README and the manual, each page as one program.

A sample may follow the line `<!-- needs a GPU -->` or `<!-- not run: WHY -->`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def program(page, device):
    skipped = ("not run", "needs a GPU") if device == "cpu" else ("not run",)
    samples = SAMPLE.findall(page.read_text())
    source = "\n".join(code for note, code in samples if not note.startswith(skipped))
    return source.replace('"cuda"', f'"{device}"').replace(".cuda()", f".{device}()")


@pytest.mark.parametrize("page", [p for p in PAGES if program(p, "cuda")], ids=lambda p: p.name)
def test_samples_run(page, device, tmp_path):
    if not program(page, device):
        pytest.skip("its samples need a GPU")
    (tmp_path / "sample.py").write_text(program(page, device))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "sample.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
