"""Boosted regression trees, in the form that gemm/correction.hpp evaluates."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DEPTH = 6
_BINS = 64
_RATE = 0.2
_PRIOR_WEIGHT = 10.0  # of a leaf's pull towards zero, in samples

Array = NDArray[np.float64]


class Tree(NamedTuple):
    features: list[int]
    thresholds: list[float]
    leaves: list[float]

    def predict(self, rows: Array) -> Array:
        features, thresholds = np.array(self.features), np.array(self.thresholds)
        nodes = np.zeros(len(rows), dtype=np.int64)
        for _ in range(DEPTH):
            nodes = (
                2 * nodes + 1 + (rows[np.arange(len(rows)), features[nodes]] > thresholds[nodes])
            )
        return np.array(self.leaves)[nodes - len(features)]


def predict(trees: list[Tree], rows: Array) -> Array:
    return sum((tree.predict(rows) for tree in trees), np.zeros(len(rows)))


class Grower:
    """Grows trees on fixed rows, each with a weight."""

    def __init__(self, rows: Array, weights: Array) -> None:
        self._weights = weights
        self._edges = [_edges(column) for column in rows.T]
        self._bins = np.array(
            [np.searchsorted(e, c) for e, c in zip(self._edges, rows.T, strict=True)]
        )

    def grow(self, errors: Array) -> Tree:
        """A tree that takes a step towards `errors`."""
        tree = Tree([], [], [])
        nodes = np.zeros(len(errors), dtype=np.int64)  # counted within their level
        weighted = self._weights * errors
        for level in range(DEPTH):
            gains = np.stack(
                [self._gains(nodes * _BINS + b, weighted, 2**level) for b in self._bins], 1
            )
            features, cuts = np.divmod(gains.reshape(2**level, -1).argmax(axis=1), _BINS - 1)
            tree.features.extend(features.tolist())
            tree.thresholds.extend(
                float(self._edges[f][c]) for f, c in zip(features, cuts, strict=True)
            )
            nodes = 2 * nodes + (self._bins[features[nodes], np.arange(len(nodes))] > cuts[nodes])
        totals, weights = (np.bincount(nodes, each, 2**DEPTH) for each in (weighted, self._weights))
        tree.leaves.extend((_RATE * totals / (weights + _PRIOR_WEIGHT)).round(4).tolist())
        return tree

    def _gains(self, cells: NDArray[np.int64], weighted: Array, nodes: int) -> Array:
        """For each node and cut of one feature, how much of the error a split there explains."""
        totals, weights = (
            np.bincount(cells, each, nodes * _BINS).reshape(nodes, _BINS).cumsum(axis=1)
            for each in (weighted, self._weights)
        )
        left = totals**2 / (weights + _PRIOR_WEIGHT)
        right = (totals[:, -1:] - totals) ** 2 / (weights[:, -1:] - weights + _PRIOR_WEIGHT)
        return np.asarray(left + right)[:, :-1]


def _edges(column: Array) -> Array:
    """Cuts just above the quantiles, so that rounding moves no common value across one."""
    quantiles = np.quantile(column, np.arange(1, _BINS) / _BINS, method="lower")
    return np.array([float(f"{value * 1.001:.4g}") for value in quantiles])
