"""Builds measured rules into the library, and finds the instances that a list of shapes needs."""

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from octile_gen.catalog.families.base import GemmInstance, Instance, Source
from octile_gen.catalog.families.tuned import FALLBACKS
from octile_gen.catalog.formats import FORMATS
from octile_gen.rules import MEASURED
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import FORMAT, Rule, RuleFile, read_rules
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, AnyShape, ExpertLayer, Shape, spell_granularity

_NEIGHBOURS = 3


def default_rules() -> dict[str, RuleFile]:
    return {path.name: read_rules(path) for path in sorted(MEASURED.glob("*.rules"))}


def rules_source(instances: Sequence[Instance], path: Path | None) -> Source:
    """The user's rules in `path`, then Octile's own, without those for absent instances."""
    names = {instance.name for instance in instances}
    files = [(origin, file, True) for origin, file in default_rules().items()]
    if path is not None:
        given = read_rules(path)
        for kernel in sorted(set(given.kernels) - names):
            message = f"{path}: ignoring the rules for {kernel!r}, which this build lacks"
            print(f"warning: {message}", file=sys.stderr)
        files.insert(0, (path.name, given, False))
    rendered = [(origin, _built_in(file, names), is_default) for origin, file, is_default in files]
    costs = Costs.read()
    gemms = [each for each in instances if isinstance(each, GemmInstance)]
    context = {
        "files": rendered,
        "weights": {each.name: costs.weights_of(each) for each in gemms},
        "trees": costs.trees,
        "layer_costs": {format: costs.layer_costs_of(format) for format in FORMATS},
    }
    return Source("rules.cpp", "rules.cpp.j2", context=context)


def _built_in(file: RuleFile, names: set[str]) -> list[str]:
    """The rules for these instances, each on the line that it came from, which plans cite."""
    kept = {rule.line: rule for rule in file.rules if names.issuperset(rule.choice.kernels)}
    rules = [kept.get(number, "") for number in range(2, max(kept, default=0) + 1)]
    lines = [f"octile-rules {FORMAT}", *rules, f"card {file.card}", f"sms {file.sms}"]
    return [f"{line}\n" for line in lines]


def instances_for(
    shapes: Sequence[AnyShape], instances: Sequence[Instance], path: Path | None = None
) -> list[Instance]:
    """The winners of each shape or of its nearest measured ones, the fallbacks, and all but GEMMs.

    An expert layer also keeps the gated instances, and the winners near each of its GEMMs.
    A shape in any format but FP8 keeps every instance of that format, which no other shape does.
    """
    files = [*default_rules().values(), *([read_rules(path)] if path else [])]
    rules = [rule for file in files for rule in file.rules]
    layers = [shape for shape in shapes if isinstance(shape, ExpertLayer)]
    wanted = set(FALLBACKS)
    formats = {shape.format for shape in shapes} - {"fp8"}
    gemms = [each for each in instances if isinstance(each, GemmInstance)]
    wanted.update(each.name for each in instances if each.manifest().get("format") in formats)
    problems: set[AnyShape] = {each.as_dispatched() for each in shapes if isinstance(each, Shape)}
    problems.update(layers, *map(_gemms_like, layers))
    for shape in problems:
        wanted.update(name for rule in _nearest(shape, rules) for name in rule.choice.kernels)
    if any(spell_granularity(layer) == "1x128" for layer in layers):
        wanted.update(each.name for each in gemms if each.epilogue.activates)
    optional = {
        each.name for each in instances if isinstance(each, GemmInstance) or each.takes_uncast
    }
    return [each for each in instances if each.name in wanted or each.name not in optional]


def _gemms_like(layer: ExpertLayer) -> Iterator[Shape]:
    for gemm in layer.gemms():
        yield gemm
        if layer.granularity != gemm.granularity:  # only dense rules have its scales
            yield Shape(gemm.m, gemm.n, gemm.k, layer.granularity)


def _nearest(shape: AnyShape, rules: Sequence[Rule]) -> list[Rule]:
    def kind(each: AnyShape) -> tuple[bool, bool, int, str]:
        groups_rows = isinstance(each, Shape) and each.layout in ROW_GROUPED_LAYOUTS
        return isinstance(each, ExpertLayer), groups_rows, each.granularity[1], each.format

    def position(each: AnyShape) -> tuple[float, ...]:
        gemm = each.gemms()[0] if isinstance(each, ExpertLayer) else each
        # M decides the kind of tile, so it counts the most.
        return 3 * math.log(gemm.m), math.log(gemm.n * gemm.groups), 0.5 * math.log(gemm.k)

    alike = [rule for rule in rules if kind(rule.shape) == kind(shape)]
    exact = [rule for rule in alike if rule.shape == shape]
    own = position(shape)
    return exact or sorted(alike, key=lambda r: math.dist(position(r.shape), own))[:_NEIGHBOURS]
