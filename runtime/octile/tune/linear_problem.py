"""A random packed 4-bit weight and its input, as the tuner times and checks a linear."""

import copy
import functools
import math

import torch
from torch import Tensor

import octile
from octile.formats import read_weight
from octile.tune import timing
from octile.tune.problems import (
    MOST_SETS,
    TOLERANCE,
    Call,
    as_served,
    random_weight,
    sample_of,
    served_options,
)
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import Shape

_CAST_TOLERANCE = 5e-2  # rounding both operands to e4m3 errs by under 4e-2
_CHECKED_ROWS = 32


class LinearProblem:
    """Equal copies of the weight, enough to keep L2 cold. Calls have this `cast_input`."""

    def __init__(
        self,
        shape: Shape,
        cast_input: bool = False,
        device: str = "cuda",
        zero_points: bool = False,
    ) -> None:
        self.shape, self.cast_input = shape, cast_input
        self.tolerance = _CAST_TOLERANCE if cast_input else TOLERANCE
        self.flops = 2 * shape.m * shape.n * shape.k
        weight_bytes = shape.n * FORMATS[shape.format].data_bytes(shape.k)
        self.bytes = weight_bytes + 2 * shape.m * (shape.k + shape.n)
        self.sets = min(timing.streamed_set_count(weight_bytes), MOST_SETS)
        weight = random_weight(shape.format, (shape.n, shape.k), device, zero_points=zero_points)
        self._weight = read_weight("weight", as_served(weight))
        self._copies = [self._weight.map(torch.clone) for _ in range(self.sets)]
        draw = torch.Generator(device).manual_seed(shape.m)
        self._x = torch.randn(shape.m, shape.k, generator=draw, device=device).bfloat16()

    def fed(self) -> tuple["LinearProblem", Feed]:
        """The same problem, and the feed that rewrites its input."""
        feed = Feed([(self._x,)] * self.sets)
        other = copy.copy(self)
        other._x = feed.tensors[0]
        return other, feed

    def call(self, options: octile.Options | None = None) -> Call:
        """Octile's public call on copy `i` of the weight."""
        x, copies, options = self._x, self._copies, served_options(options, self.cast_input)
        return lambda i: octile.quantized_linear(x, copies[i], options=options)

    def plan(self, options: octile.Options | None = None) -> octile.Plan:
        shape, options = self.shape, served_options(options, self.cast_input)
        return octile.explain(
            shape.m, shape.n, shape.k, a_dtype="bfloat16", b_format=shape.format, options=options
        )

    def error(self, call: Call) -> float:
        """The relative L2 error on sampled rows; infinite if any element was left unwritten."""
        call(0).fill_(math.nan)  # the allocator gives this memory to the next call
        result, (rows, expected) = call(0), self._expected
        error = (result[rows].double() - expected).norm() / expected.norm()
        value = float(error + 0 * result.sum(dtype=torch.float32))
        return value if math.isfinite(value) else math.inf

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        rows = torch.tensor(sample_of(self.shape.m, _CHECKED_ROWS), device=self._x.device)
        return rows, self._x[rows].double() @ self._weight.values(torch.float64).T
