"""Runs the Python samples of a page as one program.

A sample may follow the line `<!-- needs a GPU -->` or `<!-- not run: WHY -->`.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

SAMPLE = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program(page, device):
    skipped = ("not run", "needs a GPU") if device == "cpu" else ("not run",)
    samples = SAMPLE.findall(page.read_text())
    source = "\n".join(code for note, code in samples if not note.startswith(skipped))
    return source.replace('"cuda"', f'"{device}"').replace(".cuda()", f".{device}()")


def run_program(source, folder):
    """In a process that is new to Octile and CUDA, but forks from one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    (folder / "sample.py").write_text(source)
    start = f"os.chdir({str(folder)!r}); runpy.run_path('sample.py', run_name='__main__')"
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(exec, f"import os, runpy; {start}").result()
