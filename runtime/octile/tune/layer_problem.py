"""Random weights and routings for one expert layer, as the tuner times and checks it."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import octile
from octile import reference
from octile.scaled import Scaled, ceil_div
from octile.tune import timing
from octile.tune.problems import BLOCK, FORMAT_NAMES, as_mx, random_operand
from octile.tune.timing_in_model import Feed
from octile_gen.shapes import ExpertLayer

# Sums in another order move a few activations by an FP8 step, which errs by about 1e-2 in all.
# A wrong scale, tile or expert errs by 1e-1 or more.
TOLERANCE = 4e-2
_CHECKED_TOKENS = 8
_MOST_SETS = 32
_COPIED_PER_COLD_BYTE = 16  # random routings overlap, so the copies far outsize what a pass reads
_PATTERN = (1021, 4112)  # with prime factors that keep its repeats from lining up with experts

LayerCall = Callable[[int], Tensor]


@functools.lru_cache(maxsize=1)
def weight_copies(
    experts: int, hidden: int, inner: int, block_rows: int, device: str, format: str = "fp8"
) -> list[tuple[Scaled, Scaled]]:
    """Pairs of `gate_up` and `down`. A model's token counts share them."""
    pattern = random_operand(_PATTERN, BLOCK, torch.device(device)).data
    deviation = float(pattern[0].float().std())
    generator = torch.Generator(device).manual_seed(experts)

    def weight(rows: int, k: int) -> Scaled:
        # Repeating a pattern is many times faster than drawing gigabytes.
        size = experts * rows * (k // 2 if format == "mxfp4" else k)
        flat = pattern.view(torch.uint8).flatten()
        data = flat.repeat(size // len(flat) + 1) if size > len(flat) else flat.clone()
        if format != "fp8":
            return as_mx(format, data[:size].view(experts, rows, -1), math.sqrt(1 / k), generator)
        scale = torch.empty(experts, ceil_div(rows, block_rows), ceil_div(k, BLOCK), device=device)
        scale.uniform_(0.5, 1.5, generator=generator).div_(deviation * math.sqrt(k))
        return Scaled(data[:size].view(pattern.dtype).view(experts, rows, k), scale)

    count = _COPIED_PER_COLD_BYTE * timing.COLD_BYTES // (3 * experts * hidden * inner) + 1
    return [
        (weight(2 * inner, hidden), weight(hidden, inner)) for _ in range(min(count, _MOST_SETS))
    ]


class LayerProblem:
    """Sets of evenly routed tokens in `feed`, enough to find the experts' weights cold."""

    def __init__(self, layer: ExpertLayer, device: str = "cuda") -> None:
        self.layer = layer
        expert_elements = 3 * layer.hidden * layer.inner
        self.flops = 2 * layer.tokens * layer.top_k * expert_elements
        self.sets = min(timing.set_count(layer.gemms()[0].groups * expert_elements), _MOST_SETS)
        self._block_rows = layer.granularity[1]
        self._weights = weight_copies(
            layer.experts, layer.hidden, layer.inner, self._block_rows, device, layer.format
        )
        generator = torch.Generator(device).manual_seed(layer.tokens)
        self.feed = Feed([self._inputs(generator) for _ in range(self.sets)])
        x, ids, weights = self.feed.tensors
        self._out = torch.empty_like(x)
        checked = torch.linspace(0, layer.tokens - 1, min(layer.tokens, _CHECKED_TOKENS))
        self._checked = rows = checked.round().long().to(device)
        gate_up, down = self._weights[0]
        self._expected = reference.fused_moe(x[rows], gate_up, down, ids[rows], weights[rows])

    def call(self, options: octile.Options | None = None) -> LayerCall:
        """Octile's public call on what `feed` holds, with set `i`'s copy of the weights."""
        (x, ids, weights), copies, out = self.feed.tensors, self._weights, self._out
        return lambda i: octile.fused_moe(
            x, *copies[i % len(copies)], ids, weights, out=out, options=options
        )

    def plan(self, options: octile.Options | None = None) -> octile.MoePlan:
        layer, block_rows = self.layer, (self._block_rows, self._block_rows)
        sizes = layer.tokens, layer.experts, layer.hidden, layer.inner, layer.top_k
        return octile.explain_moe(
            *sizes, options=options, block_rows=block_rows, weight_format=FORMAT_NAMES[layer.format]
        )

    def error(self, call: LayerCall) -> float:
        """The relative L2 error of set 0 on sampled tokens; infinite if any token is unwritten."""
        fed = self.feed.before(call)
        fed(1)  # or the workspace could still hold another plan's right results for set 0
        self._out.fill_(math.nan)
        fed(0)
        expected = self._expected.float()
        error = (self._out[self._checked].float() - expected).norm() / expected.norm()
        value = float(error + 0 * self._out.sum(dtype=torch.float32))
        return value if math.isfinite(value) else math.inf

    def _inputs(self, generator: torch.Generator) -> list[Tensor]:
        layer = self.layer

        def normal(columns: int) -> Tensor:
            return torch.randn(layer.tokens, columns, generator=generator, device=generator.device)

        # One rank's experts may be fewer than top_k.
        scores, ids = normal(max(layer.experts, layer.top_k)).topk(layer.top_k)
        return [normal(layer.hidden).bfloat16(), (ids % layer.experts).int(), scores.softmax(-1)]
