"""Replaces the checkpoint in a folder, so that a failure or a kill leaves the old one."""

import contextlib
import ctypes
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_CONFIG = "config.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers

# For each file that must go, its new name, or None to delete it.
Stale = Mapping[str, str | None]


@contextlib.contextmanager
def staged(folder: Path, stale: Stale) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files move to `folder` once all are on the disk."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(
        tempfile.mkdtemp(prefix="saving-", dir=folder if folder.exists() else folder.parent)
    )
    with contextlib.suppress(OSError):  # it stays inside a mount point, or under a read-only parent
        work = work.rename(folder.parent / work.name)
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):  # a full disk may show only here
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if folder.exists():
            _replace_files(folder, new, old, stale)
            shutil.rmtree(old, ignore_errors=True)
        else:
            new.rename(folder)
    finally:
        if not any(old.glob("*")):  # else they are the only copy of files that can't be put back
            shutil.rmtree(work, ignore_errors=True)


def _replace_files(folder: Path, new: Path, old: Path, stale: Stale) -> None:
    """The config goes first and comes last, so a mixture of two checkpoints never loads."""
    old.mkdir()
    arriving = sorted(os.listdir(new), key=_CONFIG.__eq__)
    leaving = dict.fromkeys(reversed(arriving)) | dict(stale)
    twin = new.with_name("twin")
    is_swapped = _swap_for_twin(folder, twin)
    real = twin if is_swapped else folder
    moves = [
        (real / name, real / renamed if renamed else old / name)
        for name, renamed in leaving.items()
        if os.path.lexists(real / name)
    ]
    moves += [(new / name, real / name) for name in arriving]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        if is_swapped:
            _swap(folder, twin)
        raise
    if is_swapped:
        _swap(folder, twin)


def _swap_for_twin(folder: Path, twin: Path) -> bool:
    """Puts a copy made of hard links in the place of a checkpoint's folder, where that can be done.

    A kill among the renames then leaves that copy. The folder itself comes back afterwards, since
    it may be some process's working directory.
    """
    if folder in twin.parents or not (folder / _CONFIG).exists():
        return False
    try:
        shutil.copytree(folder, twin, symlinks=True, copy_function=os.link)
        _swap(folder, twin)
    except OSError:
        return False
    return True


def _swap(first: Path, second: Path) -> None:
    rename = ctypes.CDLL(None, use_errno=True).renameat2
    if rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(first))
