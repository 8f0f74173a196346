"""Turns what a user asks for into the instances to build."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from octile_gen import space
from octile_gen.catalog.codes import spell
from octile_gen.catalog.families.base import GemmInstance, Instance
from octile_gen.errors import GeneratorError
from octile_gen.rules.built_in import instances_for
from octile_gen.rules.files import read_rules
from octile_gen.shapes import AnyShape


@dataclass(frozen=True)
class Request:
    profile: str
    filters: space.Filters
    added: space.Region  # constructed beside the profile's instances
    rules: Path | None
    shapes: Sequence[AnyShape]


def _named(names: Iterable[str], filters: space.Filters) -> list[Instance]:
    found = filter(None, map(space.from_name, dict.fromkeys(names)))
    return [each for each in found if each.rejection() or filters.keeps(each)]


def _beyond(request: Request, listed: Sequence[Instance]) -> list[Instance]:
    """What the flags spell out and `listed` lacks, legal or not."""
    filters = request.filters
    asked = _named(filters.globs, filters)
    asked += space.construct(request.added or filters.region, filters, [*listed, *asked])
    return [each for each in dict.fromkeys(asked) if each not in listed]


def _why_nothing(request: Request, instances: Sequence[Instance]) -> str | None:
    """Says what the request lacks, if `instances` leave it with nothing of what it asks for."""
    filters = request.filters
    tiles = {each.tile for each in instances if isinstance(each, GemmInstance)}
    if missing := [tile for tile in request.added.get("tile", ()) if tile not in tiles]:
        return f"--add-tile {spell(missing[0])} gives no instance; change it, or drop a filter"
    wanted = GemmInstance if filters.narrows_gemms else Instance
    if any(isinstance(each, wanted) for each in instances):
        return None
    in_full = any(isinstance(each, wanted) for each in space.legal("full", filters))
    remedy = "add --profile full, which has some" if in_full else "see --list for the instances"
    return f"the filters match nothing in the {request.profile} profile; {remedy}"


def refused(request: Request) -> list[Instance]:
    """The illegal instances among the candidates, and among what the request would construct."""
    beyond = _beyond(request, space.legal(request.profile, request.filters))
    candidates = filter(request.filters.keeps, space.candidates("full"))
    return [each for each in dict.fromkeys([*candidates, *beyond]) if each.rejection()]


def choose(request: Request) -> list[Instance]:
    listed = space.legal(request.profile, request.filters)
    asked = _beyond(request, listed)
    if request.rules:
        asked += _named(read_rules(request.rules).kernels, request.filters)
    added = [each for each in asked if not each.rejection()]
    reasons = [
        f"{each.name} is not legal: {why}"
        for each in dict.fromkeys(asked)
        if (why := each.rejection())
    ]
    instances = list(dict.fromkeys([*listed, *added]))
    if fault := _why_nothing(request, instances):
        raise GeneratorError("\n".join([*reasons, fault]))
    for reason in reasons:
        print(f"warning: {reason}", file=sys.stderr)
    if request.shapes:
        needed = {*instances_for(request.shapes, instances, request.rules), *added}
        instances = [each for each in instances if each in needed]
        if not any(isinstance(each, GemmInstance) for each in instances):
            raise GeneratorError("the filters leave no GEMM that the shapes need; drop a filter")
    return instances
