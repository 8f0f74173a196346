"""Builds a rendered project with ninja.

Ninja goes by time stamps. So it compiles copies of the sources and headers, which are rewritten
when their content changes, and never otherwise. It sees only relative paths: the toolchain comes
through links and environment variables.
"""

import os
import subprocess
import sys
from pathlib import Path

from tqdm import tqdm

from octile_gen import locations
from octile_gen.build.folder import sync, write_if_changed
from octile_gen.build.render import Project, compiled_units
from octile_gen.build.times import kept_times
from octile_gen.build.toolchain import Toolchain, check_for_nvcc
from octile_gen.errors import GeneratorError

_BYTES_PER_JOB = 3 << 30
_STEP = "octile-step "
_BAR = "{desc} |{bar}| {n}/{total} files, {elapsed}"  # files differ too much to estimate the rest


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


def _link_program(folder: Path, name: str, program: Path) -> str:
    """A plain relative path to a compiler: nvcc passes its own path and g++'s through a shell."""
    bin_folder = program.parent.resolve()
    _link(folder / "toolchain" / name, bin_folder.parent)
    linked = f"toolchain/{name}/{bin_folder.name}/{program.name}"
    check_for_nvcc(linked, f"the path to {program}", "rename the program or its folder")
    return linked


def _stage(project: Project, folder: Path, toolchain: Toolchain) -> list[str]:
    """Returns the files that ninja reads or writes."""
    files = project.files | locations.cpp_files()
    files["toolchain/host.txt"] = toolchain.host_identity()
    files["toolchain/device.txt"] = toolchain.device_identity()
    sync(folder, files)
    _link(folder / "toolchain/cutlass", toolchain.cutlass.path)
    _link(folder / "toolchain/cuda", toolchain.cuda.include)
    _link(folder / "toolchain/libcudart_static.a", toolchain.cuda.cudart)
    objects = (f"obj/{path}.o" for path, _ in compiled_units(project.sources))
    return [*files, *objects, locations.SHARED_LIBRARY, locations.STATIC_LIBRARY]


def _ninja(folder: Path, toolchain: Toolchain, *arguments: str) -> subprocess.Popen[str]:
    programs = {"NVCC": toolchain.cuda.nvcc.path, "CXX": toolchain.cxx.path}
    linked = {name: _link_program(folder, name.lower(), path) for name, path in programs.items()}
    return subprocess.Popen(
        [toolchain.ninja.path, *arguments],
        cwd=folder,
        env=os.environ | linked | {"NINJA_STATUS": _STEP},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _compile(folder: Path, toolchain: Toolchain, jobs: int) -> None:
    steps = _ninja(folder, toolchain, "-n").communicate()[0].count(_STEP)
    messages = []
    with (
        _ninja(folder, toolchain, "-j", str(jobs)) as ninja,
        tqdm(desc="Building Octile", total=steps, bar_format=_BAR, disable=not steps) as bar,
    ):
        for line in ninja.stdout or ():
            if line.startswith(_STEP):
                bar.update()
            elif not line.startswith("ninja: no work"):
                messages.append(line)
    if ninja.returncode:
        raise GeneratorError(f"the build in {folder} failed:\n{''.join(messages)}")
    sys.stderr.writelines(messages)


def build(project: Project, folder: Path, toolchain: Toolchain, jobs: int | None = None) -> Path:
    """Returns the shared library. The caller keeps other processes out of `folder`."""
    check_for_nvcc(
        folder.resolve(),
        "the build's folder",
        "name another with --out, --build-dir or OCTILE_CACHE_DIR",
    )
    sources = locations.sources_digest()
    library = folder / locations.SHARED_LIBRARY
    with kept_times(folder, _stage(project, folder, toolchain)):
        if locations.built_from(library) is None:
            (folder / "exports.map").touch()  # link again: ninja can't see a library's damage
        _compile(folder, toolchain, jobs or default_jobs())
    write_if_changed(folder / locations.STAMP, locations.stamp(library, sources))
    return library
