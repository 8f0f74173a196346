"""Reads ptxas's logs for what makes a kernel slow: register spills and serialized WGMMAs."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from octile_gen.build.render import Project, source_path
from octile_gen.catalog.families import FAMILIES

_SPILL = re.compile(r"Function properties for (\S+)\s+.* ([1-9]\d*) bytes spill stores")
_SERIALIZED = re.compile(r"instructions are serialized (.*?) (?:in|for) (?:the )?function '(\S+)'")


def _faults(log: str) -> Iterator[tuple[str, str]]:
    for kernel, count in _SPILL.findall(log):
        yield kernel, f"spills {count} bytes of registers"
    for cause, kernel in _SERIALIZED.findall(log):
        yield kernel, f"has its WGMMAs serialized {cause}"


def _demangle(symbol: str) -> str:
    return subprocess.run(["c++filt", symbol], capture_output=True, text=True, check=False).stdout


def slow_kernels(project: Project, folder: Path) -> list[str]:
    """One line for each fault, naming the instance, or the kernel if no instance claims it."""
    checked = {family.name for family in FAMILIES if family.must_not_spill}
    lines = []
    for source in project.sources:
        instances = [instance for instance in source.instances if instance.family in checked]
        log = folder / f"obj/{source_path(source)}.o.log"
        if not instances or not log.is_file():
            continue
        for symbol, fault in _faults(log.read_text(errors="replace")):
            kernel = _demangle(symbol).strip()
            names = [
                instance.name
                for instance in instances
                if instance.kernel_signature.replace(" ", "") in kernel.replace(" ", "")
            ]
            lines += [f"{name} {fault}" for name in names or [kernel]]
    return list(dict.fromkeys(lines))
