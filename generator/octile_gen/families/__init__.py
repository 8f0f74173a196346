"""The kernel families. Each is a module that defines FAMILY."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from octile_gen.instance import Family

# The slowest to compile come first, so that a parallel build starts them first.
FAMILIES: tuple[Family[Any], ...] = tuple(
    import_module(f"{__name__}.{name}").FAMILY
    for name in ("collective", "tuned", "cast")
    if find_spec(f"{__name__}.{name}")
)
