"""Builds a rendered project with ninja.

Ninja goes by time stamps. So it compiles copies of the sources and headers, which are rewritten
when their content changes, and never otherwise. It sees only relative paths: the toolchain comes
through links and environment variables.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

from octile_gen import locations
from octile_gen.errors import GeneratorError
from octile_gen.folder import sync, write_if_changed
from octile_gen.render import Project
from octile_gen.toolchain import Toolchain

_BYTES_PER_JOB = 3 << 30
_STATUS = re.compile(r"octile-step (\d+) (\d+) (.*)")


def default_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.is_file() and (limit := container_limit.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))


def _link(link: Path, target: Path) -> None:
    if link.is_symlink():
        if link.readlink() == target:
            return
        link.unlink()
    link.symlink_to(target)


def _stage(project: Project, folder: Path, toolchain: Toolchain) -> None:
    files = {f"include/{name}": content for name, content in locations.headers().items()}
    files["toolchain/host.txt"] = toolchain.host_identity()
    files["toolchain/device.txt"] = toolchain.device_identity()
    sync(folder, project.files | files)
    _link(folder / "toolchain/cutlass", toolchain.cutlass.path)
    _link(folder / "toolchain/cuda", toolchain.cuda.include)
    _link(folder / "toolchain/libcudart_static.a", toolchain.cuda.cudart)
    _link(folder / "toolchain/bin", toolchain.cxx.path.parent)


def _run_ninja(folder: Path, toolchain: Toolchain, jobs: int) -> None:
    environment = os.environ | {
        "NINJA_STATUS": "octile-step %f %t ",
        "NVCC": str(toolchain.cuda.nvcc.path),
        "CXX": f"toolchain/bin/{toolchain.cxx.path.name}",
    }
    messages = []
    with (
        subprocess.Popen(
            [toolchain.ninja.path, "-j", str(jobs)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as ninja,
        tqdm(desc="Building Octile", unit="file", delay=0.5) as bar,
    ):
        for line in ninja.stdout or ():
            if step := _STATUS.match(line):
                bar.total = int(step[2])
                bar.set_postfix_str(step[3], refresh=False)
                bar.update(int(step[1]) - bar.n)
            elif not line.startswith("ninja: no work"):
                messages.append(line)
    if ninja.returncode:
        raise GeneratorError(f"the build in {folder} failed:\n{''.join(messages)}")
    sys.stderr.writelines(messages)


def build(project: Project, folder: Path, toolchain: Toolchain, jobs: int | None = None) -> Path:
    """Returns the shared library. The caller keeps other processes out of `folder`."""
    sources = locations.sources_digest()
    _stage(project, folder, toolchain)
    library = folder / locations.SHARED_LIBRARY
    if locations.built_from(library) is None:
        (folder / "exports.map").touch()  # link again: ninja cannot see that a library is damaged
    _run_ninja(folder, toolchain, jobs or default_jobs())
    write_if_changed(folder / locations.STAMP, locations.stamp(library, sources))
    return library
