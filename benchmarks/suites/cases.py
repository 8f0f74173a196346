"""The problems on which Octile meets its peers, by the table that reports them."""

from collections.abc import Sequence
from dataclasses import dataclass

from octile.tune.problems import Problem
from octile_gen.shapes import GRANULARITIES, Shape

# (N, K) of DeepSeek-V3's linear layers.
WEIGHTS = (
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
)


@dataclass(frozen=True)
class Case:
    shape: Shape
    sizes: tuple[int, ...] | None = None  # rows per group, in place of the seeded routing
    accumulate: bool = False
    row_major_scales: bool = False
    constant_b: bool = False  # also time Octile with that promise

    def problem(self, device: str) -> Problem:
        problem = Problem(self.shape, sizes=self.sizes, accumulate=self.accumulate, device=device)
        return problem.with_row_major_scales() if self.row_major_scales else problem


def _dense(rows: Sequence[int]) -> list[Shape]:
    return [Shape(m, n, k) for m in rows for n, k in WEIGHTS]


def _experts(*problems: tuple[int, int, int, int]) -> list[Case]:
    return [Case(Shape(m, n, k, layout="offsets", groups=groups)) for groups, m, n, k in problems]


CASES: dict[str, list[Case]] = {
    "groupwise": [Case(Shape(1024, 512, 1024, granularity)) for granularity in GRANULARITIES],
    "decode": [Case(shape, constant_b=True) for shape in _dense((1, 16))],
    "batch": [Case(shape) for shape in _dense((64, 128, 512))],
    "prefill": [Case(shape) for shape in _dense((4096,))],
    "ragged": [Case(shape) for shape in _dense((1000, 3072, 4224))],
    "wgrad": [Case(Shape(m, n, 4096, (1, 1))) for m, n in ((4096, 7168), (7168, 2048))],
    # DeepGEMM, the only peer here, always adds into float32, so Octile does too.
    "wgrad-grouped": [
        Case(Shape(m, n, 4096, (1, 1), "k_grouped", 8), accumulate=True)
        for m, n in ((4096, 7168), (7168, 2048))
    ],
    "small-groups": [
        Case(Shape(128, n, k, layout="offsets", groups=4), sizes=(150, 110, 140, 120))
        for n in (3072, 4096, 6144, 7168)
        for k in (128, 256)
    ],
    "moe-decode": _experts(
        (32, 20, 4096, 4096), (32, 20, 7168, 3072), (128, 32, 1536, 2048), (128, 32, 2048, 768)
    ),
    "moe-batch": _experts((32, 192, 4096, 4096), (32, 192, 7168, 3072), (128, 256, 1536, 2048)),
    "moe-prefill": _experts((4, 8192, 4096, 4096), (8, 4096, 7168, 3072)),
    "row-major": [Case(shape, row_major_scales=True) for shape in _dense((16, 128, 4096))],
}
