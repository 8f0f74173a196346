"""Fits the cost model to the tuner's samples, and rewrites the generator's weights and trees.

python -m benchmarks.fit_costs h100.samples h200.samples
"""

import argparse
import importlib.util
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.cost_model import boosting
from benchmarks.cost_model.boosting import Array
from octile_gen.catalog.formats import DECODED_FORMATS
from octile_gen.rules import MEASURED
from octile_gen.rules.files import read_rules

COST_WEIGHTS, COST_TREES = MEASURED / "cost_weights.json", MEASURED / "cost_trees.json"
BUILD = Path(__file__).resolve().parents[2] / "emitted/build"
PEAK_BYTES_PER_US = {"NVIDIA H100 80GB HBM3": 3.352e6, "NVIDIA H200": 4.814e6}
_PULL = 0.1  # of an instance's weights towards those of all instances
_NEAR = 0.3  # a sample this much slower than its shape's best counts half
_CAUTION = 1.1  # for an instance without samples
_FOLDS = 5
_TREES = 100
_SHORTLIST = 32  # as in dispatch/selector.cpp


@dataclass(frozen=True)
class Samples:
    shapes: NDArray[np.int64]  # numbered
    kernels: NDArray[np.str_]
    us: Array
    terms: Array
    features: Array

    def where(self, keep: NDArray[np.bool_]) -> "Samples":
        return Samples(
            self.shapes[keep],
            self.kernels[keep],
            self.us[keep],
            self.terms[keep],
            self.features[keep],
        )

    @property
    def are_corrected(self) -> NDArray[np.bool_]:
        """Only tuned instances on FP8 weights shape the trees, and are corrected by them."""
        others = [_mx_format(kernel) or kernel.startswith("gemv") for kernel in self.kernels]
        return np.array([not other for other in others], dtype=bool)

    def best_us(self) -> Array:
        """For each sample, the shortest time of its shape."""
        best = np.full(self.shapes.max() + 1, np.inf)
        np.minimum.at(best, self.shapes, self.us)
        return best[self.shapes]

    def importance(self) -> Array:
        """Highest for the choices that come near winning."""
        return 1 / (1 + ((self.us / self.best_us() - 1) / _NEAR) ** 2)

    def estimates(self, weights: dict[str, Array]) -> Array:
        own = np.array([weights.get(kernel, weights["unmeasured"]) for kernel in self.kernels])
        return np.asarray((self.terms * own).sum(axis=1))

    def corrected(self, weights: dict[str, Array], trees: list[boosting.Tree]) -> Array:
        corrections = boosting.predict(trees, self.features) * self.are_corrected
        return self.estimates(weights) * np.exp(corrections)


def _mx_format(kernel: str) -> str:
    return next((name for name in DECODED_FORMATS if kernel.endswith(name)), "")


def _lines(paths: Sequence[Path], build: Path) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "terms"), Path(__file__).with_name("cost_terms.cpp")
        flags = [
            "-std=c++17",
            "-Iinclude",
            "-Isrc",
            "-isystem",
            "toolchain/cuda",
            "-o",
            str(program),
        ]
        libraries = ["liboctile.a", "toolchain/libcudart_static.a", "-ldl", "-lrt", "-pthread"]
        subprocess.run(["g++", *flags, str(source), *libraries], cwd=build, check=True)
        for path in paths:
            peak = PEAK_BYTES_PER_US[read_rules(path).card]
            printed = subprocess.check_output([program, path, str(peak)], text=True)
            yield from (f"{peak},{line}".split() for line in printed.splitlines())


def read_samples(paths: Sequence[Path], build: Path) -> Samples:
    table = np.array(list(_lines(paths, build)))
    problems = [sizes + _mx_format(kernel) for sizes, kernel in table[:, :2]]
    shapes = np.unique(problems, return_inverse=True)[1]
    bar = table[0].tolist().index("|")
    us, terms, features = (
        table[:, part].astype(float) for part in (2, slice(3, bar), slice(bar + 1, None))
    )
    return Samples(shapes, table[:, 1], us, terms, features)


def _solve(rows: Array, targets: Array) -> Array:
    """Least squares without negative weights, which would run wild on shapes unlike the samples."""
    from scipy.optimize import nnls  # only refitting needs it

    return np.asarray(nnls(rows, targets)[0])


def fit(samples: Samples) -> dict[str, Array]:
    """Each instance's weights, which minimize its relative errors.

    Instances without samples keep the weights that they have.
    """
    importance = samples.importance()
    rows = samples.terms * (importance / samples.us)[:, None]
    typical = samples.are_corrected | ~samples.are_corrected.any()
    common = _solve(rows[typical], importance[typical])
    pull = _PULL * np.diag(np.sqrt((rows**2).sum(axis=0) / np.maximum((rows > 0).sum(axis=0), 1)))
    weights = read_model()[0] | (
        {"unmeasured": _CAUTION * common} if samples.are_corrected.any() else {}
    )
    for kernel in np.unique(samples.kernels):
        own = samples.kernels == kernel
        targets = np.concatenate([importance[own], pull @ common])
        weights[str(kernel)] = _solve(np.vstack([rows[own], pull]), targets)
    return weights


def fit_trees(samples: Samples, weights: dict[str, Array]) -> list[boosting.Tree]:
    """An error that all of a shape's choices share changes no decision, so the trees ignore it."""
    if not samples.are_corrected.any():
        return read_model()[1]
    samples = samples.where(samples.are_corrected)
    errors = np.log(samples.us / samples.estimates(weights))
    shapes = np.unique(samples.shapes, return_inverse=True)[1]
    return boosting.fit(samples.features, errors, samples.importance(), shapes, _TREES)


def losses(samples: Samples, weights: dict[str, Array], trees: list[boosting.Tree]) -> list[float]:
    """For each shape, the time of the model's choice over the best."""
    rough, corrected = samples.estimates(weights), samples.corrected(weights, trees)
    found = []
    for shape in np.unique(samples.shapes):
        own = np.flatnonzero(samples.shapes == shape)
        shortlist = own[np.argsort(rough[own])[:_SHORTLIST]]
        choice = shortlist[corrected[shortlist].argmin()]
        found.append(float(samples.us[choice] / samples.us[own].min()))
    return found


def cross_validate(samples: Samples) -> list[float]:
    found = []
    for fold in range(_FOLDS):
        held = samples.shapes % _FOLDS == fold
        weights = fit(rest := samples.where(~held))
        found += losses(samples.where(held), weights, fit_trees(rest, weights))
    return found


def write_model(weights: dict[str, Array], trees: list[boosting.Tree], path: Path) -> None:
    """The weights go to `path`, and the trees beside it."""
    lines = [f"  {json.dumps(name)}: {json.dumps(each.tolist())}" for name, each in weights.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    lines = [json.dumps(tree, separators=(",", ":")) for tree in trees]
    path.with_name(COST_TREES.name).write_text("[\n" + ",\n".join(lines) + "\n]\n")


def read_model(path: Path = COST_WEIGHTS) -> tuple[dict[str, Array], list[boosting.Tree]]:
    weights = {name: np.array(each) for name, each in json.loads(path.read_text()).items()}
    trees = json.loads(path.with_name(COST_TREES.name).read_text())
    return weights, [boosting.Tree(*parts) for parts in trees]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.fit_costs", description=__doc__.splitlines()[0]
    )
    parser.add_argument("samples", nargs="+", type=Path, help="from the tuner's --samples")
    parser.add_argument("--build", type=Path, default=BUILD, help="the generator's build folder")
    parser.add_argument(
        "--out", type=Path, default=COST_WEIGHTS, help="the weights; the trees go beside them"
    )
    options = parser.parse_args(argv)
    if not all(map(importlib.util.find_spec, ("scipy", "sklearn"))):
        parser.error("the fit needs SciPy and scikit-learn: pip install -e '.[refit]'")
    samples = read_samples(options.samples, options.build)
    ratios = np.array(cross_validate(samples))
    print(f"{len(ratios)} shapes, each left out of its fit: the choice takes ", end="")
    print(f"{ratios.mean():.3f}x the best time in the mean, and {ratios.max():.3f}x at worst")
    print(f"{(ratios > 1.15).mean():.1%} of them take over 1.15x")
    weights = {name: each.round(4) for name, each in fit(samples).items()}
    write_model(weights, fit_trees(samples, weights), options.out)
