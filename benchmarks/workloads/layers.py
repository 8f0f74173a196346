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
from benchmarks.report.results import OCTILE, UNCAST_PEERS, Row
from octile.formats import Quantized, read_weight
from octile.scaled import as_uint8
from octile.tune import timing
from octile.tune.problems import random_weight
from octile.tune.timing_in_model import Feed

FEW_TOKENS = 128  # up to here a layer's time is that of reading its weights
FOUR_BIT_FORMATS = ("mxfp4", "int4", "nvfp4")
# Limits of a token's relative error. One cast to FP8 causes 0.026, and an expert layer's 0.05.
_UNCAST_TOLERANCE, _TOLERANCE = 0.02, 0.1
_ROUNDED_TOLERANCE = _TOLERANCE * 2**0.5  # where the weights are rounded to FP8 as well
_HOST_BURSTS, _HOST_CALLS = 5, 12
_GPT_OSS_ACTIVATION = octile.Activation(alpha=1.702, limit=7.0, up_offset=1.0)


class Layer(Workload):
    """Contenders read `feed.tensors`, which a plain kernel rewrites before every call."""

    case: "LinearCase | ExpertsCase"
    feed: Feed
    expected: Tensor  # for the first set of inputs, in float32 on the dequantized weights

    def __init__(self, input_sets: Sequence[Sequence[Tensor]]) -> None:
        self.feed, self.sets = Feed(input_sets), len(input_sets)
        self.x = self.feed.tensors[0]
        self.facts = {"problem": str(self.case), "format": _label(self.case.format)}
        # `cast_by` lists the contenders whose error shows that they cast to FP8.
        self.facts |= {"tokens": self.case.tokens, "cast_by": []}

    def checked_call(self, entry: Entry) -> timing.Call | None:
        if not (call := entry.prepare(self)):
            return None
        result = call(0)
        worker.announce(str(entry), worker.GPU_SECONDS)
        torch.cuda.synchronize()  # on every stream, so that a fault is blamed on this entry
        error = relative_error(result, self.expected, dim=1)
        check_error(error, self._tolerance(entry.contender))
        if error > _UNCAST_TOLERANCE:
            self.facts["cast_by"].append(entry.contender)
        result.fill_(torch.nan)  # the next entry may be given this memory
        return call

    def _tolerance(self, contender: str) -> float:
        if contender in UNCAST_PEERS:
            return _UNCAST_TOLERANCE
        if self.case.format in ("int4", "nvfp4"):  # FP8 can't hold their values
            return _UNCAST_TOLERANCE if contender == OCTILE else _ROUNDED_TOLERANCE
        return _TOLERANCE


def _label(format: str) -> str:
    return "per-channel" if format == "per_row" else format.upper()


def _group_of(weight: Quantized) -> dict[str, Any]:
    """The argument that the plan of an INT4 weight needs."""
    return {"group": weight.block[1]} if weight.name == "int4" else {}


def _random_weight(format: str, size: Sequence[int], device: str, group: int = 32) -> Quantized:
    """INT4 has bfloat16 scales and no zero points, and NVFP4 one global scale for each matrix."""
    if format == "nvfp4":
        data, scale, global_scale = random_weight(format, size, device)
        return octile.Nvfp4(data, scale, global_scale.max().repeat(*size[:-2], 1, 1))
    if format == "int4":
        data, scale = random_weight(format, size, device)
        by_32 = scale.bfloat16().repeat_interleave(size[-1] // 32 // scale.shape[-1], -1)
        return octile.Int4(data, by_32[..., :: group // 32].contiguous())
    return random_weight(format, size, device)


@dataclass(frozen=True)
class LinearCase:
    format: str
    tokens: int
    n: int
    k: int
    both_sides: bool = False  # the input is cast to the format too, and the weight is not packed
    group: int = 32  # of INT4
    experts = 0  # for `--experts`

    def __str__(self) -> str:
        more = " on both sides" * self.both_sides + f" by {self.group}" * (self.format == "int4")
        rows = "1 row" if self.tokens == 1 else f"{self.tokens} rows"
        return f"{_label(self.format)}{more}, {self.n}x{self.k}: {rows}"

    def workload(self, device: str) -> "Linear":
        return Linear(self, device)


class Linear(Layer):
    case: LinearCase

    def __init__(self, case: LinearCase, device: str) -> None:
        self.case = case
        self.weight = _random_weight(case.format, (case.n, case.k), device, case.group)
        weight_bytes = sum(tensor.nbytes for tensor in self.weight)
        sets = timing.streamed_set_count(weight_bytes + 2 * case.tokens * (case.n + case.k))
        draw = torch.Generator(device).manual_seed(case.tokens)
        inputs = torch.randn(sets, 1, case.tokens, case.k, device=device, generator=draw)
        super().__init__([each.unbind() for each in inputs.bfloat16()])
        self.expected = self.x.float() @ self.weight.values().T
        self.facts |= {"both_sides": case.both_sides, "bytes": weight_bytes}

    def copies(self, tensor: Tensor) -> list[Tensor]:
        """A copy for each set, with the same strides. FP4 and E8M0 are copied as bytes."""
        return [as_uint8(tensor).clone().view(tensor.dtype) for _ in range(self.sets)]

    def plan(self, ours: Entry) -> Row:
        case = self.case
        packed = read_weight("weight", octile.pack(self.weight))  # it may be in another format
        formats: dict[str, Any] = {"a_dtype": self.x.dtype, "b_format": packed.name}
        formats |= _group_of(packed)
        if case.both_sides:
            formats = {"a_format": case.format, "b_format": case.format}
        plan = octile.explain(case.tokens, case.n, case.k, **formats)
        return {"kernel": plan.kernel, "splits": plan.splits}


@dataclass(frozen=True)
class Model:
    experts: int
    hidden: int
    inner: int
    top_k: int
    gpt_oss: bool = False  # with that model's clamped activation, and biases

    @property
    def sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("experts", "hidden", "inner", "top_k")}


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
    biases: dict[str, Tensor]  # by the names of `fused_moe`'s arguments
    repacked: dict[Hashable, Any] = field(default_factory=dict)  # in each contender's own layout


@functools.lru_cache(maxsize=1)
def weights_of(model: Model, format: str, device: str) -> Weights:
    """All problems of a model share its weights, which are slow to draw and to repack."""
    sizes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
    gate_up, down = (_random_weight(format, (model.experts, *size), device) for size in sizes)
    biases = {
        name: torch.randn(model.experts, rows, dtype=torch.bfloat16, device=device) / 8
        for name, (rows, _) in zip(("gate_up_bias", "down_bias"), sizes, strict=True)
        if model.gpt_oss
    }
    return Weights(gate_up, down, biases)


class Experts(Layer):
    case: ExpertsCase

    def __init__(self, case: ExpertsCase, device: str) -> None:
        self.case, self.weights = case, weights_of(case.model, case.format, device)
        self.activation = _GPT_OSS_ACTIVATION if case.model.gpt_oss else octile.Activation()
        tensors = (*self.weights.gate_up, *self.weights.down)
        expert_bytes = sum(tensor.nbytes for tensor in tensors) // case.experts
        sets = list(_input_sets(case, expert_bytes, device))
        super().__init__(sets)
        _, self.expert_ids, self.routing_weights = self.feed.tensors
        self.expected = self._reference()
        mean_experts_used = sum(len(ids.unique()) for _, ids, _ in sets) / len(sets)
        self.facts |= {
            "layer": case.model.sizes | {"tokens": case.tokens, "skewed": case.skewed},
            "flops": 2 * case.choices * 3 * case.model.hidden * case.model.inner,
            "bytes": mean_experts_used * expert_bytes,
        }

    def plan(self, ours: Entry) -> Row:
        case = self.case
        settings: dict[str, Any] = case.model.sizes | dict.fromkeys(self.weights.biases, True)
        settings |= {"activation": self.activation, "weight_format": case.format}
        plan = octile.explain_moe(case.tokens, **settings | _group_of(self.weights.down))
        names = ("kernel", "splits", "down_kernel", "down_splits", "launches", "workspace_bytes")
        host = host_us({OCTILE: ours.prepare(self)}, 1, _HOST_BURSTS, _HOST_CALLS)
        return {name: getattr(plan, name) for name in names} | {"host_us": host[OCTILE]}

    def _reference(self) -> Tensor:
        x, ids = self.x.float(), self.expert_ids.flatten()
        weights, form = (self.weights.gate_up, self.weights.down), self.activation
        limit = form.limit or torch.inf
        result = torch.zeros_like(x)
        for expert, choices in enumerate(ids.argsort().split(ids.bincount().tolist())):
            if len(choices):
                tokens = choices // self.case.model.top_k
                gate_up, down = (each.map(itemgetter(expert)).values() for each in weights)
                biases: list[Any] = [b[expert] for b in self.weights.biases.values()] or [0, 0]
                gate, up = (x[tokens] @ gate_up.T + biases[0]).chunk(2, 1)
                gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + form.up_offset
                y = gate * (form.alpha * gate).sigmoid() * up @ down.T + biases[1]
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
