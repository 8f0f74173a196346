"""The search space: every family's candidates, pruned by legality and narrowed by filters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from octile_gen.families import FAMILIES
from octile_gen.instance import GemmInstance, Instance, Pair


@dataclass(frozen=True)
class Filters:
    """Each field lists alternatives; an empty one keeps everything. Only `globs` narrows casts."""

    globs: Sequence[str] = ()
    tiles: Sequence[Pair] = ()
    granularities: Sequence[Pair] = ()
    schedules: Sequence[str] = ()
    alignments: Sequence[int] = ()

    @property
    def narrows_gemms(self) -> bool:
        return any((self.tiles, self.granularities, self.schedules, self.alignments))

    def keeps(self, instance: Instance) -> bool:
        tests = [[fnmatchcase(instance.name, glob) for glob in self.globs]]
        if isinstance(instance, GemmInstance):
            tests += [
                [tile == instance.tile for tile in self.tiles],
                [granularity in instance.granularities for granularity in self.granularities],
                [schedule in instance.schedules for schedule in self.schedules],
                [instance.serves_alignment(alignment) for alignment in self.alignments],
            ]
        return all(any(results) for results in tests if results)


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


def rejected(filters: Filters) -> list[Instance]:
    """What the whole search space loses to legality; profiles choose among the rest."""
    return [each for each in candidates("full") if each.rejection() and filters.keeps(each)]
