"""Fits the constants in `layer_costs.json` for one format of the weights."""

import ctypes
import dataclasses
from collections.abc import Sequence

import numpy as np

from benchmarks.cost_model.probe import Probe
from benchmarks.cost_model.samples import Array, Mask, Times
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import RuleFile

# The constants of these families start with their names. The uncast ones serve linears as well.
UNCAST_FAMILIES, DIRECT_FAMILY = ("streaming_", "mixed_"), ("direct_",)
# The first describes users' routers. The others are margins, which break ties between plans.
_KEPT = ("router_skew", "others_margin", "direct_slowdown")
# An error that all of a layer's plans share changes no choice, so most of it is forgiven.
_FORGIVEN_SHARE = 0.75
_PULL = 0.3  # of each constant's logarithm towards the prior's
_OUTLIER = 0.05  # larger relative errors count less than by their squares
_MOST_STEPS = 10


class LayerModel:
    """The constants of `families`, or by default those of no uncast or direct family."""

    def __init__(
        self,
        library: ctypes.CDLL,
        files: Sequence[RuleFile],
        format: str,
        families: tuple[str, ...] = (),
    ) -> None:
        self._format, self._families = format, families
        self._probes = [Probe(library, file) for file in files]
        self._legal = np.isfinite(self._estimates(Costs.read().layer_costs_of(format)))
        self.times = Times.of(files).where(self._legal)

    def estimates(self, costs: Costs) -> Array:
        return self._estimates(costs.layer_costs_of(self._format))[self._legal]

    def fit(self, prior: Costs, keep: Mask) -> Costs:
        """Least squares in the logarithms of the times and of the constants."""
        from scipy.optimize import least_squares

        start, times = prior.layer_costs_of(self._format), self.times.where(keep)
        names, weights = [*filter(self._is_fitted, start)], times.importance()
        total_weights = np.bincount(times.shapes, weights)
        no_margin = {"others_margin": 1.0} if "others_margin" in start else {}

        def constants(logarithms: Array) -> dict[str, float]:
            factors = zip(names, np.exp(logarithms), strict=True)
            return start | {name: start[name] * factor for name, factor in factors}

        def residuals(logarithms: Array) -> Array:
            estimates = self._estimates(constants(logarithms) | no_margin)[self._legal][keep]
            errors = np.log(estimates / times.us)
            shared = np.bincount(times.shapes, weights * errors) / total_weights
            errors -= _FORGIVEN_SHARE * shared[times.shapes]
            return np.concatenate([weights * errors, _PULL * logarithms])

        found = least_squares(
            residuals, np.zeros(len(names)), loss="soft_l1", f_scale=_OUTLIER, max_nfev=_MOST_STEPS
        )
        fitted = constants(found.x)
        rounded = start | {name: float(f"{fitted[name]:.3g}") for name in names}
        return dataclasses.replace(prior, layers=prior.layers | {self._format: rounded})

    def _is_fitted(self, name: str) -> bool:
        if name in _KEPT:
            return False
        if self._families:
            return name.startswith(self._families)
        return not name.startswith(UNCAST_FAMILIES + DIRECT_FAMILY)

    def _estimates(self, constants: dict[str, float]) -> Array:
        parts = [probe.layer_estimates(self._format, constants) for probe in self._probes]
        return np.concatenate(parts)
