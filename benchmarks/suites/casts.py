"""The `casts` suite: every cast beside `torch.compile`, and against the card's ceiling.

The ceiling is the bandwidth of the compiled row-wise cast at the same size.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import octile
from benchmarks.contenders import plain_casts as plain
from benchmarks.contest import noting_failure
from benchmarks.report.results import Row
from octile import reference
from octile.scaled import FP4, PER_ROW
from octile.tune import timing

Size = tuple[int, int]
Function = Callable[..., Any]

LARGE_SIZES = ((16384, 16384), (4096, 4096))
ROW_SIZES = ((262144, 256), (512, 131072))  # for the cast whose kernel depends on a row's length
SIZES = (*LARGE_SIZES, *ROW_SIZES, (128, 7168), (16, 7168), (1, 7168))
_PEER_TOLERANCE = 0.02  # it divides approximately, which changes how a few elements round
_MOST_WORKERS = 14


@dataclass(frozen=True)
class Cast:
    name: str
    function: str  # of both `octile` and `octile.reference`
    arguments: tuple[object, ...]
    plain: Function | None  # PyTorch has no conversion to FP4
    row_wise: bool = False
    dtype: torch.dtype | None = None

    def inputs(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(octile.quantize(x)) if self.function == "dequantize" else (x,)

    def call(self, module: object, *inputs: Tensor) -> Any:
        operand = inputs if self.function == "dequantize" else inputs[0]
        keywords = {"dtype": self.dtype} if self.dtype else {}
        return getattr(module, self.function)(operand, *self.arguments, **keywords)


CASTS = (
    Cast("1x128", "quantize", ((1, 128),), partial(plain.along_rows, size=128), row_wise=True),
    Cast("MX dim0", "quantize", ((1, 32),), partial(plain.along_rows, size=32), row_wise=True),
    Cast("scale_dim0", "scale_dim0", (32,), plain.scale_dim0, row_wise=True),
    Cast("silu_mul_quantize", "silu_mul_quantize", (), plain.silu_mul, row_wise=True),
    Cast("dequantize", "dequantize", (), plain.dequantize, row_wise=True),
    Cast("128x1", "quantize", ((128, 1),), partial(plain.along_columns, size=128)),
    Cast("MX dim1", "quantize", ((32, 1),), partial(plain.along_columns, size=32)),
    Cast("scale_dim1", "scale_dim1", (32,), plain.scale_dim1),
    Cast("128x128", "quantize", ((128, 128),), plain.squares),
    Cast("both, 1x128", "quantize_both", ((1, 128),), partial(plain.both_ways, size=128)),
    Cast("both, MX", "quantize_both", ((1, 32),), partial(plain.both_ways, size=32)),
    Cast("both, 128x128", "quantize_both", ((128, 128),), plain.squares_both_ways),
    Cast("MXFP4 dim0", "quantize", ((1, 32),), None, row_wise=True, dtype=FP4),
    Cast("MXFP4 dim1", "quantize", ((32, 1),), None, dtype=FP4),
    Cast("per row", "quantize", (PER_ROW,), plain.whole_rows, row_wise=True),
)
CEILING = CASTS[0]


def casts_at(size: Size, names: Sequence[str] = ()) -> list[Cast]:
    """The ceiling first, and then those of `names`, by default all, that run at this size."""
    chosen = [cast for cast in CASTS[1:] if not names or cast.name in names]
    if size in ROW_SIZES:
        chosen = [cast for cast in chosen if cast.arguments == (PER_ROW,)]
    chosen = [cast for cast in chosen if cast.row_wise or size in LARGE_SIZES]
    return [CEILING, *chosen] if chosen or CEILING.name in names else []


def run(
    method: timing.Method, peers: bool = True, device: str = "cuda", names: Sequence[str] = ()
) -> Iterator[Row]:
    """A row for each cast and size. Without `peers`, only the ceiling is compiled."""
    for size in SIZES:
        x = torch.randn(size, dtype=torch.bfloat16, device=device)
        ceiling = None
        for cast in casts_at(size, names):
            row = measure(cast, x, method, compiled=peers or cast is CEILING)
            ceiling = ceiling or row
            if "torch.compile" in ceiling["us"]:
                row["us"]["ceiling"] = ceiling["us"]["torch.compile"]
            yield row | {"ceiling_bytes": ceiling["bytes"]}


def measure(cast: Cast, x: Tensor, method: timing.Method, compiled: bool) -> Row:
    inputs = cast.inputs(x)
    expected = _tensors(cast.call(reference, *inputs))
    moved = sum(tensor.nbytes for tensor in (*inputs, *expected))
    sets = timing.set_count(moved)
    copies = list(zip(*(timing.copies(tensor, sets) for tensor in inputs), strict=True))
    contenders: dict[str, tuple[Function, float]] = {"octile": (partial(cast.call, octile), 0.0)}
    if compiled and cast.plain:
        contenders["torch.compile"] = (_compile(cast), _PEER_TOLERANCE)
    failures: dict[str, str] = {}
    replays = {}
    for name, (function, tolerance) in contenders.items():
        with noting_failure(name, failures):
            _check(_tensors(function(*inputs)), expected, tolerance)
            replays[name] = timing.Replay(partial(_on_set, function, copies), sets, method)
    return {
        "cast": cast.name,
        "rows": x.shape[0],
        "columns": x.shape[1],
        "bytes": moved,
        "us": timing.compare(replays, method),
        "failures": failures,
    }


def warm_up(peers: bool = True, names: Sequence[str] = ()) -> None:
    """Fills Inductor's cache from many processes, since each compile takes seconds."""
    jobs = [
        (cast, size)
        for size in SIZES
        for cast in casts_at(size, names)
        if cast.plain and (peers or cast is CEILING)
    ]
    workers = min(max(1, len(os.sched_getaffinity(0)) - 2), _MOST_WORKERS, len(jobs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile_once, jobs))


def _compile_once(job: tuple[Cast, Size]) -> None:
    cast, size = job
    with noting_failure(cast.name, {}):  # `measure` meets the same failure, and reports it
        _compile(cast)(*cast.inputs(torch.randn(size, dtype=torch.bfloat16, device="cuda")))


def _compile(cast: Cast) -> Function:
    torch._dynamo.config.recompile_limit = len(CASTS) * len(SIZES)
    # Workers disturb each other's trials of launch settings, so their choices are not kept.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    assert cast.plain
    return torch.compile(cast.plain, fullgraph=True, dynamic=False, options=options)


def _on_set(function: Function, copies: Sequence[Sequence[Tensor]], index: int) -> object:
    return function(*copies[index])


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [tensor for part in result for tensor in _tensors(part)]


def _check(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype == FP4:
            result = result.view(torch.uint8)
        values = wanted.view(result.dtype).float()  # the peer's MX scales are plain bytes
        error = float((result.float() - values).norm() / values.norm())
        if not error <= tolerance:
            raise ArithmeticError(f"wrong result: relative error {error:.2g}")
