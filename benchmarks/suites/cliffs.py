"""Each call on ragged sizes, beside the round size just above and beside plain PyTorch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import octile
from benchmarks.contenders import plain
from benchmarks.contest import Settings, attempt, host_us
from benchmarks.report.results import OCTILE, PYTORCH, ROUND, Row
from octile.tune import timing

# Round rows and columns, and the ragged rows to compare with them.
SIZES = {(256, 1024): (251,), (9088, 4096): (9000, 9001)}
_EXPERTS, _TOP_K, _SETS = 8, 2, 3
_DEPTH = 1024  # the K of a GEMM whose columns are N
_BURSTS, _BURST_CALLS = 5, 20

Random = Callable[..., Tensor]
Function = Callable[..., Any]
Operands = tuple[Sequence[Any], Sequence[Any]]


class Case(NamedTuple):
    """`operands(random, rows, columns)` gives the arguments of `ours` and those of `pytorch`."""

    ours: Function
    pytorch: Function
    operands: Callable[[Random, int, int], Operands]
    multiple: int = 1  # that the columns must keep
    trains: bool = False  # a call includes the gradients of all its floats


def _both(*arguments: Any) -> Operands:
    return arguments, arguments


def _cast(function: Function, *settings: Any, multiple: int = 1, **named: Any) -> Case:
    """PyTorch's call is the conversion to FP8 without scales, which moves about as many bytes."""
    return Case(
        lambda x: function(x, *settings, **named),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda random, rows, columns: _both(random(rows, columns)),
        multiple,
    )


def _norm(random: Random, rows: int, columns: int) -> Operands:
    x, gain = random(rows, columns), random(columns)
    return (x, gain), (x, [columns], gain)


def _quantized(random: Random, rows: int, columns: int) -> Operands:
    cast = octile.quantize(random(rows, columns))
    return (cast,), (cast.data, torch.bfloat16)


def _gemm(random: Random, rows: int, columns: int) -> Operands:
    x, weight = random(rows, _DEPTH), random(columns, _DEPTH)
    return (octile.quantize(x), octile.quantize(weight, (128, 128))), (x, weight)


def _ends(x: Tensor) -> Tensor:
    return (torch.arange(1, _EXPERTS + 1, device=x.device) * len(x) // _EXPERTS).int()


def _grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, ends)


def _grouped_gemm(random: Random, rows: int, columns: int) -> Operands:
    x, weight = random(rows, _DEPTH), random(_EXPERTS, columns, _DEPTH)
    casts = octile.quantize(x), octile.quantize(weight, (128, 128))
    return (*casts, octile.Offsets(_ends(x))), (x, weight, _ends(x))


def _k_grouped_gemm(random: Random, rows: int, columns: int) -> Operands:
    """Its rows are M, and its groups of K are whole blocks."""
    a, b = random(rows, _DEPTH), random(columns // 4, _DEPTH)
    ends = _ends(a.T)
    return (octile.quantize(a), octile.quantize(b), ends), (a, b, ends)


def _frozen(format: str, multiple: int) -> Case:
    def operands(random: Random, rows: int, columns: int) -> Operands:
        x, weight = random(rows, columns), random(columns, columns)
        layer = torch.nn.Linear(columns, columns, False, "meta")
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        return (octile.nn.Linear.from_linear(layer, format=format), x), (x, weight)

    return Case(lambda layer, x: layer(x), functional.linear, operands, multiple)


def _linear(random: Random, rows: int, columns: int) -> Operands:
    return _both(random(rows, columns), random(columns, columns))


def _grouped_linear(random: Random, rows: int, columns: int) -> Operands:
    x = random(rows, columns)
    return _both(x, random(_EXPERTS, columns // 32 * 16, columns), _ends(x))


def _router(random: Random, rows: int, columns: int) -> Operands:
    return _both(random(rows, columns), random(8 * _EXPERTS, columns), _TOP_K)


def _choices(random: Random, rows: int) -> tuple[Tensor, Tensor]:
    weights, ids = random(rows, _EXPERTS).float().softmax(1).topk(_TOP_K)
    return ids, weights


def _routed(random: Random, rows: int, columns: int) -> Operands:
    return _both(random(rows * _TOP_K, columns), *_choices(random, rows))


def _route_and_combine(y: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return octile.route(ids, _EXPERTS).combine(y, weights)


def _sort_and_sum(y: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows = ids.flatten().argsort().argsort().view_as(ids)
    return (y[rows] * weights.to(y.dtype)[..., None]).sum(1)


def _stacks(random: Random, columns: int, *experts: int) -> list[Tensor]:
    """H is the columns, and I about a quarter of them."""
    inner = columns // 64 * 16
    sizes = (2 * inner, columns), (columns, inner)
    return [random(*experts, *size) / columns**0.5 for size in sizes]


def _experts(random: Random, rows: int, columns: int) -> Operands:
    weights = _stacks(random, columns, _EXPERTS)
    return _both(random(rows, columns), *weights, *_choices(random, rows))


def _mlp(random: Random, rows: int, columns: int) -> Operands:
    return _both(random(rows, columns), *_stacks(random, columns))


def _plain_mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = (x @ gate_up.T).chunk(2, 1)
    return (functional.silu(gate) * up) @ down.T


def _fused(ours: Function, pytorch: Function, given: Callable[..., Operands]) -> Case:
    """Octile gets the two weights, which follow x, in FP8."""

    def operands(random: Random, rows: int, columns: int) -> Operands:
        x, gate_up, down, *routing = arguments = given(random, rows, columns)[1]
        weights = [octile.quantize(each, (128, 128)) for each in (gate_up, down)]
        return (x, *weights, *routing), arguments

    return Case(ours, pytorch, operands, 16)


CASES = {
    "quantize": _cast(octile.quantize),
    "quantize, 128x1": _cast(octile.quantize, (128, 1)),
    "quantize, 128x128": _cast(octile.quantize, (128, 128)),
    "quantize, rows": _cast(octile.quantize, (1, -1)),
    "quantize, MXFP4": _cast(octile.quantize, (1, 32), dtype=torch.float4_e2m1fn_x2, multiple=32),
    "quantize_both": _cast(octile.quantize_both),
    "quantize_both, MX": _cast(octile.quantize_both, (1, 32)),
    "silu_mul_quantize": _cast(octile.silu_mul_quantize, multiple=2),
    "scale_dim0": _cast(octile.scale_dim0),
    "scale_dim1": _cast(octile.scale_dim1),
    "rms_norm_quantize": Case(octile.rms_norm_quantize, functional.rms_norm, _norm),
    "dequantize": Case(octile.dequantize, Tensor.to, _quantized),
    "gemm": Case(octile.gemm, functional.linear, _gemm),
    "grouped_gemm": Case(octile.grouped_gemm, _grouped_mm, _grouped_gemm, 8),
    "k_grouped_gemm": Case(octile.k_grouped_gemm, _grouped_mm, _k_grouped_gemm, 32),
    "nn.Linear": _frozen("block", 16),
    "nn.Linear, mxfp4": _frozen("mxfp4", 32),
    "nn.Linear, int4": _frozen("int4", 128),
    "nn.Linear, nvfp4": _frozen("nvfp4", 32),
    "select_experts": Case(
        octile.select_experts, lambda x, router, k: (x @ router.T).softmax(1).topk(k), _router, 8
    ),
    "route and combine": Case(_route_and_combine, _sort_and_sum, _routed),
    "fused_mlp": _fused(octile.fused_mlp, _plain_mlp, _mlp),
    "fused_moe": _fused(octile.fused_moe, plain.grouped_mm_layer, _experts),
    "linear": Case(octile.linear, functional.linear, _linear, trains=True),
    "grouped_linear": Case(octile.grouped_linear, _grouped_mm, _grouped_linear, 16, True),
    "trainable_moe": Case(octile.trainable_moe, plain.grouped_mm_layer, _experts, 16, True),
}


def call_once(function: Function, arguments: Sequence[Any], trains: bool) -> object:
    if not trains:
        return function(*arguments)
    learned = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    y = function(*arguments)
    return torch.autograd.grad(y, learned, y.detach())


def cliffs(settings: Settings, compiled: bool = False) -> Iterator[Row]:
    """The GPU's time. Where a call is one function of the C API, a C program sees the same."""

    def measure(calls: Mapping[str, timing.Call]) -> dict[str, float]:
        replays = {
            name: timing.Replay(each, _SETS, settings.method) for name, each in calls.items()
        }
        return timing.compare(replays, settings.method)

    return _rows(settings, SIZES, measure, compiled)


def host_cliffs(settings: Settings) -> Iterator[Row]:
    """The host's time for an eager call, at the size at which the GPU keeps up."""
    measure = functools.partial(host_us, sets=_SETS, bursts=_BURSTS, burst_calls=_BURST_CALLS)
    return _rows(settings, dict([min(SIZES.items())]), measure, compiled=False)


def _rows(
    settings: Settings,
    sizes: Mapping[tuple[int, int], Sequence[int]],
    measure: Callable[[Mapping[str, timing.Call]], dict[str, float]],
    compiled: bool,
) -> Iterator[Row]:
    def random(*size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=settings.device)

    def calls(case: Case, size: tuple[int, int], *names: str) -> dict[str, timing.Call]:
        sets = [case.operands(random, *size) for _ in range(_SETS)]

        def call(which: int, index: int) -> object:
            return call_once((case.ours, case.pytorch)[which], sets[index][which], case.trains)

        return {name: functools.partial(call, which) for which, name in enumerate(names)}

    for name, case in CASES.items():
        if compiled:
            torch.compiler.reset()
            case = case._replace(ours=torch.compile(case.ours, fullgraph=True, dynamic=False))
        for (rows, columns), ragged_rows in sizes.items():
            round_size = calls(case, (rows, columns), ROUND)
            ragged = [(each, columns) for each in ragged_rows] + [(rows, columns - case.multiple)]
            for size in ragged:
                row: Row = {"problem": f"{name}: {size[0]}x{size[1]}", "us": {}, "failures": {}}
                with attempt(OCTILE, row["failures"]):
                    names = [OCTILE, PYTORCH] if settings.peers else [OCTILE]
                    row["us"] = measure(calls(case, size, *names) | round_size)
                yield row
