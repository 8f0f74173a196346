"""Measured times of several choices for each shape, and how well estimates choose among them."""

import dataclasses
import lzma
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octile_gen.rules.files import MOST_BYTES, Rule, RuleFile, parse_rules, read_rules
from octile_gen.shapes import Shape

PEAK_BYTES_PER_US = {"NVIDIA H100 80GB HBM3": 3.352e6, "NVIDIA H200": 4.814e6}
# Rules don't tell weights with zero points, so their samples have this on the `library` line.
ZERO_POINTS = "zero-points"
_NEAR = 0.3  # a sample this much slower than its shape's best counts half

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


def read_samples(path: Path) -> RuleFile:
    """A file from the sampler or the tuner, which may be compressed with xz."""
    if path.suffix == ".xz":
        try:
            with lzma.open(path) as stream:
                file = parse_rules(stream.read(MOST_BYTES + 1), str(path))
        except (lzma.LZMAError, EOFError) as error:
            raise ValueError(f"{path} is no whole xz file: {error}") from None
    else:
        file = read_rules(path)
    if file.card not in PEAK_BYTES_PER_US:
        raise ValueError(
            f"{path} is from {file.card}, whose peak memory rate is unknown; "
            f"add it to PEAK_BYTES_PER_US in {__file__}"
        )
    return file


def is_widened(rule: Rule) -> bool:
    """Whether an FP8 instance ran a 4-bit linear."""
    shape = rule.shape
    return isinstance(shape, Shape) and shape.is_uncast and shape.format not in rule.choice.kernel


@dataclasses.dataclass(frozen=True)
class Times:
    shapes: NDArray[np.int64]  # numbered from 0, with another number for a shape on another card
    us: Array

    @classmethod
    def of(cls, files: Sequence[RuleFile]) -> "Times":
        numbers: dict[object, int] = {}
        rules = [(file.card, rule) for file in files for rule in file.rules]
        shapes = [numbers.setdefault((card, rule.shape), len(numbers)) for card, rule in rules]
        return cls(np.array(shapes, np.int64), np.array([rule.us for _, rule in rules]))

    @property
    def shape_count(self) -> int:
        return len(np.unique(self.shapes))

    def where(self, keep: Mask) -> "Times":
        return Times(np.unique(self.shapes[keep], return_inverse=True)[1], self.us[keep])

    def lowest(self, values: Array) -> NDArray[np.int64]:
        """For each shape, the index of its sample with the lowest value."""
        order = np.lexsort((values, self.shapes))
        return order[np.unique(self.shapes[order], return_index=True)[1]]

    def importance(self) -> Array:
        """Each sample's weight in a fit, which is highest for the choices that nearly win."""
        best = self.us[self.lowest(self.us)][self.shapes]
        return 1 / (1 + ((self.us / best - 1) / _NEAR) ** 2)

    def regrets(self, estimates: Array) -> Array:
        """For each shape, the time of the choice with the lowest estimate over the best time."""
        return self.us[self.lowest(estimates)] / self.us[self.lowest(self.us)]
