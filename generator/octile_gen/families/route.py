"""The kernels that sort, activate and combine. They have no axes, so every build has them."""

from collections.abc import Sequence

from octile_gen.families.cast import ELEMENT_BYTES
from octile_gen.instance import Family, Instance, Source


def sources(instances: Sequence[Instance]) -> list[Source]:
    return [Source("route.cu", "route.cu.j2", context={"dtypes": list(ELEMENT_BYTES)})]


FAMILY = Family("route", lambda profile: (), sources)
