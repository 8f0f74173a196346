"""Times Octile's layers, casts included, beside bfloat16 ones.

python -m benchmarks.layers inference training expert-training host norm
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence

import torch
from tabulate import tabulate
from torch import Tensor, nn

import octile
from benchmarks.contenders.grouped_mm import grouped_mm_layer
from benchmarks.contest import noting_failure
from benchmarks.report import environment
from benchmarks.suites import host_cost, norm
from octile.tune import timing

BFLOAT16, OCTILE, TORCHAO = "bfloat16", "Octile", "torchao"
# (out_features, in_features) of a Qwen3-8B decoder layer: q, k, v, o, gate, up and down.
QWEN3_8B = [(4096, 4096), *[(1024, 4096)] * 2, (4096, 4096), *[(12288, 4096)] * 2, (4096, 12288)]
INFERENCE_TOKENS = (1, 16, 128, 4096)
TRAINING_SIZE = (8192, 4096, 7168)  # tokens, out_features, in_features
EXPERT_SIZE = (8192, 128, 8, 2048, 768)  # tokens, experts, top-k, H, I
HOST_SIZES = ((1, 1024, 1024), (16, 2048, 1024))  # small, so that the GPU keeps up
MOST_EXPERT_ERROR = 0.09  # a gradient passes up to three such products
MOST_ERROR = 0.045  # both operands are rounded to e4m3, by 2.6% each

Step = Callable[[int], Sequence[Tensor]]
Models = Sequence[Sequence[nn.Module]]
Linear = Callable[[Tensor, Tensor], Tensor]


def inference(
    sizes: Sequence[tuple[int, int]] = QWEN3_8B,
    token_counts: Sequence[int] = INFERENCE_TOKENS,
    device: str = "cuda",
) -> str:
    """One decoder layer's linears, one after another, each with its own cast."""
    sets = timing.streamed_set_count(sum(n * k for n, k in sizes))
    plain = [
        [nn.Linear(k, n, False, device, torch.bfloat16) for n, k in sizes] for _ in range(sets)
    ]
    fp8 = [[octile.nn.convert(layer) for layer in layers] for layers in plain]

    @torch.no_grad()
    def step(models: Models, inputs: list[list[Tensor]], i: int) -> list[Tensor]:
        return [layer(x) for layer, x in zip(models[i], inputs[i], strict=True)]

    lines = []
    for tokens in token_counts:
        inputs = [[_normal(tokens, k, device) for _, k in sizes] for _ in range(sets)]
        models: dict[str, Models] = {BFLOAT16: plain, OCTILE: fp8}
        steps = {name: functools.partial(step, model, inputs) for name, model in models.items()}
        lines.append({"Tokens": str(tokens), **_compare(steps, sets)})
    before, after = (_megabytes(layers[0]) for layers in (plain, fp8))
    return f"{_table(lines)}\n\nWeights: {before:.1f} MB in bfloat16, {after:.1f} MB in FP8."


def training(size: tuple[int, int, int] = TRAINING_SIZE, device: str = "cuda") -> str:
    """One linear's forward pass and both gradients."""
    tokens, n, k = size
    sets = timing.set_count(2 * (tokens * k + n * k + tokens * n))
    operands = [
        [_normal(*shape, device).requires_grad_() for shape in ((tokens, k), (n, k), (tokens, n))]
        for _ in range(sets)
    ]

    def step(linear: Linear, i: int) -> list[Tensor]:
        x, weight, dy = operands[i]
        y = linear(x, weight)
        return [y.detach(), *torch.autograd.grad(y, (x, weight), dy)]

    linears: dict[str, Linear] = {
        BFLOAT16: nn.functional.linear,
        OCTILE: octile.linear,
        TORCHAO: _torchao_linear,
    }
    steps = {name: functools.partial(step, linear) for name, linear in linears.items()}
    return _table([{"Tokens": str(tokens), "Weight": f"{n}x{k}", **_compare(steps, sets)}])


def expert_training(size: Sequence[int] = EXPERT_SIZE, device: str = "cuda") -> str:
    """An expert layer's forward pass and all four gradients, and the memory that they take."""
    tokens, experts, top_k, hidden, inner = size
    x, dy = (_normal(tokens, hidden, device) for _ in range(2))
    gate_up = _normal(experts * 2 * inner, hidden, device).view(experts, -1, hidden) / hidden**0.5
    down = _normal(experts * hidden, inner, device).view(experts, -1, inner) / inner**0.5
    weights, ids = _normal(tokens, experts, device).float().softmax(1).topk(top_k)
    learned = [each.requires_grad_() for each in (x, gate_up, down, weights)]

    def step(layer: Callable[..., Tensor], _: int) -> list[Tensor]:
        y = layer(x, gate_up, down, ids, weights)
        return [y.detach(), *torch.autograd.grad(y, learned, dy)]

    layers = {
        BFLOAT16: torch.compile(grouped_mm_layer, fullgraph=True),
        OCTILE: octile.trainable_moe,
    }
    steps = {name: functools.partial(step, layer) for name, layer in layers.items()}
    peaks = {f"{name}, peak MB": f"{_peak_megabytes(each):.0f}" for name, each in steps.items()}
    line = {"Tokens": str(tokens), "Experts, H, I": f"{experts}, {hidden}, {inner}, top-{top_k}"}
    return _table([line | _compare(steps, 1, MOST_EXPERT_ERROR) | peaks])


def _peak_megabytes(step: Step) -> float:
    """Beyond the inputs, and with the results."""
    step(0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(0)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


@torch.no_grad()
def host(sizes: Sequence[tuple[int, int, int]] = HOST_SIZES, device: str = "cuda") -> str:
    """What one eager call of a layer costs the host."""
    lines = []
    for (tokens, n, k), bias in itertools.product(sizes, (False, True)):
        plain, x = nn.Linear(k, n, bias, device, torch.bfloat16), _normal(tokens, k, device)[None]
        layers = {BFLOAT16: plain, OCTILE: octile.nn.Linear.from_linear(plain)}
        times = host_cost.in_turns(
            {name: lambda _, layer=layer, x=x: layer(x) for name, layer in layers.items()}, 1
        )
        line = {"Problem": f"{tokens}x{n}x{k}" + ", with a bias" * bias}
        line |= {f"{name}, µs": f"{us:.1f}" for name, us in times.items()}
        lines.append(line | {"Octile over bfloat16": f"{times[OCTILE] / times[BFLOAT16]:.2f}x"})
    return _table(lines)


def _torchao_linear(x: Tensor, weight: Tensor) -> Tensor:
    from torchao.prototype.blockwise_fp8_training.linear import fp8_blockwise_mm

    y: Tensor = fp8_blockwise_mm.apply(x, weight, 128, x.dtype, False)
    return y


def _compare(
    steps: Mapping[str, Step], sets: int, most_error: float = MOST_ERROR
) -> dict[str, str]:
    """Each contender's time and speedup over bfloat16, once its results agree with those."""
    expected = steps[BFLOAT16](0)

    def checked_replay(name: str) -> timing.Replay:
        for actual, wanted in zip(steps[name](0), expected, strict=True):
            error = float((actual.float() - wanted).norm() / wanted.float().norm())
            if not error < most_error:
                raise ArithmeticError(f"{name} has a wrong result: relative error {error:.2g}")
        return timing.Replay(steps[name], sets)

    replays = {name: checked_replay(name) for name in (BFLOAT16, OCTILE)}
    failures: dict[str, str] = {}
    if TORCHAO in steps:
        with noting_failure(TORCHAO, failures):
            replays[TORCHAO] = checked_replay(TORCHAO)
    times = timing.compare(replays)
    line = {f"{name}, µs": f"{us:.1f}" for name, us in times.items()}
    for name in list(times)[1:]:
        line[f"{name}'s speedup"] = f"{times[BFLOAT16] / times[name]:.2f}x"
    return line | {name: f"missing: {message}" for name, message in failures.items()}


def _normal(rows: int, columns: int, device: str) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


def _megabytes(layers: Sequence[nn.Module]) -> float:
    return sum(p.nbytes for layer in layers for p in layer.parameters()) / 1e6


def _table(lines: Sequence[Mapping[str, str]]) -> str:
    return tabulate(lines, headers="keys", tablefmt="github", disable_numparse=True)


def main() -> None:
    suites: dict[str, Callable[[], str]] = {
        "inference": inference,
        "training": training,
        "expert-training": expert_training,
        "host": host,
        "norm": lambda: _table(list(norm.run())),
    }
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.layers", description=__doc__.splitlines()[0]
    )
    parser.add_argument("suites", nargs="+", choices=suites)
    chosen = parser.parse_args().suites
    if not torch.cuda.is_available():
        sys.exit("error: the benchmarks need a Hopper GPU, and PyTorch sees no CUDA device")
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    print(f"{environment.card()}; {versions}.")
    torch.manual_seed(0)
    for name in chosen:
        print(f"\n## {name}\n\n{suites[name]()}", flush=True)
