"""Fits the dispatcher's cost models to samples, and rewrites the generator's measured constants.

The result depends only on the samples and on the prior. GEMMs, expert layers, the direct kernels
and those for uncast input are fitted apart, for each format. A part's fit replaces its prior only
if it chooses clearly better on shapes that were left out of the fit. For uncast input it always
does, since that prior is only a starting point.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.cost_model.gemm_model import GemmModel
from benchmarks.cost_model.layer_model import DIRECT_FAMILY, UNCAST_FAMILIES, LayerModel
from benchmarks.cost_model.probe import BUILD, compile_probe
from benchmarks.cost_model.samples import Array, is_widened, read_samples
from octile_gen.catalog.formats import FORMATS
from octile_gen.rules import MEASURED
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import Rule, RuleFile
from octile_gen.shapes import ExpertLayer

DATA = Path(__file__).resolve().with_name("data")
_FOLDS = 3
_FEWEST_SHAPES = 30
_SMALLEST_GAIN = 0.01  # a smaller one moves many plans both ways, and may not hold on other cards
_POOR = 1.15  # a choice that takes this long, over the best

Model = GemmModel | LayerModel
_KINDS: dict[str, Callable[..., Model]] = {
    "GEMMs": GemmModel.of,
    "layers": LayerModel,
    "direct": functools.partial(LayerModel, families=DIRECT_FAMILY),
    "uncast": functools.partial(LayerModel, families=UNCAST_FAMILIES),
}


def models(files: Sequence[RuleFile], build: Path) -> Iterator[tuple[str, Model]]:
    """One for each part that has samples."""
    library = compile_probe(build)
    for kind, model in _KINDS.items():
        for format in FORMATS:
            own = [
                dataclasses.replace(file, rules=rules)
                for file in files
                if (rules := _samples_of(file, kind, format))
            ]
            if own:
                yield f"{format} {kind}", model(library, own, format)


def _samples_of(file: RuleFile, kind: str, format: str) -> tuple[Rule, ...]:
    """The direct kernels are fitted beside the other plans of the layers that they can run."""
    own = tuple(rule for rule in file.rules if _part(rule) == (kind, format))
    if kind != "direct":
        return own
    shapes = {rule.shape for rule in own}
    return tuple(rule for rule in file.rules if rule.shape in shapes and _part(rule))


def _part(rule: Rule) -> tuple[str, str] | None:
    """None for a sample that tells nothing: one without a time, with a raster, or widened."""
    if rule.us <= 0 or getattr(rule.choice, "raster", "heuristic") != "heuristic":
        return None
    if rule.choice.kernel.startswith(UNCAST_FAMILIES):
        return "uncast", rule.shape.format
    if rule.choice.kernel.startswith(DIRECT_FAMILY):
        return "direct", rule.shape.format
    if is_widened(rule):
        return None
    return "layers" if isinstance(rule.shape, ExpertLayer) else "GEMMs", rule.shape.format


def held_out_regrets(model: Model, prior: Costs) -> Array:
    """Each shape's regret, under a fit to other shapes."""
    estimates = np.zeros(len(model.times.us))
    for fold in range(_FOLDS):
        held = model.times.shapes % _FOLDS == fold
        estimates[held] = model.estimates(model.fit(prior, ~held))[held]
    return model.times.regrets(estimates)


def is_clearly_better(new: Array, old: Array) -> bool:
    """Whether the mean regret surely falls by `_SMALLEST_GAIN`, with no more poor choices."""
    gains = old - new
    significant = gains.mean() > _SMALLEST_GAIN + 2 * gains.std(ddof=1) / math.sqrt(len(gains))
    return bool(significant and (new > _POOR).sum() <= (old > _POOR).sum())


def _summary(regrets: Array) -> str:
    poor = f"{(regrets > _POOR).mean():.1%} over {_POOR}x"
    return f"{regrets.mean():.3f}x the best time in the mean, {poor}, {regrets.max():.2f}x at worst"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("samples", nargs="*", type=Path, help="more samples, from sample-costs or the tuner")
    add("--data", type=Path, default=DATA, metavar="DIR", help="the prior, and samples to read")
    add("--out", type=Path, default=MEASURED, metavar="DIR", help="where to write the constants")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the generator's build folder")


def run(options: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("scipy", "sklearn"))):
        raise ValueError("the fit needs SciPy and scikit-learn: pip install -e '.[refit]'")
    if not options.out.is_dir():
        raise ValueError(f"--out is {options.out}, which is no folder; create it")
    kept = sorted([*options.data.glob("*.samples"), *options.data.glob("*.samples.xz")])
    paths = map(Path.resolve, [*kept, *options.samples])
    files, costs = [*map(read_samples, dict.fromkeys(paths))], Costs.read(options.data)
    for name, model in models(files, options.build):
        print(f"{name}: {len(model.times.us)} samples of {model.times.shape_count} shapes")
        if model.times.shape_count < _FEWEST_SHAPES:
            print(f"  keeping the prior, since a fit needs {_FEWEST_SHAPES} shapes")
            continue
        old, new = model.times.regrets(model.estimates(costs)), held_out_regrets(model, costs)
        print(f"  the prior's choice takes {_summary(old)}")
        print(f"  a fit to other shapes:   {_summary(new)}")
        if name.endswith("uncast") or is_clearly_better(new, old):
            costs = model.fit(costs, np.ones(len(model.times.us), bool))
            print("  taking the fit")
        else:
            print("  keeping the prior")
    costs.write(options.out)
    return 0
