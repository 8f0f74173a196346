"""An expert layer's weights, inputs and reference, and how a contender enters for it."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.contest import FedEntry
from benchmarks.report.format_classes import MXFP4
from benchmarks.workloads.weights import BYTES_PER_WEIGHT, random_experts
from octile import reference
from octile.scaled import Scaled
from octile.tune import timing
from octile.tune.timing_in_model import Feed

BLOCK = 128
FEW_TOKENS = 128  # up to here a layer's time is that of reading its weights
TOLERANCE = 0.1  # of a token's relative error; the two casts to FP8 cause about 0.05
_DEVIATION = 100.0  # of the FP8 weights, about as after a cast of normal values
_SHIFT = 48  # elements from one expert's weights to the next one's, in the values they share


@dataclass(frozen=True)
class Model:
    experts: int
    hidden: int
    inner: int
    top_k: int

    @property
    def expert_bytes(self) -> int:
        return 3 * self.hidden * self.inner


@dataclass(frozen=True)
class LayerCase:
    model: Model
    tokens: int
    skewed: bool = False  # the nth most popular expert is drawn with a weight of 1 / n
    mxfp4: bool = False  # or else FP8 in 128x128 blocks

    def __str__(self) -> str:
        sizes = "{experts}, {hidden}, {inner}, top-{top_k}".format(**vars(self.model))
        tokens = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        return f"{sizes}: {tokens}" + (", skewed" if self.skewed else "")

    @property
    def expert_bytes(self) -> int:
        return int(self.model.expert_bytes * (BYTES_PER_WEIGHT[MXFP4] if self.mxfp4 else 1))

    @property
    def choices(self) -> int:
        return self.tokens * self.model.top_k

    @property
    def rows_per_expert(self) -> int:
        return -(-self.choices // self.model.experts)


@dataclass(frozen=True)
class Weights:
    gate_up: Scaled
    down: Scaled
    repacked: dict[Hashable, Any] = field(default_factory=dict)  # for peers with their own layouts


@functools.lru_cache(maxsize=1)
def weights_of(model: Model, device: str, mxfp4: bool = False) -> Weights:
    """They keep a unit deviation through both GEMMs. A model's problems share them."""
    draw = torch.Generator(device).manual_seed(0)

    def matrices(n: int, k: int) -> Scaled:
        if mxfp4:
            return random_experts(MXFP4, model.experts, n, k, device)
        count = n * k + model.experts * _SHIFT
        values = torch.empty(count, dtype=torch.bfloat16, device=device)
        values = values.normal_(0, _DEVIATION, generator=draw).clamp_(-448, 448)
        shared = values.to(torch.float8_e4m3fn).view(torch.uint8)
        data = shared.as_strided((model.experts, n, k), (_SHIFT, k, 1)).contiguous()
        scale = torch.rand(model.experts, n // BLOCK, k // BLOCK, device=device, generator=draw)
        return Scaled(data.view(torch.float8_e4m3fn), (scale + 0.5) / (_DEVIATION * k**0.5))

    return Weights(matrices(2 * model.inner, model.hidden), matrices(model.hidden, model.inner))


class Layer:
    """Contenders read `x`, `expert_ids` and `routing_weights`, which `feed` rewrites."""

    def __init__(self, case: LayerCase, device: str) -> None:
        self.case, self.weights = case, weights_of(case.model, device, case.mxfp4)
        sets = list(_input_sets(case, device))
        self.feed = Feed(sets)
        self.x, self.expert_ids, self.routing_weights = self.feed.tensors
        used = sum(len(ids.unique()) for _, ids, _ in sets) / len(sets)
        self.weight_bytes = used * case.expert_bytes  # that one call reads

    def reference(self) -> Tensor:
        """The first set's result, in float32 on the dequantized weights."""
        self.feed.write(0)
        x, ids, model = self.x.float(), self.expert_ids.flatten(), self.case.model
        result = torch.zeros_like(x)
        for expert, choices in enumerate(ids.argsort().split(ids.bincount().tolist())):
            if len(choices):
                tokens = choices // model.top_k
                gate, up = (x[tokens] @ _dequantized(self.weights.gate_up, expert).T).chunk(2, 1)
                y = torch.nn.functional.silu(gate) * up @ _dequantized(self.weights.down, expert).T
                result.index_add_(0, tokens, y * self.routing_weights.flatten()[choices, None])
        return result


def check(result: Tensor, expected: Tensor) -> None:
    """Holds every token to the reference."""
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
    if not (error := errors.max().item()) <= TOLERANCE:
        raise ArithmeticError(f"wrong result: relative error {error:.2g}")


LayerCall = Callable[[int], Tensor]
LayerEntry = FedEntry[Layer]


def _input_sets(case: LayerCase, device: str) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each set uses the experts that have been idle longest, so it finds their weights cold."""
    model, draw = case.model, torch.Generator(device).manual_seed(case.tokens)
    count = timing.set_count(min(case.choices, model.experts) * case.expert_bytes)
    queue = torch.randperm(model.experts, device=device, generator=draw)
    popularity = torch.arange(1.0, model.experts + 1, device=device) ** -float(case.skewed)
    for _ in range(max(count, 4) if case.tokens <= FEW_TOKENS else count):
        ranks = popularity.expand(case.tokens, -1).multinomial(model.top_k, generator=draw)
        used, places = ranks.unique(return_inverse=True)
        x = torch.randn(case.tokens, model.hidden, device=device, generator=draw)
        weights = torch.rand(ranks.shape, device=device, generator=draw) + 0.5
        yield x.bfloat16(), queue[places].int(), weights / weights.sum(1, keepdim=True)
        queue = queue.roll(-len(used))


def _dequantized(weights: Scaled, expert: int) -> Tensor:
    data, scale = weights.data[expert], weights.scale[expert]
    if data.dtype == torch.float4_e2m1fn_x2:
        return reference.dequantize((data, scale), torch.float32)
    blocks = data.float().view(len(scale), BLOCK, -1, BLOCK)
    return blocks.mul_(scale[:, None, :, None]).view(data.shape)
