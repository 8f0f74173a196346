"""Turns samples of named 4-bit shapes into rules, in place of the tuner, which takes far longer.

A sample is a rough time, so the cost model's choice stays unless a rival is clearly faster.
"""

import argparse
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.cost_model.probe import BUILD, Probe, compile_probe
from benchmarks.cost_model.samples import is_widened, read_samples
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import Rule
from octile_gen.rules.writing import add_rules, earlier_rules
from octile_gen.shapes.files import read_shape_file

_SMALLEST_GAIN = 0.02


def winners(estimates: Mapping[Rule, float]) -> Iterator[Rule]:
    """One shape's rules, from its samples: the fastest if that casts, and the fastest uncast.

    A widened weight has no rule, and wins only where there is none for an instance that casts.
    """

    def fastest(samples: list[Rule]) -> Rule:
        modelled = min(samples, key=estimates.__getitem__)
        return min(samples, key=lambda each: each.us * (1 + _SMALLEST_GAIN * (each != modelled)))

    uncast = [each for each in estimates if "e4m3" not in "".join(each.choice.kernels)]
    if uncast:
        if (best := fastest([*estimates])) not in uncast and not is_widened(best):
            yield best
        yield fastest(uncast)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("samples", type=Path, help="from sample-costs with the same --shapes")
    add("--shapes", type=Path, required=True, metavar="FILE", help="those that get rules")
    add("--out", type=Path, required=True, metavar="FILE", help="its rules for them are replaced")
    add("--build", type=Path, default=BUILD, metavar="DIR", help="the generator's build folder")


def run(options: argparse.Namespace) -> int:
    file, shapes = read_samples(options.samples), read_shape_file(options.shapes)
    earlier = earlier_rules(options.out, dataclasses.replace(file, rules=()))
    library, costs = compile_probe(options.build), Costs.read()
    rules: list[Rule] = []
    for shape in dict.fromkeys(shapes):
        if not shape.is_uncast:
            raise ValueError(f"{shape} has no 4-bit linear or layer; use the tuner for it")
        own = tuple(each for each in file.rules if each.shape == shape)
        modelled = dataclasses.replace(file, rules=tuple(r for r in own if not is_widened(r)))
        us = Probe(library, modelled).layer_estimates(shape.format, costs.layers[shape.format])
        # An instance that the library lacks has no estimate.
        estimates = {r: each for r, each in zip(modelled.rules, us, strict=True) if each > 0}
        rules += winners(estimates | dict.fromkeys(filter(is_widened, own), math.inf))
    if not (ruled := {rule.shape for rule in rules}):
        raise ValueError(f"{options.samples} has no samples of those shapes; sample with --shapes")
    replaced = {rule for rule in earlier if rule.shape in ruled}
    add_rules(options.out, dataclasses.replace(file, rules=tuple(rules)), replaced, replace=True)
    print(f"Wrote {len(rules)} rules for {len(ruled)} of {len(shapes)} shapes to {options.out}")
    return 0
