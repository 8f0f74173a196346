"""Keeps a folder equal to a set of files, touching only what changed and only what is ours.

A ledger in the folder lists the files written there. No other file is replaced or removed.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from filelock import FileLock

from octile_gen.errors import GeneratorError
from octile_gen.files import write_atomically

LEDGER = ".octile-files"
_LEDGER_HEADER = "# Files that Octile's generator wrote here, and may replace or remove. Format 1."


def lock(folder: Path) -> FileLock:
    """Keeps other processes from building in the folder, which is made if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".octile-lock")


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def write_if_changed(path: Path, content: bytes) -> None:
    if not holds(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, durable=False)


def _ledger(names: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in [_LEDGER_HEADER, *sorted(names)]).encode()


def _owned(folder: Path) -> set[str]:
    ledger = folder / LEDGER
    lines = ledger.read_text("utf-8", "replace").splitlines() if ledger.is_file() else []
    if lines[:1] != [_LEDGER_HEADER]:
        return set()
    root = folder.resolve()
    present = (name for name in lines[1:] if os.path.isfile(root / name))
    return {name for name in present if (root / name).parent.resolve().is_relative_to(root)}


def differences(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """The files that `sync` would write or remove."""
    changed = {name for name, content in files.items() if not holds(folder / name, content)}
    return sorted(changed | (_owned(folder) - files.keys()))


def sync(folder: Path, files: Mapping[str, bytes]) -> None:
    owned = _owned(folder)
    changed = differences(folder, files)
    for name in changed:
        if name not in owned and os.path.lexists(folder / name):
            raise GeneratorError(
                f"{folder / name} exists and was not written by the generator; "
                "move it, or choose another folder"
            )
    # Claim new files before writing them, so that a run that is cut short can be repeated.
    write_if_changed(folder / LEDGER, _ledger(owned | files.keys()))
    for name in changed:
        if name in files:
            write_if_changed(folder / name, files[name])
        else:
            (folder / name).unlink()
    write_if_changed(folder / LEDGER, _ledger(files))
