"""Finds a library's call in progress, where that library has no hook for what Octile must know."""

import traceback
from typing import Any


def arguments_of(package: str, argument: str) -> dict[str, Any]:
    """The variables of the nearest call in that package that has such an argument; or none."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith(package) and argument in frame.f_locals:
            return dict(frame.f_locals)
    return {}
