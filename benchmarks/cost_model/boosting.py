"""Boosted regression trees, in the form that dispatch/cost_model.hpp evaluates."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.cost_model.samples import Array

DEPTH = 6
_NODES = 2**DEPTH - 1
_RATE = 0.2
_TREES_PER_ROUND = 10
_SMALLEST_LEAF = 10  # samples


class Tree(NamedTuple):
    """A full binary tree: node i leads to 2i + 1, or above its threshold to 2i + 2."""

    features: list[int]
    thresholds: list[float]
    leaves: list[float]

    def predict(self, rows: NDArray[np.float32]) -> Array:
        features, thresholds = np.array(self.features), np.array(self.thresholds, np.float32)
        nodes = np.zeros(len(rows), dtype=np.int64)
        for _ in range(DEPTH):
            above = rows[np.arange(len(rows)), features[nodes]] > thresholds[nodes]
            nodes = 2 * nodes + 1 + above
        return np.array(self.leaves)[nodes - _NODES]


def predict(trees: list[Tree], rows: Array) -> Array:
    single = rows.astype(np.float32)  # the library compares in single precision
    return sum((tree.predict(single) for tree in trees), np.zeros(len(rows)))


def fit(
    rows: Array, errors: Array, weights: Array, groups: NDArray[np.int64], count: int
) -> list[Tree]:
    """`count` trees that predict `errors`, but for an offset that each group of rows shares."""
    from sklearn.ensemble import GradientBoostingRegressor  # only refitting needs it

    model = GradientBoostingRegressor(
        learning_rate=_RATE,
        max_depth=DEPTH,
        min_samples_leaf=_SMALLEST_LEAF,
        max_features=0.3,
        init="zero",
        warm_start=True,
        random_state=0,
    )
    left = errors
    for grown in range(0, count, _TREES_PER_ROUND):
        # The offsets are estimated again from what the trees so far leave unexplained.
        offsets = np.bincount(groups, weights * left) / np.bincount(groups, weights)
        model.set_params(n_estimators=min(grown + _TREES_PER_ROUND, count))
        model.fit(rows, errors - offsets[groups], sample_weight=weights)
        left = errors - model.predict(rows)
    return [_filled_out(estimator.tree_) for estimator in model.estimators_[:, 0]]


def _filled_out(sparse: Any) -> Tree:
    """One of scikit-learn's trees at full depth: an early leaf repeats in all its descendants."""
    tree, level = Tree([], [], []), [0]
    for _ in range(DEPTH):
        below: list[int] = []
        for node in level:
            children = [sparse.children_left[node], sparse.children_right[node]]
            is_leaf = children[0] == children[1]
            tree.features.append(0 if is_leaf else int(sparse.feature[node]))
            tree.thresholds.append(0.0 if is_leaf else float(f"{sparse.threshold[node]:.7g}"))
            below += [node, node] if is_leaf else children
        level = below
    tree.leaves.extend((_RATE * sparse.value[level, 0, 0]).round(4).tolist())
    return tree
