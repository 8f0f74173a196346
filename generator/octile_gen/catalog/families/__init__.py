"""The kernel families. Each is a module that defines FAMILY."""

from typing import Any

from octile_gen.catalog.families import (
    cast,
    collective,
    direct,
    gemv,
    mixed,
    route,
    router,
    streaming,
    tuned,
)
from octile_gen.catalog.families.base import Family

# The slowest to compile come first, so that a parallel build starts them first.
FAMILIES: tuple[Family[Any], ...] = (
    collective.FAMILY,
    mixed.FAMILY,
    streaming.FAMILY,
    tuned.FAMILY,
    cast.FAMILY,
    router.FAMILY,
    gemv.FAMILY,
    direct.FAMILY,
    route.FAMILY,
)
