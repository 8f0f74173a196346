"""Linear and expert layers, from bfloat16 input to bfloat16 output.

An entry's `prepare` takes the layer and returns a `Call`, or None if it doesn't apply.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

import octile
from benchmarks import worker
from benchmarks.contest import Entry, Workload, check_error, host_us, relative_error
from benchmarks.report.results import OCTILE, Row
from octile.formats import Quantized, read_weight
from octile.scaled import as_uint8
from octile.tune import timing
from octile.tune.problems import random_weight
from octile.tune.timing_in_model import Feed

FEW_TOKENS = 128  # up to here a layer's time is that of reading its weights
_TOLERANCE = 0.1  # of a token's relative error; the two casts to FP8 cause about 0.05
_HOST_BURSTS, _HOST_CALLS = 5, 50


class Layer(Workload):
    """Contenders read `feed.tensors`, which a plain kernel rewrites before every call."""

    feed: Feed
    expected: Tensor  # for the first set of inputs, in float32 on the dequantized weights

    def __init__(self, input_sets: Sequence[Sequence[Tensor]]) -> None:
        self.feed, self.sets = Feed(input_sets), len(input_sets)
        self.x = self.feed.tensors[0]

    def checked_call(self, entry: Entry) -> timing.Call | None:
        if not (call := entry.prepare(self)):
            return None
        result = call(0)
        worker.announce(str(entry), worker.GPU_SECONDS)
        torch.cuda.synchronize()  # on every stream, so that a fault is blamed on this entry
        check_error(relative_error(result, self.expected, dim=1), _TOLERANCE)
        result.fill_(torch.nan)  # the next entry may be given this memory
        return call


def _label(format: str) -> str:
    return "per-channel" if format == "per_row" else format.upper()


@dataclass(frozen=True)
class LinearCase:
    format: str
    tokens: int
    n: int
    k: int
    both_sides: bool = False  # the input is cast to the format too, and the weight is not packed
    experts = 0  # for `--experts`

    def __str__(self) -> str:
        sides = " on both sides" * self.both_sides
        return f"{_label(self.format)}{sides}, {self.n}x{self.k}: {self.tokens} rows"

    def workload(self, device: str) -> "Linear":
        return Linear(self, device)


class Linear(Layer):
    def __init__(self, case: LinearCase, device: str) -> None:
        self.case, self.weight = case, random_weight(case.format, (case.n, case.k), device)
        weight_bytes = sum(tensor.nbytes for tensor in self.weight)
        sets = timing.streamed_set_count(weight_bytes + 2 * case.tokens * (case.n + case.k))
        draw = torch.Generator(device).manual_seed(case.tokens)
        inputs = torch.randn(sets, 1, case.tokens, case.k, device=device, generator=draw)
        super().__init__([each.unbind() for each in inputs.bfloat16()])
        self.expected = self.x.float() @ self.weight.values().T
        self.facts = vars(case) | {"problem": str(case), "bytes": weight_bytes}
        self.facts["format"] = _label(case.format)

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """A contiguous copy for each set. FP4 and E8M0 are copied as bytes."""
        bits = as_uint8(tensor)
        return [bits.contiguous().clone().view(tensor.dtype) for _ in range(self.sets)]

    def plan(self, ours: Entry) -> Row:
        case, a_format, b_format = self.case, self.case.format, self.case.format
        if not case.both_sides:  # packing may convert the weight to another format
            a_format, b_format = "block", read_weight("weight", octile.pack(self.weight)).name
        plan = octile.explain(case.tokens, case.n, case.k, a_format=a_format, b_format=b_format)
        return {"kernel": plan.kernel, "splits": plan.splits}


@dataclass(frozen=True)
class Model:
    experts: int
    hidden: int
    inner: int
    top_k: int


@dataclass(frozen=True)
class ExpertsCase:
    model: Model
    tokens: int
    skewed: bool = False  # the nth most popular expert is drawn with a weight of 1 / n
    format: str = "block"

    def __str__(self) -> str:
        sizes = "{experts}, {hidden}, {inner}, top-{top_k}".format(**vars(self.model))
        tokens = "1 token" if self.tokens == 1 else f"{self.tokens} tokens"
        prefix = "" if self.format == "block" else f"{_label(self.format)} experts, "
        return f"{prefix}{sizes}: {tokens}" + ", skewed" * self.skewed

    @property
    def experts(self) -> int:
        return self.model.experts

    @property
    def choices(self) -> int:
        return self.tokens * self.model.top_k

    @property
    def rows_per_expert(self) -> int:
        return -(-self.choices // self.experts)

    def workload(self, device: str) -> "Experts":
        return Experts(self, device)


@dataclass(frozen=True)
class Weights:
    gate_up: Quantized
    down: Quantized
    repacked: dict[Hashable, Any] = field(default_factory=dict)  # in each contender's own layout


@functools.lru_cache(maxsize=1)
def weights_of(model: Model, format: str, device: str) -> Weights:
    """All problems of a model share its weights, which are slow to draw and to repack."""
    sizes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
    gate_up, down = (random_weight(format, (model.experts, *size), device) for size in sizes)
    return Weights(gate_up, down)


class Experts(Layer):
    def __init__(self, case: ExpertsCase, device: str) -> None:
        self.case, self.weights = case, weights_of(case.model, case.format, device)
        tensors = (*self.weights.gate_up, *self.weights.down)
        expert_bytes = sum(tensor.nbytes for tensor in tensors) // case.experts
        sets = list(_input_sets(case, expert_bytes, device))
        super().__init__(sets)
        _, self.expert_ids, self.routing_weights = self.feed.tensors
        self.expected = self._reference()
        mean_experts_used = sum(len(ids.unique()) for _, ids, _ in sets) / len(sets)
        self.facts = {
            "problem": str(case),
            "format": _label(case.format),
            "tokens": case.tokens,
            "layer": vars(case.model) | {"tokens": case.tokens, "skewed": case.skewed},
            "flops": 2 * case.choices * 3 * case.model.hidden * case.model.inner,
            "bytes": mean_experts_used * expert_bytes,
        }

    def plan(self, ours: Entry) -> Row:
        case = self.case
        plan = octile.explain_moe(case.tokens, **vars(case.model), weight_format=case.format)
        names = ("kernel", "splits", "down_kernel", "down_splits", "launches", "workspace_bytes")
        host = host_us({OCTILE: ours.prepare(self)}, 1, _HOST_BURSTS, _HOST_CALLS)
        return {name: getattr(plan, name) for name in names} | {"host_us": host[OCTILE]}

    def _reference(self) -> Tensor:
        x, ids = self.x.float(), self.expert_ids.flatten()
        weights = self.weights.gate_up, self.weights.down
        result = torch.zeros_like(x)
        for expert, choices in enumerate(ids.argsort().split(ids.bincount().tolist())):
            if len(choices):
                tokens = choices // self.case.model.top_k
                gate_up, down = (each.map(itemgetter(expert)).values() for each in weights)
                gate, up = (x[tokens] @ gate_up.T).chunk(2, 1)
                y = torch.nn.functional.silu(gate) * up @ down.T
                result.index_add_(0, tokens, y * self.routing_weights.flatten()[choices, None])
        return result


def _input_sets(case: ExpertsCase, expert_bytes: int, device: str) -> Iterator[tuple[Tensor, ...]]:
    """Each set uses the experts that have been idle longest, so it finds their weights cold."""
    model, draw = case.model, torch.Generator(device).manual_seed(case.tokens)
    count = timing.set_count(min(case.choices, model.experts) * expert_bytes)
    queue = torch.randperm(model.experts, device=device, generator=draw)
    popularity = torch.arange(1.0, model.experts + 1, device=device) ** -float(case.skewed)
    for _ in range(max(count, 4) if case.tokens <= FEW_TOKENS else count):
        ranks = popularity.expand(case.tokens, -1).multinomial(model.top_k, generator=draw)
        used, places = ranks.unique(return_inverse=True)
        x = torch.randn(case.tokens, model.hidden, device=device, generator=draw)
        weights = torch.rand(ranks.shape, device=device, generator=draw) + 0.5
        yield x.bfloat16(), queue[places].int(), weights / weights.sum(1, keepdim=True)
        queue = queue.roll(-len(used))
