"""Fits the weights of the GEMM's cost terms, and the trees that correct their sum."""

import ctypes
import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from benchmarks.cost_model import boosting
from benchmarks.cost_model.probe import Probe
from benchmarks.cost_model.samples import Array, Mask, Times
from octile_gen import space
from octile_gen.catalog.families.base import GemmInstance
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import RuleFile

_FEWEST_SHAPES_FOR_TREES = 2000
_TREES = 100
# A weight's prior counts as the square of this many samples, by where the weight comes from.
_MEASURED_PULL, _BORROWED_PULL = 3.0, 0.3


@dataclasses.dataclass(frozen=True)
class GemmModel:
    """The samples of one format. Features are NaN for those that the trees don't correct."""

    times: Times
    kernels: NDArray[np.str_]
    terms: Array
    features: Array

    @classmethod
    def of(cls, library: ctypes.CDLL, files: Sequence[RuleFile], format: str) -> "GemmModel":
        found = (Probe(library, file).gemm_terms() for file in files)
        terms, features = map(np.concatenate, zip(*found, strict=True))
        kernels = np.array([rule.choice.kernel for file in files for rule in file.rules])
        known = np.isfinite(terms[:, 0])
        return cls(Times.of(files).where(known), kernels[known], terms[known], features[known])

    def estimates(self, costs: Costs) -> Array:
        return self._sums(costs) * self._corrections(costs)

    def fit(self, prior: Costs, keep: Mask) -> Costs:
        """Trees need many shapes. With fewer, the weights are fitted under the prior's trees."""
        own = GemmModel(
            self.times.where(keep), self.kernels[keep], self.terms[keep], self.features[keep]
        )
        corrected = np.isfinite(own.features[:, 0])
        times = own.times.where(corrected)
        if times.shape_count < _FEWEST_SHAPES_FOR_TREES:
            return own._fit_weights(prior)
        costs = own._fit_weights(dataclasses.replace(prior, trees=[]))
        errors = np.log(times.us / own._sums(costs)[corrected])
        features = own.features[corrected]
        trees = boosting.fit(features, errors, times.importance(), times.shapes, _TREES)
        return dataclasses.replace(
            costs, trees=[[t.features, t.thresholds, t.leaves] for t in trees]
        )

    def _weights(self, costs: Costs) -> Array:
        """A row for each sample."""
        names, rows = np.unique(self.kernels, return_inverse=True)
        return np.array([costs.weights_of(_instance(name)) for name in names])[rows]

    def _sums(self, costs: Costs) -> Array:
        return np.asarray((self.terms * self._weights(costs)).sum(axis=1))

    def _corrections(self, costs: Costs) -> Array:
        logarithms = boosting.predict([boosting.Tree(*t) for t in costs.trees], self.features)
        return np.exp(np.where(np.isfinite(self.features[:, 0]), logarithms, 0))

    def _fit_weights(self, prior: Costs) -> Costs:
        """Minimizes relative errors: by one shift for a whole family, and then for each instance.

        No weight is negative, since such weights run wild on shapes unlike the samples.
        """
        from scipy.optimize import nnls

        targets, starts = self.times.importance(), self._weights(prior)
        rows = self.terms * (self._corrections(prior) * targets / self.times.us)[:, None]
        families = np.char.partition(self.kernels, "_")[:, 0]
        weights = dict(prior.weights)
        for family in np.unique(families):
            kin = families == family
            typical = np.sqrt((rows[kin] ** 2).sum(0) / np.maximum((rows[kin] > 0).sum(0), 1))
            pull = np.diag(np.where(typical > 0, typical, 1))
            left = targets[kin] - (rows[kin] * starts[kin]).sum(axis=1)
            system = np.vstack([rows[kin], _MEASURED_PULL * pull])
            shift = np.linalg.lstsq(system, np.concatenate([left, np.zeros(len(pull))]))[0]
            for kernel in map(str, np.unique(self.kernels[kin])):
                strength = _MEASURED_PULL if kernel in prior.weights else _BORROWED_PULL
                own, own_pull = self.kernels == kernel, strength * pull
                wanted = np.concatenate([targets[own], own_pull @ (starts[own][0] + shift)])
                weights[kernel] = (
                    nnls(np.vstack([rows[own], own_pull]), wanted)[0].round(4).tolist()
                )
        return dataclasses.replace(prior, weights=weights)


def _instance(name: str) -> GemmInstance:
    instance = space.from_name(name)
    assert isinstance(instance, GemmInstance)
    return instance
