"""Finds the shared library, or builds it, and loads it."""

import ctypes
import functools
import os
import struct
import warnings
from pathlib import Path
from typing import NamedTuple

from octile.errors import LibraryError
from octile_gen import locations
from octile_gen.errors import GeneratorError

_ELF_HEADER = struct.Struct("<40xQ10xHH")


class Found(NamedTuple):
    path: Path
    origin: str


def find_prebuilt() -> Found | None:
    """OCTILE_LIBRARY, the package's library, or the checkout's if it matches the sources."""
    if chosen := os.environ.get("OCTILE_LIBRARY"):
        return Found(Path(chosen).expanduser().absolute(), "OCTILE_LIBRARY")
    if (bundled := Path(__file__).parents[1] / locations.SHARED_LIBRARY).is_file():
        return Found(bundled, "the package")
    if root := locations.checkout():
        built = root / "emitted/build" / locations.SHARED_LIBRARY
        if locations.built_from(built) == locations.sources_digest():
            return Found(built, "the checkout")
        if built.exists():
            warnings.warn(
                f"{built} is out of date or damaged, so a library from the cache is used instead; "
                "run `python generate.py` to update it",
                RuntimeWarning,
                stacklevel=2,
            )
    return None


def _check_length(path: Path) -> None:
    """Loading a truncated file would crash the process. ELF's section table comes last."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size)
    if header.startswith(b"\x7fELF") and len(header) == _ELF_HEADER.size:
        start, entry_bytes, entries = _ELF_HEADER.unpack(header)
        if path.stat().st_size < start + entry_bytes * entries:
            raise OSError(f"{path} is cut short")


def open_library(found: Found) -> ctypes.CDLL:
    try:
        _check_length(found.path)
        library = ctypes.CDLL(str(found.path))
        library.octile_version.restype = ctypes.c_char_p
        library.octile_cuda_version.restype = ctypes.c_int32
    except (OSError, AttributeError) as error:
        raise LibraryError(
            f"cannot load Octile's library from {found.origin}: {error}; build a liboctile.so "
            "with `octile-generate`, and set OCTILE_LIBRARY to that file"
        ) from error
    return library


def _find_or_build() -> Found:
    from octile_gen.build import cache  # slow to import, and a prebuilt library needs none of it

    try:
        return Found(cache.find_or_build(), "the cache")
    except GeneratorError as error:
        raise LibraryError(f"cannot build Octile's library: {error}") from error


@functools.cache
def load() -> ctypes.CDLL:
    return open_library(find_prebuilt() or _find_or_build())
