"""The project's one way to replace a file."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def write_atomically(
    path: Path, content: bytes, *, durable: bool = True, proceed: Callable[[], bool] = lambda: True
) -> bool:
    """Writes aside and renames, so that a failure leaves the old file whole. Its mode is kept.

    A file that can be made again need not be `durable`, which waits for the disk. `proceed` is
    asked just before the rename, and the result is its answer.
    """
    aside = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with aside.open("wb") as stream:
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, aside)
        if answer := proceed():
            aside.replace(path)
        return answer
    finally:
        aside.unlink(missing_ok=True)
