"""The cost models' fitted constants, which `python -m benchmarks fit-costs` writes."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from octile_gen import space
from octile_gen.catalog.families.base import GemmInstance
from octile_gen.catalog.formats import FP8
from octile_gen.files import write_atomically
from octile_gen.rules import MEASURED

_FILES = ("cost_weights.json", "cost_trees.json", "layer_costs.json")
_SIZES = ("ctas_per_sm", "batch_blocks", "warps")  # in a manifest, beside the tile
_BORROWED_MARGIN = 1.02  # so that a tie goes to the instance that was measured


@dataclass(frozen=True)
class Costs:
    weights: dict[str, list[float]]  # of the terms in families/cost_terms.hpp, by instance
    trees: list[list[list[Any]]]  # as in dispatch/cost_model.hpp
    layers: dict[str, dict[str, float]]  # as in host/layer_costs.hpp, by format

    @classmethod
    def read(cls, folder: Path = MEASURED) -> "Costs":
        return cls(*(json.loads((folder / name).read_text()) for name in _FILES))

    def write(self, folder: Path = MEASURED) -> None:
        """Each instance, tree and constant gets a line, so that a diff shows what changed."""
        weights = (f"  {json.dumps(name)}: {json.dumps(w)}" for name, w in self.weights.items())
        trees = (json.dumps(tree, separators=(",", ":")) for tree in self.trees)
        texts = (
            "{\n" + ",\n".join(weights) + "\n}",
            "[\n" + ",\n".join(trees) + "\n]",
            json.dumps(self.layers, indent=2),
        )
        for name, text in zip(_FILES, texts, strict=True):
            write_atomically(folder / name, f"{text}\n".encode())

    def layer_costs_of(self, format: str) -> dict[str, float]:
        """A format that was never measured is decoded in registers too, so it borrows MXFP4's."""
        return self.layers.get(format, self.layers["mxfp4"])

    def weights_of(self, instance: GemmInstance) -> list[float]:
        """An instance that was never measured borrows from the most similar one that was."""
        # Only e4m3 is measured, since e5m2 runs no differently.
        if own := self.weights.get(instance.name.replace("e5m2", "e4m3")):
            return own
        kin = [each for each in self._measured if each.family == instance.family]
        if not kin:  # the cost model doesn't cover its family
            return []
        nearest = min(kin, key=lambda other: _unlikeness(instance, other))
        return [round(_BORROWED_MARGIN * weight, 4) for weight in self.weights[nearest.name]]

    @cached_property
    def _measured(self) -> list[GemmInstance]:
        return [
            each for each in map(space.from_name, self.weights) if isinstance(each, GemmInstance)
        ]


def _unlikeness(one: GemmInstance, other: GemmInstance) -> tuple[float, ...]:
    """The cost terms already grow with the tile, so the weights depend most on the kind of kernel.

    An instance that can split K needs weights that were fitted to splits, too.
    """
    ours, theirs = one.manifest(), other.manifest()
    sizes = [(ours[key], theirs[key]) for key in _SIZES if key in ours]
    distance = sum(
        abs(math.log(a / b)) for a, b in (*zip(one.tile, other.tile, strict=True), *sizes)
    )
    distance += 0.25 * (one.cluster != other.cluster)
    distance += 0.25 * (not set(one.schedules) <= set(other.schedules))
    return (
        other.only_in_layers and not one.only_in_layers,
        other.format not in (FP8, one.format),
        *(ours.get(key) != theirs.get(key) for key in ("form", "format", "epilogue")),
        distance,
    )
