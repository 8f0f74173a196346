"""Runs the Python samples of the README and the manual, each page as one program.

A sample may follow the line `<!-- needs a GPU -->` or `<!-- not run: WHY -->`.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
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


@pytest.fixture(scope="module")
def processes():
    """Each is new to Octile and CUDA, but forks from one that has spent the seconds on imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    return context


@pytest.mark.parametrize("page", [p for p in PAGES if program(p, "cuda")], ids=lambda p: p.name)
def test_samples_run(page, device, processes, tmp_path, monkeypatch):
    if not program(page, device):
        pytest.skip("its samples need a GPU")
    (tmp_path / "sample.py").write_text(program(page, device))
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(exec, "import runpy; runpy.run_path('sample.py', run_name='__main__')").result()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
