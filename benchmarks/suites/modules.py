"""Octile's modules and trainable calls, casts included, beside what PyTorch users have."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import octile
from benchmarks.contenders import ours, plain
from benchmarks.contest import Entry, Settings, Workload, check_error, hold, relative_error
from benchmarks.report.results import BFLOAT16, COMPILED, OCTILE, TORCHAO, Row
from octile.tune import timing
from octile.tune.problems import Problem
from octile.tune.timing_in_model import Feed
from octile_gen.shapes import Shape

# (out_features, in_features) of a Qwen3-8B decoder layer: q, k, v, o, gate, up and down.
QWEN3_8B = [(4096, 4096), *[(1024, 4096)] * 2, (4096, 4096), *[(12288, 4096)] * 2, (4096, 12288)]
INFERENCE_TOKENS = (1, 16, 128, 4096)
TRAINING_SIZE = (8192, 4096, 7168)  # tokens, out_features, in_features
EXPERT_SIZE = (8192, 128, 8, 2048, 768)  # tokens, experts, top-k, H, I
LARGE_EXPERT_SIZES = (
    (32768, 128, 8, 4096, 1024),
    (24576, 128, 8, 1536, 256),
    (16384, 32, 4, 2880, 2880),
)
NORM_WEIGHTS = ((1536, 1536), (7168, 1536), (512, 7168), (2112, 7168))  # of up to 16 MB
_LINEAR_TOLERANCE = 0.045  # both operands are rounded to e4m3, by 2.6% each
_EXPERT_TOLERANCE = 0.09  # a gradient passes through up to three such products
_NORM_TOLERANCE = 0.02  # a few elements round the other way


@dataclass
class _Steps(Workload):
    """`step(function, index)` runs one contender's function on one set of operands."""

    facts: Row
    step: Callable[..., Sequence[Tensor]]
    sets: int
    tolerance: float
    feed: Feed | None = None

    def compare(self, functions: Mapping[str, object], settings: Settings) -> Row:
        """The first function is the baseline, whose results the others must match."""
        self._expected = self.step(next(iter(functions.values())), 0)
        entries = [Entry(name, functools.partial(self.step, f)) for name, f in functions.items()]
        return hold(self, settings.admitted(entries), settings.method)

    def checked_call(self, entry: Entry) -> timing.Call:
        for result, expected in zip(entry.prepare(0), self._expected, strict=True):
            check_error(relative_error(result, expected), self.tolerance)
        return entry.prepare


def inference(settings: Settings) -> Iterator[Row]:
    """One decoder layer's linears, one after another, each with its own cast."""
    sets = timing.streamed_set_count(sum(n * k for n, k in QWEN3_8B))
    linear = functools.partial(nn.Linear, bias=False, device=settings.device, dtype=torch.bfloat16)
    unconverted = [[linear(k, n) for n, k in QWEN3_8B] for _ in range(sets)]
    converted = [list(map(octile.nn.convert, each)) for each in unconverted]
    models: dict[str, Sequence[Sequence[nn.Module]]] = {BFLOAT16: unconverted, OCTILE: converted}
    megabytes = {
        f"{name}, weights, MB": sum(p.nbytes for each in model[0] for p in each.parameters()) / 1e6
        for name, model in models.items()
    }

    @torch.no_grad()
    def step(inputs: list[list[Tensor]], model: list[list[nn.Module]], i: int) -> list[Tensor]:
        return [layer(x) for layer, x in zip(model[i], inputs[i], strict=True)]

    for tokens in INFERENCE_TOKENS:
        inputs = [[_normal(settings, tokens, k) for _, k in QWEN3_8B] for _ in range(sets)]
        facts = {"problem": f"M = {tokens}", "figures": megabytes}
        steps = _Steps(facts, functools.partial(step, inputs), sets, _LINEAR_TOLERANCE)
        yield steps.compare(models, settings)


def training(settings: Settings) -> Iterator[Row]:
    """One linear's forward pass and both gradients."""
    tokens, n, k = TRAINING_SIZE
    sets = timing.set_count(2 * (tokens * k + n * k + tokens * n))
    sizes = (tokens, k), (n, k), (tokens, n)
    operands = [[_normal(settings, *size).requires_grad_() for size in sizes] for _ in range(sets)]

    def step(linear: Callable[[Tensor, Tensor], Tensor], i: int) -> list[Tensor]:
        x, weight, dy = operands[i]
        y = linear(x, weight)
        return [y.detach(), *torch.autograd.grad(y, (x, weight), dy)]

    linears = {BFLOAT16: nn.functional.linear, OCTILE: octile.linear, TORCHAO: _torchao_linear}
    steps = _Steps({"problem": f"{tokens}x{n}x{k}"}, step, sets, _LINEAR_TOLERANCE)
    yield steps.compare(linears, settings)


def _expert_step(
    settings: Settings, size: Sequence[int]
) -> tuple[str, Callable[..., list[Tensor]]]:
    """The problem's name, and a layer's forward pass with all four gradients."""
    tokens, experts, top_k, hidden, inner = size
    x, dy = (_normal(settings, tokens, hidden) for _ in range(2))
    gate_up = _normal(settings, experts, 2 * inner, hidden) / hidden**0.5
    down = _normal(settings, experts, hidden, inner) / inner**0.5
    weights, ids = _normal(settings, tokens, experts).float().softmax(1).topk(top_k)
    learned = [each.requires_grad_() for each in (x, gate_up, down, weights)]

    def step(layer: Callable[..., Tensor], _: int) -> list[Tensor]:
        y = layer(x, gate_up, down, ids, weights)
        return [y.detach(), *torch.autograd.grad(y, learned, dy)]

    return f"{experts}, {hidden}, {inner}, top-{top_k}: {tokens} tokens", step


def large_expert_training(settings: Settings) -> Iterator[Row]:
    """Octile alone, in the unit in which others publish their rates: six products' operations."""
    for size in LARGE_EXPERT_SIZES:
        (problem, step), (tokens, _, top_k, hidden, inner) = _expert_step(settings, size), size
        us = timing.measure(functools.partial(step, octile.trainable_moe), 1, settings.method)
        figures = {"TFLOPS": 18 * tokens * top_k * hidden * inner / us / 1e6}
        yield {"problem": problem, "us": {OCTILE: us}, "figures": figures, "failures": {}}


def expert_training(settings: Settings) -> Iterator[Row]:
    """An expert layer's step, and the memory that it takes."""
    problem, step = _expert_step(settings, EXPERT_SIZE)

    def peak_megabytes(layer: Callable[..., Tensor]) -> float:
        step(layer, 0)  # compiles
        return peak_bytes(lambda: step(layer, 0)) / 1e6

    layers = {BFLOAT16: _compile(plain.grouped_mm_layer), OCTILE: octile.trainable_moe}
    facts = {
        "problem": problem,
        "figures": {f"{name}, peak MB": peak_megabytes(each) for name, each in layers.items()},
    }
    yield _Steps(facts, step, 1, _EXPERT_TOLERANCE).compare(layers, settings)


def norm(settings: Settings) -> Iterator[Row]:
    """`rms_norm_quantize` and a GEMM, against a compiled norm and cast before the same GEMM."""
    norms = {COMPILED: _compile(plain.rms_norm), OCTILE: octile.rms_norm_quantize}

    def step(problem: Problem, x: Tensor, gain: Tensor, norm: Callable, i: int) -> list[Tensor]:
        return [octile.gemm(norm(x, gain), problem.b[i], options=ours.LINEAR_OPTIONS)]

    for tokens, (n, k) in itertools.product((1, 16), NORM_WEIGHTS):
        problem = Problem(Shape(tokens, n, k), device=settings.device)
        feed = Feed([(_normal(settings, tokens, k),)] * problem.sets)
        on_problem = functools.partial(step, problem, feed.tensors[0], _normal(settings, k))
        facts = {"problem": str(problem.shape)}
        yield _Steps(facts, on_problem, feed.sets, _NORM_TOLERANCE, feed).compare(norms, settings)


def peak_bytes(step: Callable[[], object]) -> int:
    """The most GPU memory that `step` holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _compile(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _torchao_linear(x: Tensor, weight: Tensor) -> Tensor:
    from torchao.prototype.blockwise_fp8_training.linear import fp8_blockwise_mm

    return fp8_blockwise_mm.apply(x, weight, 128, x.dtype, False)


def _normal(settings: Settings, *size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device=settings.device)
