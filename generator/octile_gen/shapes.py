"""The record that describes one GEMM problem."""

from __future__ import annotations

from dataclasses import dataclass

GRANULARITIES = ((1, 1), (1, 128), (128, 1), (128, 128))
ROW_GROUPED_LAYOUTS = ("offsets", "indices", "masked")
LAYOUTS = ("dense", *ROW_GROUPED_LAYOUTS, "k_grouped")
MAX_SIZE = 2**24
MAX_GROUPS = 4096
MAX_ELEMENTS = 2**34


class ShapeError(ValueError):
    """A shape, or a file of shapes, that cannot be used."""


@dataclass(frozen=True, order=True)
class Shape:
    """`a [m, k] @ b [n, k].T`. Grouped layouts count `m` per group; `k_grouped` counts `k` so."""

    m: int
    n: int
    k: int
    granularity: tuple[int, int] = (1, 128)
    layout: str = "dense"
    groups: int = 1

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_layout()

    def __str__(self) -> str:
        text = f"{self.m}x{self.n}x{self.k}"
        if self.layout != "dense":
            return f"{self.groups} groups of {text}, {self.layout}"
        if self.granularity != (1, 128):
            return f"{text}, {self.granularity[0]}x{self.granularity[1]} scales"
        return text

    def _check_sizes(self) -> None:
        for name in ("m", "n", "k", "groups"):
            size, limit = getattr(self, name), MAX_GROUPS if name == "groups" else MAX_SIZE
            if not 1 <= size <= limit:
                raise ShapeError(f"{name} is {size}; it must be from 1 to {limit}")
        if self.k % 16:
            raise ShapeError(f"k is {self.k}; it must be a multiple of 16")
        elements = self.groups * max(self.m * self.k, self.n * self.k, self.m * self.n)
        if elements > MAX_ELEMENTS:
            raise ShapeError(f"{self} has a tensor of {elements} elements; the limit is 2^34")

    def _check_layout(self) -> None:
        if self.layout not in LAYOUTS:
            raise ShapeError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        if self.granularity not in GRANULARITIES:
            raise ShapeError(f"granularity is {self.granularity}; use 1x1, 1x128, 128x1 or 128x128")
        if self.layout == "dense" and self.groups != 1:
            raise ShapeError(f"a dense shape has 1 group, not {self.groups}; name a grouped layout")
        if self.layout in ROW_GROUPED_LAYOUTS and self.granularity != (1, 128):
            raise ShapeError(f"the {self.layout} layout needs granularity 1x128")
        if self.layout == "k_grouped" and (self.granularity != (1, 1) or self.k % 128):
            raise ShapeError("the k_grouped layout needs granularity 1x1 and k a multiple of 128")
