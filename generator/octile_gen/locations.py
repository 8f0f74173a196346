"""Where sources and built libraries are, and whether a library still matches the sources.

The runtime imports this on every start, so it needs nothing but the standard library.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import octile_templates

SHARED_LIBRARY = "liboctile.so"
ABI_VERSION = 2  # raise it when a struct or a function of octile.h changes
SONAME = f"{SHARED_LIBRARY}.{ABI_VERSION}"
STATIC_LIBRARY = "liboctile.a"
STAMP = "liboctile.stamp"
_GENERATOR = Path(__file__).resolve().parent


def checkout() -> Path | None:
    """The repository that this package runs from, unless it is an installed copy."""
    root = _GENERATOR.parents[1]
    is_checkout = _GENERATOR.parent.name == "generator" and (root / "generate.py").is_file()
    return root if is_checkout else None


def read_tree(root: Path, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    """The contents of the files under `root`, by relative path."""
    paths = (
        Path(folder, name)
        for folder, _, names in os.walk(root)
        for name in names
        if name.endswith(suffixes) and not name.startswith(".")
    )
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def digest(files: Mapping[str, bytes]) -> str:
    state = hashlib.sha256()
    for name in sorted(files):
        state.update(os.fsencode(f"{name}\0{len(files[name])}\0"))
        state.update(files[name])
    return state.hexdigest()


def cpp_files() -> dict[str, bytes]:
    """The device headers under include/ and the host code under src/."""
    return read_tree(octile_templates.ROOT, (".h", ".hpp", ".cuh", ".cpp", ".cu"))


def sources_digest() -> str:
    """Covers everything in Octile that a library is made from."""
    generator = read_tree(_GENERATOR, (".py", ".json", ".rules"))
    return digest(generator | read_tree(octile_templates.STUBS, (".j2",)) | cpp_files())


def stamp(library: Path, sources: str) -> bytes:
    """The record of a finished build, stored beside the library."""
    content = hashlib.sha256(library.read_bytes()).hexdigest()
    return json.dumps({"format": 1, "sources": sources, "library": content}).encode()


def built_from(library: Path) -> str | None:
    """The digest of the library's sources, or None if it is missing, unfinished or damaged."""
    try:
        recorded = library.with_name(STAMP).read_bytes()
        sources = str(json.loads(recorded)["sources"])
        return sources if recorded == stamp(library, sources) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
