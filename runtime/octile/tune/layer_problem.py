"""Random weights and routings for one expert layer, as the tuner times and checks it."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

import octile
from octile import reference
from octile.formats import Weight
from octile.tune import timing
from octile.tune.problems import Call, as_served, format_name, random_weight, served_options
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import ExpertLayer

_CHECKED_TOKENS = 8
_MOST_SETS = 32
# Sums in another order move a few activations by an FP8 step, which errs by about 1e-2 in all.
# Rounding 4-bit weights and their inputs to e4m3 errs by up to 7e-2, and a wrong scale, tile or
# expert by 1e-1 or more.
_TOLERANCE, _CAST_TOLERANCE = 4e-2, 9e-2
_COPIED_PER_COLD_BYTE = 16  # random routings overlap, so the copies far outsize what a pass reads


@functools.lru_cache(maxsize=1)
def weight_copies(
    layer: ExpertLayer, format: str, device: str, zero_points: bool = False
) -> list[tuple[Weight, Weight]]:
    """Pairs of `gate_up` and `down`. They are cached, so that a model's token counts share them."""
    experts, hidden, inner = layer.experts, layer.hidden, layer.inner

    count = _COPIED_PER_COLD_BYTE * timing.COLD_BYTES // (3 * experts * hidden * inner) + 1

    def copies(n: int, k: int) -> list[Weight]:
        weight = random_weight(format, (experts, n, k), device, layer.granularity[1], zero_points)
        others = (weight.map(torch.clone) for _ in range(1, min(count, _MOST_SETS)))
        return [as_served(weight), *map(as_served, others)]

    return list(zip(copies(2 * inner, hidden), copies(hidden, inner), strict=True))


class LayerProblem:
    """Sets of routed tokens in `feed`, enough to find the experts' weights cold.

    With `per_row` FP8 weights have one scale for each row. `skew` is the deviation of the experts'
    popularity, which is added to scores of deviation 1; at 0 the routing is even. Calls on 4-bit
    weights have this `cast_input`.
    """

    def __init__(
        self,
        layer: ExpertLayer,
        device: str = "cuda",
        per_row: bool = False,
        skew: float = 0,
        cast_input: bool = False,
        zero_points: bool = False,
    ) -> None:
        self.shape, self.cast_input = layer, cast_input
        self.tolerance = _CAST_TOLERANCE if cast_input else _TOLERANCE
        self._format = "per_row" if per_row else format_name(layer.format)
        expert_elements = 3 * layer.hidden * layer.inner
        self.flops = 2 * layer.tokens * layer.top_k * expert_elements
        read_bytes = FORMATS[layer.format].data_bytes(layer.gemms()[0].groups * expert_elements)
        self.sets = min(timing.streamed_set_count(read_bytes), _MOST_SETS)
        self._weights = weight_copies(
            dataclasses.replace(layer, tokens=1), self._format, device, zero_points
        )
        generator = torch.Generator(device).manual_seed(layer.tokens)
        # One rank's experts may be fewer than top_k.
        columns = max(layer.experts, layer.top_k)
        popularity = skew * torch.randn(columns, generator=generator, device=device)
        self.feed = Feed([self._inputs(generator, popularity) for _ in range(self.sets)])
        self._out = torch.empty_like(self.feed.tensors[0])

    def call(self, options: octile.Options | None = None) -> Call:
        """Octile's public call on what `feed` holds, with set `i`'s copy of the weights."""
        (x, ids, weights), copies, out = self.feed.tensors, self._weights, self._out
        options = self._served(options)
        return lambda i: octile.fused_moe(
            x, *copies[i % len(copies)], ids, weights, out=out, options=options
        )

    def plan(self, options: octile.Options | None = None) -> octile.MoePlan:
        layer, block_rows = self.shape, (self.shape.granularity[1], self.shape.granularity[1])
        sizes = layer.tokens, layer.experts, layer.hidden, layer.inner, layer.top_k
        return octile.explain_moe(
            *sizes, options=self._served(options), block_rows=block_rows, weight_format=self._format
        )

    def error(self, call: Call) -> float:
        """The relative L2 error of set 0 on sampled tokens; infinite if any token is unwritten."""
        fed = self.feed.before(call)
        fed(1)  # or the workspace could still hold another plan's right results for set 0
        self._out.fill_(math.nan)
        fed(0)
        rows, expected = self._expected
        error = (self._out[rows].float() - expected).norm() / expected.norm()
        value = float(error + 0 * self._out.sum(dtype=torch.float32))
        return value if math.isfinite(value) else math.inf

    def _served(self, options: octile.Options | None) -> octile.Options | None:
        return served_options(options, self.cast_input) if self.shape.is_uncast else options

    @functools.cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        """Some tokens of set 0, which `feed` must hold, and their right results."""
        (x, ids, weights), tokens = self.feed.tensors, self.shape.tokens
        rows = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).round().long()
        rows = rows.to(x.device)
        result = reference.fused_moe(x[rows], *self._weights[0], ids[rows], weights[rows])
        return rows, result.float()

    def _inputs(self, generator: torch.Generator, popularity: Tensor) -> list[Tensor]:
        layer = self.shape

        def normal(columns: int) -> Tensor:
            return torch.randn(layer.tokens, columns, generator=generator, device=generator.device)

        scores, ids = (normal(len(popularity)) + popularity).topk(layer.top_k)
        return [normal(layer.hidden).bfloat16(), (ids % layer.experts).int(), scores.softmax(-1)]
