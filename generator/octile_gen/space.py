"""The search space: the families' candidates and constructions, their legality, and filters."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from octile_gen.catalog.codes import Pair
from octile_gen.catalog.families import FAMILIES
from octile_gen.catalog.families.base import GemmInstance, Instance, Point, asks_for_uncast
from octile_gen.catalog.formats import FP8

AXES = tuple({axis.key: axis for family in FAMILIES for axis in family.axes}.values())
_USUAL_GRANULARITY = (1, 128)

# Alternative values for some keys of the manifest: "tile", and those of AXES.
Region = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Filters:
    """Each field lists alternatives; an empty one keeps everything. Only `globs` narrows casts."""

    globs: Sequence[str] = ()
    region: Region = field(default_factory=dict)
    granularities: Sequence[Pair] = ()
    schedules: Sequence[str] = ()
    alignments: Sequence[int] = ()

    @property
    def narrows_gemms(self) -> bool:
        return any((self.region, self.granularities, self.schedules, self.alignments))

    def keeps(self, instance: Instance) -> bool:
        tests = [[fnmatchcase(instance.name, glob) for glob in self.globs]]
        if isinstance(instance, GemmInstance) or instance.takes_uncast:
            tests.append([_lies_at(instance, point) for point in _points(self.region)])
        if isinstance(instance, GemmInstance):
            tests += [
                [granularity in instance.granularities for granularity in self.granularities],
                [schedule in instance.schedules for schedule in self.schedules],
                [instance.serves_alignment(alignment) for alignment in self.alignments],
            ]
        return all(any(results) for results in tests if results)


def _points(region: Region) -> Iterator[Point]:
    for values in itertools.product(*region.values()):
        yield dict(zip(region, values, strict=True))


def _lies_at(instance: Instance, point: Point) -> bool:
    return not point or point.items() <= instance.manifest().items()


def candidates(profile: str) -> list[Instance]:
    """Every candidate of the profile, legal or not, in a fixed order."""
    found: dict[str, Instance] = {}
    for family in FAMILIES:
        for instance in family.candidates(profile):
            if not re.fullmatch(rf"{family.name}\w*", instance.name, re.ASCII):
                raise ValueError(f"{instance.name!r} is no identifier starting with {family.name}")
            if instance.name in found:
                raise ValueError(f"two instances are named {instance.name}")
            found[instance.name] = instance
    return list(found.values())


def legal(profile: str = "default", filters: Filters | None = None) -> list[Instance]:
    keeps = (filters or Filters()).keeps
    return [each for each in candidates(profile) if each.rejection() is None and keeps(each)]


def from_name(name: str) -> Instance | None:
    """The instance with this name, legal or not, on a menu or not."""
    constructed = filter(None, (family.from_name(name) for family in FAMILIES))
    known = itertools.chain(constructed, *(family.candidates("full") for family in FAMILIES))
    return next((each for each in known if each.name == name), None)


def _construct_at(point: Point, granularity: Pair) -> list[Instance]:
    """The legal instances of the first family that has any, or else one illegal instance."""
    illegal: list[Instance] = []
    for family in FAMILIES:
        if point.keys() <= {"tile", *(axis.key for axis in family.axes)}:
            made = list(family.construct(point, granularity))
            if usable := [each for each in made if each.rejection() is None]:
                return usable
            illegal += made
    return illegal[:1]


def construct(region: Region, filters: Filters, present: Sequence[Instance]) -> list[Instance]:
    """Instances for each point of `region` that `present` has no instance for.

    A point with no legal instance gives an illegal one, which can tell why.
    """
    found: list[Instance] = []
    gemms = [each for each in present if isinstance(each, GemmInstance)]
    for point in _points(region) if "tile" in region else ():
        for_layers = "epilogue" in point or "loader" in point
        kind = point.get("format", FP8.name), asks_for_uncast(point)
        alike = (each for each in gemms if (each.format.name, each.takes_uncast) == kind)
        if any(_lies_at(each, point) for each in alike if for_layers or not each.only_in_layers):
            continue
        for granularity in filters.granularities or (_USUAL_GRANULARITY,):
            made = _construct_at(point, granularity)
            found += (each for each in made if each.rejection() or filters.keeps(each))
    return list(dict.fromkeys(found))
