"""Prepares `--search`: builds instances beyond the menu, and makes them this process's library."""

import os
from collections.abc import Sequence
from pathlib import Path

import octile
from octile_gen.catalog.codes import spell
from octile_gen.shapes import AnyShape


def _default_folder() -> Path:
    from octile_gen.build import cache

    return cache.folder() / "search"


def load_candidates(
    shapes: Sequence[AnyShape], sms: int, per_shape: int, folder: Path | None
) -> set[str]:
    """Returns the names of the new instances. No library may have been loaded yet."""
    try:
        from octile_gen import search
        from octile_gen.build.folder import lock
    except ModuleNotFoundError as error:
        raise octile.OctileError(
            f"--search needs {error.name}; run `pip install 'octile[build]'`"
        ) from error
    folder = (folder or _default_folder()).absolute()
    proposed = search.propose(shapes, sms, per_shape)
    tiles = ", ".join(dict.fromkeys(spell(each.tile) for each in proposed))
    print(f"Building the menu and {len(proposed)} more instances in {folder}: {tiles}", flush=True)
    with lock(folder):
        library, names = search.build_candidates(proposed, folder)
        os.environ["OCTILE_LIBRARY"] = str(library)
        loaded = {kernel.name for kernel in octile.kernels()}
    if not names <= loaded:
        raise octile.OctileError(
            "--search needs its own library, but this process has loaded another; "
            "run `python -m octile.tune` as a command"
        )
    return names
