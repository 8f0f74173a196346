"""Builds measured rules into the library, and finds the instances that a list of shapes needs."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from octile_gen.families.tuned import FALLBACKS, Tuned, from_name
from octile_gen.instance import GemmInstance, Instance, Source
from octile_gen.rules.files import FORMAT, Rule, RuleFile, read_rules
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

MEASURED = Path(__file__).with_name("measured")
COST_WEIGHTS = MEASURED / "cost_weights.json"
COST_TREES = MEASURED / "cost_trees.json"
_NEIGHBOURS = 3
_BORROWED_MARGIN = 1.02  # a tie goes to the instance that was measured


def default_rules() -> dict[str, RuleFile]:
    return {path.name: read_rules(path) for path in sorted(MEASURED.glob("*.rules"))}


def rules_source(instances: Sequence[Instance], path: Path | None) -> Source:
    """The user's rules in `path`, then Octile's own, without those for absent instances."""
    names = {instance.name for instance in instances}
    files = [(origin, file, True) for origin, file in default_rules().items()]
    if path is not None:
        given = read_rules(path)
        for kernel in sorted({rule.choice.kernel for rule in given.rules} - names):
            message = f"{path}: ignoring the rules for {kernel!r}, which this build lacks"
            print(f"warning: {message}", file=sys.stderr)
        files.insert(0, (path.name, given, False))
    rendered = [(origin, _built_in(file, names), is_default) for origin, file, is_default in files]
    trees = json.loads(COST_TREES.read_text())
    context = {"files": rendered, "costs": _cost_weights(instances), "trees": trees}
    return Source("rules.cpp", "rules.cpp.j2", context=context)


def _built_in(file: RuleFile, names: set[str]) -> list[str]:
    """The rules for these instances, each on the line that it came from, which plans cite."""
    rules = [rule if rule and rule.choice.kernel in names else "" for _, rule in file.lines[1:]]
    lines = [f"octile-rules {FORMAT}", *rules, f"card {file.card}", f"sms {file.sms}"]
    return [f"{line}\n" for line in lines]


def _cost_weights(instances: Sequence[Instance]) -> list[tuple[str, list[float]]]:
    """For each GEMM instance in order. One that was never measured borrows its nearest kin's.

    The tuner measures e4m3, and e5m2 runs no differently.
    """
    weights = json.loads(COST_WEIGHTS.read_text())
    measured = list(filter(None, map(from_name, weights)))

    def weights_of(instance: GemmInstance) -> list[float]:
        if own := weights.get(instance.name.replace("e5m2", "e4m3")):
            return own
        if not isinstance(instance, Tuned):
            return weights["unmeasured"]
        nearest = min(measured, key=lambda other: _unlikeness(instance, other))
        return [round(_BORROWED_MARGIN * weight, 4) for weight in weights[nearest.name]]

    return [(each.name, weights_of(each)) for each in instances if isinstance(each, GemmInstance)]


def _unlikeness(one: Tuned, other: Tuned) -> tuple[bool, float]:
    """The cost terms already grow with the tile, so the weights depend most on the form.

    One that can split K needs weights that were fitted to splits, too.
    """
    ratios = (
        one.kernel.rows / other.kernel.rows,
        one.kernel.columns / other.kernel.columns,
        one.ctas_per_sm / other.ctas_per_sm,
    )
    distance = sum(abs(math.log(ratio)) for ratio in ratios)
    distance += 0.25 * (one.cluster != other.cluster)
    distance += 0.25 * (not set(one.schedules) <= set(other.schedules))
    return one.kernel.form != other.kernel.form, distance


def instances_for(
    shapes: Sequence[Shape], instances: Sequence[Instance], path: Path | None = None
) -> list[Instance]:
    """The winners of each shape or of its nearest measured ones, the fallbacks, and the casts."""
    files = [*default_rules().values(), *([read_rules(path)] if path else [])]
    rules = [rule for file in files for rule in file.rules]
    wanted = set(FALLBACKS)
    for shape in shapes:
        wanted.update(rule.choice.kernel for rule in _nearest(shape, rules))
    return [each for each in instances if each.name in wanted or not isinstance(each, GemmInstance)]


def _nearest(shape: Shape, rules: Sequence[Rule]) -> list[Rule]:
    def kind(each: Shape) -> tuple[bool, int]:
        return each.layout in ROW_GROUPED_LAYOUTS, each.granularity[1]

    def distance(rule: Rule) -> float:
        other = rule.shape
        ratios = (
            shape.m / other.m,
            shape.n * shape.groups / (other.n * other.groups),
            shape.k / other.k,
        )
        # M decides the kind of tile, so it counts the most.
        return math.hypot(
            *(weight * math.log(x) for weight, x in zip((3, 1, 0.5), ratios, strict=True))
        )

    alike = [rule for rule in rules if kind(rule.shape) == kind(shape)]
    exact = [rule for rule in alike if rule.shape == shape]
    return exact or sorted(alike, key=distance)[:_NEIGHBOURS]
