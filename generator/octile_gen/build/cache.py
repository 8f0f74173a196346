"""Libraries that the runtime builds on first use, keyed by their sources and their toolchain."""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import platformdirs
from filelock import Timeout

from octile_gen import locations, space
from octile_gen.build.folder import lock
from octile_gen.build.toolchain import Toolchain, find_toolchain
from octile_gen.errors import GeneratorError

KEPT_ENTRIES = 8
_ENTRY = "liboctile-"
_SCRATCH = ".octile-building-"
_FILES = (locations.SHARED_LIBRARY, locations.STAMP)


def folder() -> Path:
    chosen = os.environ.get("OCTILE_CACHE_DIR")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("octile")
    )


def _key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _entry_name(sources: str, toolchain: Toolchain | None) -> str:
    """Without a toolchain, a glob for the entries of every toolchain."""
    machine = f"{platform.machine()} {platform.libc_ver()}"  # machines may share a home folder
    tools = _key(toolchain.library_identity()) if toolchain else "*"
    return f"{_ENTRY}{_key(f'{sources} {machine}'.encode())}-{tools}"


def _lookup(entry_name: str, sources: str) -> Path | None:
    found = sorted(folder().glob(f"{entry_name}/{locations.SHARED_LIBRARY}"))
    return next((library for library in found if locations.built_from(library) == sources), None)


def find() -> Path | None:
    """The cached library, if any. Where none can be built, another toolchain's serves."""
    sources = locations.sources_digest()
    try:
        own = _lookup(_entry_name(sources, find_toolchain(warn=False)), sources)
        if own or os.access(folder(), os.W_OK):
            return own
    except GeneratorError:
        pass
    return _lookup(_entry_name(sources, None), sources)


def _tidy(cache: Path) -> None:
    """Removes what killed builders left, and the oldest entries."""
    for scratch in cache.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)
    stamps = cache.glob(f"{_ENTRY}{'?' * 16}-{'?' * 16}/{locations.STAMP}")
    for stamp in sorted(stamps, key=os.path.getmtime, reverse=True)[KEPT_ENTRIES:]:
        with contextlib.suppress(OSError):
            for name in _FILES:
                stamp.with_name(name).unlink(missing_ok=True)
            stamp.parent.rmdir()


def _build_entry(entry: Path, toolchain: Toolchain) -> Path:
    # These need the build dependencies, which a platform wheel's `doctor` does without.
    from octile_gen.build.diagnostics import slow_kernels
    from octile_gen.build.ninja import build
    from octile_gen.build.render import render_project

    print(f"Building Octile's kernels into {entry}; this happens once.", file=sys.stderr)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=entry.parent))
    try:
        project = render_project(space.legal())
        build(project, scratch, toolchain)
        for fault in slow_kernels(project, scratch):
            print(f"warning: {fault}", file=sys.stderr)
        entry.mkdir(exist_ok=True)
        for name in _FILES:  # the stamp last: only with it is the entry a hit
            (scratch / name).replace(entry / name)
    finally:
        _tidy(entry.parent)
    return entry / locations.SHARED_LIBRARY


def find_or_build() -> Path:
    if found := find():
        return found
    sources, toolchain, cache = locations.sources_digest(), find_toolchain(), folder()
    name = _entry_name(sources, toolchain)
    try:
        try:
            held = lock(cache).acquire(timeout=1)
        except Timeout:
            print(f"Waiting for another process to build Octile in {cache}.", file=sys.stderr)
            held = lock(cache).acquire()
        with held:
            return _lookup(name, sources) or _build_entry(cache / name, toolchain)
    except OSError as error:
        if other := _lookup(_entry_name(sources, None), sources):
            return other
        raise GeneratorError(
            f"cannot write to the cache in {cache}: {error.strerror or error}; "
            "make room or grant access there, or set OCTILE_CACHE_DIR to another folder"
        ) from error
