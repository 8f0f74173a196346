"""The kernels around the experts' GEMMs. They have no axes, so every build has them."""

from collections.abc import Sequence

from octile_gen.catalog.codes import FLOAT_DTYPES
from octile_gen.catalog.families.base import Family, Instance, Source


def sources(instances: Sequence[Instance]) -> list[Source]:
    context = {"dtypes": FLOAT_DTYPES}
    return [Source(f"{name}.cu", f"{name}.cu.j2", context=context) for name in ("route", "train")]


FAMILY = Family("route", lambda profile: (), sources)
