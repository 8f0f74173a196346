"""Every cast beside `torch.compile`, and against the card's ceiling.

The ceiling is the bandwidth of the compiled row-wise cast at the same size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import octile
from benchmarks.contenders import plain
from benchmarks.contest import Entry, Settings, Workload, check_error, relative_error
from benchmarks.report.results import CEILING, COMPILED, OCTILE_CAST, Row
from benchmarks.suites.table import Table
from octile import reference
from octile.scaled import FP4, PER_ROW
from octile.tune import timing

_PEER_TOLERANCE = 0.02  # it divides approximately, which changes how a few elements round


@dataclass(frozen=True)
class Cast:
    name: str
    function: str  # of both `octile` and `octile.reference`
    arguments: tuple[object, ...]
    plain: Callable[..., Any] | None  # PyTorch has no conversion to FP4
    row_wise: bool = False
    dtype: torch.dtype | None = None

    def call(self, module: object, *inputs: Tensor) -> Any:
        operand = inputs if self.function == "dequantize" else inputs[0]
        keywords = {"dtype": self.dtype} if self.dtype else {}
        return getattr(module, self.function)(operand, *self.arguments, **keywords)


# The first is the ceiling.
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


@dataclass(frozen=True)
class CastCase:
    cast: Cast
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.cast.name}, {self.rows}x{self.columns}"

    def workload(self, device: str) -> Workload:
        x = torch.randn(self.rows, self.columns, dtype=torch.bfloat16, device=device)
        return _CastInputs(self.cast, x)


class _CastInputs(Workload):
    """An entry's `prepare` takes the cast and returns a function of its inputs."""

    def __init__(self, cast: Cast, x: Tensor) -> None:
        inputs = tuple(octile.quantize(x)) if cast.function == "dequantize" else (x,)
        self._cast, self._expected = cast, _tensors(cast.call(reference, *inputs))
        moved = sum(tensor.nbytes for tensor in (*inputs, *self._expected))
        self.sets = timing.set_count(moved)
        self._copies = list(zip(*(timing.copies(each, self.sets) for each in inputs), strict=True))
        self.facts = {"cast": cast.name, "rows": len(x), "columns": x.shape[1], "bytes": moved}

    def checked_call(self, entry: Entry) -> timing.Call:
        function = entry.prepare(self._cast)
        tolerance = _PEER_TOLERANCE if entry.contender == COMPILED else 0.0
        results = _tensors(function(*self._copies[0]))
        for result, expected in zip(results, self._expected, strict=True):
            # PyTorch can't convert FP4, and the peer's MX scales are plain bytes.
            bits = torch.uint8 if expected.dtype == FP4 else result.dtype
            check_error(relative_error(result.view(bits), expected.view(bits)), tolerance)
        return lambda index: function(*self._copies[index])


class _CastTable(Table):
    def __call__(self, settings: Settings) -> Iterator[Row]:
        for row in super().__call__(settings):
            if row["cast"] == CASTS[0].name:
                ceiling = row
            if COMPILED in ceiling["us"]:
                row["us"][CEILING] = ceiling["us"][COMPILED]
            yield row | {"ceiling_bytes": ceiling["bytes"]}


def _entries(case: CastCase, settings: Settings) -> list[Entry]:
    ours = Entry(OCTILE_CAST, lambda cast: partial(cast.call, octile))
    is_wanted = settings.compiled_casts or case.cast.name == CASTS[0].name
    return [ours, Entry(COMPILED, _compile)] if case.cast.plain and is_wanted else [ours]


def _compile(cast: Cast) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = len(TABLE.cases)
    # While warming up, workers disturb each other's trials of launch settings, so none are kept.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    assert cast.plain
    return torch.compile(cast.plain, fullgraph=True, dynamic=False, options=options)


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [t for r in result for t in _tensors(r)]


_ROW_WISE = [cast for cast in CASTS if cast.row_wise]
# The per-row cast's kernel depends on the length of a row.
_CEILING_AND_PER_ROW = CASTS[0], CASTS[-1]
TABLE = _CastTable(
    [
        *(CastCase(cast, size, size) for size in (16384, 4096) for cast in CASTS),
        *(
            CastCase(cast, *size)
            for size in ((262144, 256), (512, 131072))
            for cast in _CEILING_AND_PER_ROW
        ),
        *(CastCase(cast, rows, 7168) for rows in (128, 16, 1) for cast in _ROW_WISE),
    ],
    _entries,
)
