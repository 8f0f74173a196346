"""Ties time stamps to content, so that ninja sees no change in a build folder that was copied."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from octile_gen.build.folder import write_if_changed

_RECORD = ".octile-times"


def _read(record: Path) -> dict[str, tuple[str, int]]:
    try:
        entries = json.loads(record.read_bytes()).items()
        return {name: (digest, int(time)) for name, (digest, time) in entries}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _settle(folder: Path, names: Sequence[str], *, restore: bool) -> None:
    """Entries of absent files stay, so a source that returns finds its object still valid."""
    record = _read(folder / _RECORD)
    for name in names:
        if not (path := folder / name).is_file():
            continue
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        known, time = record.get(name, ("", 0))
        if restore and digest == known:
            os.utime(path, ns=(time, time))
        record[name] = digest, path.stat().st_mtime_ns
    write_if_changed(folder / _RECORD, json.dumps(record).encode())


@contextmanager
def kept_times(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Gives unchanged files the times that the last build left them, and records the new ones.

    A change is recorded before the build too, so that undoing it after a crash counts as another.
    """
    _settle(folder, names, restore=True)
    try:
        yield
    finally:
        _settle(folder, names, restore=False)
