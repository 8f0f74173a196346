"""Each call on ragged sizes, beside the round size just above and beside plain PyTorch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import octile
from benchmarks.contenders import plain
from benchmarks.contest import Settings, attempt
from benchmarks.report.results import OCTILE, PYTORCH, ROUND, Row
from octile.tune import timing

# Round rows and columns, and the ragged rows to compare with them.
SIZES = {(256, 1024): (251,), (9088, 4096): (9000, 9001)}
_EXPERTS, _TOP_K, _SETS = 8, 2, 3

Call = Callable[[], object]
Random = Callable[..., Tensor]


class Case(NamedTuple):
    """`make(random, rows, columns)` gives Octile's call and PyTorch's, on operands of their own."""

    make: Callable[[Random, int, int], tuple[Call, Call]]
    multiple: int = 1  # that the columns must keep


def _cast(function: Callable[..., object], *arguments: Any, multiple: int = 1) -> Case:
    """PyTorch's call is the conversion to FP8 without scales, which moves about as many bytes."""

    def make(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
        x = random(rows, columns)
        return lambda: function(x, *arguments), lambda: x.to(torch.float8_e4m3fn)

    return Case(make, multiple)


def _norm(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    x, gain = random(rows, columns), random(columns)
    return lambda: octile.rms_norm_quantize(x, gain), lambda: functional.rms_norm(
        x, [columns], gain
    )


def _dequantize(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    cast = octile.quantize(random(rows, columns))
    return lambda: octile.dequantize(cast), cast.data.bfloat16


def _gemm(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    """Its columns are N."""
    x, weight = random(rows, 1024), random(columns, 1024)
    a, b = octile.quantize(x), octile.quantize(weight, (128, 128))
    return lambda: octile.gemm(a, b), lambda: x @ weight.T


def _frozen(format: str, random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    x = random(rows, columns)
    layer = torch.nn.Linear(columns, columns, False, x.device, x.dtype).requires_grad_(False)
    converted = octile.nn.Linear.from_linear(layer, format=format)
    return lambda: converted(x), lambda: layer(x)


def _steps(functions: Sequence[Callable[..., Tensor]], *tensors: Tensor) -> tuple[Call, Call]:
    """For each function, its forward pass and the gradients of all floats."""
    learned = [each.requires_grad_() for each in tensors if each.is_floating_point()]

    def step(function: Callable[..., Tensor]) -> object:
        y = function(*tensors)
        return torch.autograd.grad(y, learned, y.detach())

    return functools.partial(step, functions[0]), functools.partial(step, functions[1])


def _linear(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    operands = random(rows, columns), random(columns, columns)
    return _steps([octile.linear, functional.linear], *operands)


def _grouped(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    x, weight = random(rows, columns), random(_EXPERTS, columns // 32 * 16, columns)
    ends = (torch.arange(1, _EXPERTS + 1, device=x.device) * rows // _EXPERTS).int()

    def pytorch(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(x, weight.mT, ends)

    return _steps([octile.grouped_linear, pytorch], x, weight, ends)


def _experts(random: Random, rows: int, columns: int) -> tuple[Tensor, ...]:
    """H is the columns, and I about a quarter of them."""
    inner = columns // 64 * 16
    weights, ids = random(rows, _EXPERTS).float().softmax(1).topk(_TOP_K)
    stacks = random(_EXPERTS, 2 * inner, columns), random(_EXPERTS, columns, inner)
    return random(rows, columns), *(each / columns**0.5 for each in stacks), ids, weights


def _fused_moe(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    x, gate_up, down, ids, weights = layer = _experts(random, rows, columns)
    first, second = (octile.quantize(each, (128, 128)) for each in (gate_up, down))
    ours = functools.partial(octile.fused_moe, x, first, second, ids, weights)
    return ours, lambda: plain.grouped_mm_layer(*layer)


def _trainable_moe(random: Random, rows: int, columns: int) -> tuple[Call, Call]:
    return _steps([octile.trainable_moe, plain.grouped_mm_layer], *_experts(random, rows, columns))


CASES = {
    "quantize": _cast(octile.quantize),
    "quantize, 128x1": _cast(octile.quantize, (128, 1)),
    "quantize, 128x128": _cast(octile.quantize, (128, 128)),
    "quantize, rows": _cast(octile.quantize, (1, -1)),
    "quantize_both": _cast(octile.quantize_both),
    "quantize_both, MX": _cast(octile.quantize_both, (1, 32)),
    "silu_mul_quantize": _cast(octile.silu_mul_quantize, multiple=2),
    "scale_dim0": _cast(octile.scale_dim0),
    "scale_dim1": _cast(octile.scale_dim1),
    "rms_norm_quantize": Case(_norm),
    "dequantize": Case(_dequantize),
    "gemm": Case(_gemm),
    "nn.Linear": Case(functools.partial(_frozen, "block"), 16),
    "nn.Linear, mxfp4": Case(functools.partial(_frozen, "mxfp4"), 32),
    "fused_moe": Case(_fused_moe, 16),
    "linear": Case(_linear),
    "grouped_linear": Case(_grouped, 16),
    "trainable_moe": Case(_trainable_moe, 16),
}


def cliffs(settings: Settings) -> Iterator[Row]:
    def random(*size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=settings.device)

    def replays(case: Case, size: tuple[int, int], *names: str) -> dict[str, timing.Replay]:
        sets = [case.make(random, *size) for _ in range(_SETS)]
        return {
            name: timing.Replay(functools.partial(_call, sets, which), _SETS, settings.method)
            for which, name in enumerate(names)
        }

    for name, case in CASES.items():
        for (rows, columns), ragged_rows in SIZES.items():
            round_size = replays(case, (rows, columns), ROUND)
            sizes = [(each, columns) for each in ragged_rows] + [(rows, columns - case.multiple)]
            for size in sizes:
                row: Row = {"problem": f"{name}: {size[0]}x{size[1]}", "us": {}, "failures": {}}
                with attempt(OCTILE, row["failures"]):
                    ragged = replays(case, size, OCTILE, *[PYTORCH] * bool(settings.peers))
                    row["us"] = timing.compare(ragged | round_size, settings.method)
                yield row


def _call(sets: Sequence[tuple[Call, Call]], which: int, index: int) -> object:
    return sets[index][which]()
