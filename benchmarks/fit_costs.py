"""Fits the cost model's weights to the tuner's samples, and rewrites the generator's file of them.

python -m benchmarks.fit_costs h100.samples h200.samples
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from octile_gen.rule_files import read_rules
from octile_gen.rules import COST_WEIGHTS

BUILD = Path(__file__).resolve().parent.parent / "emitted/build"
PEAK_BYTES_PER_US = {"NVIDIA H100 80GB HBM3": 3.352e6, "NVIDIA H200": 4.814e6}
_PULL = 0.1  # of an instance's weights towards those of all instances
_NEAR = 0.3  # a sample this much slower than its shape's best counts half
_CAUTION = 1.1  # for an instance without samples
_FOLDS = 5

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Samples:
    shapes: NDArray[np.int64]  # numbered
    kernels: NDArray[np.str_]
    us: Array
    terms: Array

    def where(self, keep: NDArray[np.bool_]) -> "Samples":
        return Samples(self.shapes[keep], self.kernels[keep], self.us[keep], self.terms[keep])

    def best_us(self) -> Array:
        """For each sample, the shortest time of its shape."""
        best = np.full(self.shapes.max() + 1, np.inf)
        np.minimum.at(best, self.shapes, self.us)
        return best[self.shapes]


def _lines(paths: Sequence[Path], build: Path) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "terms"), Path(__file__).with_name("cost_terms.cpp")
        flags = ["-std=c++17", "-Iinclude", "-isystem", "toolchain/cuda", "-o", str(program)]
        libraries = ["liboctile.a", "toolchain/libcudart_static.a", "-ldl", "-lrt", "-pthread"]
        subprocess.run(["g++", *flags, str(source), *libraries], cwd=build, check=True)
        for path in paths:
            peak = PEAK_BYTES_PER_US[read_rules(path).card]
            printed = subprocess.check_output([program, path, str(peak)], text=True)
            yield from (f"{peak},{line}".split() for line in printed.splitlines())


def read_samples(paths: Sequence[Path], build: Path) -> Samples:
    table = np.array(list(_lines(paths, build)))
    shapes = np.unique(table[:, 0], return_inverse=True)[1]
    return Samples(shapes, table[:, 1], table[:, 2].astype(float), table[:, 3:].astype(float))


def _solve(rows: Array, targets: Array) -> Array:
    """Least squares without negative weights, which would run wild on shapes unlike the samples."""
    gram, moments = rows.T @ rows + 1e-9 * np.eye(rows.shape[1]), rows.T @ targets
    weights = np.zeros(len(moments))
    for _ in range(1000):
        for i in range(len(weights)):
            weights[i] = max(0, weights[i] + (moments[i] - gram[i] @ weights) / gram[i, i])
    return weights


def fit(samples: Samples) -> dict[str, Array]:
    """Minimizes relative errors, most of all those of the choices that come near winning."""
    importance = 1 / (1 + ((samples.us / samples.best_us() - 1) / _NEAR) ** 2)
    rows = samples.terms * (importance / samples.us)[:, None]
    common = _solve(rows, importance)
    pull = _PULL * np.diag(np.sqrt((rows**2).sum(axis=0) / np.maximum((rows > 0).sum(axis=0), 1)))
    weights = {"unmeasured": _CAUTION * common}
    for kernel in np.unique(samples.kernels):
        own = samples.kernels == kernel
        targets = np.concatenate([importance[own], pull @ common])
        weights[str(kernel)] = _solve(np.vstack([rows[own], pull]), targets)
    return weights


def losses(samples: Samples, weights: dict[str, Array]) -> dict[int, float]:
    """For each shape, the time of the model's choice over the best."""
    own = np.array([weights.get(kernel, weights["unmeasured"]) for kernel in samples.kernels])
    slowest_first = np.argsort(-(samples.terms * own).sum(axis=1))
    ratios = samples.us / samples.best_us()
    return {int(samples.shapes[i]): float(ratios[i]) for i in slowest_first}


def cross_validate(samples: Samples) -> dict[int, float]:
    found: dict[int, float] = {}
    for fold in range(_FOLDS):
        held = samples.shapes % _FOLDS == fold
        found |= losses(samples.where(held), fit(samples.where(~held)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.fit_costs", description=__doc__.splitlines()[0]
    )
    parser.add_argument("samples", nargs="+", type=Path, help="from the tuner's --samples")
    parser.add_argument("--build", type=Path, default=BUILD, help="the generator's build folder")
    parser.add_argument("--out", type=Path, default=COST_WEIGHTS)
    options = parser.parse_args()
    samples = read_samples(options.samples, options.build)
    ratios = list(cross_validate(samples).values())
    print(f"{len(ratios)} shapes, each left out of its fit: the choice takes ", end="")
    print(f"{np.mean(ratios):.3f}x the best time in the mean, and {max(ratios):.3f}x at worst")
    lines = [
        f"  {json.dumps(name)}: {json.dumps(weights.round(4).tolist())}"
        for name, weights in fit(samples).items()
    ]
    options.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
