"""The records that describe one problem: a GEMM, or an expert layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from octile_gen.catalog.codes import (
    GRANULARITIES,
    LAYOUTS,
    MOE_CHUNK_TOKENS,
    MOST_TOP_K,
    Pair,
    spell,
)
from octile_gen.catalog.formats import DECODED_FORMATS, FORMATS
from octile_gen.errors import GeneratorError
from octile_gen.nominal import NOMINAL

ROW_GROUPED_LAYOUTS = ("offsets", "indices", "masked")
MAX_SIZE = 2**24
MAX_GROUPS = 4096
MAX_ELEMENTS = 2**34
FOLDED_FROM_ROWS = NOMINAL["fold_from_rows"]
LAYER_GRANULARITIES = ((1, 1), (1, 128))


class ShapeError(GeneratorError, ValueError):
    """A shape, or a file of shapes, that cannot be used."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of any ShapeError."""
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{place}: {error}") from None


def _check_range(name: str, size: int, limit: int) -> None:
    if not 1 <= size <= limit:
        raise ShapeError(f"{name} is {size}; it must be from 1 to {limit}")


def _check_format(format: str, granularity: Pair) -> None:
    if format not in FORMATS:
        raise ShapeError(f"format is {format!r}; use one of {', '.join(FORMATS)}")
    if format != "fp8" and granularity != (1, 128):
        raise ShapeError(f"{format} has its own scales, so it takes no other granularity")


def spell_granularity(shape: "AnyShape") -> str:
    """As files write it. Any format but FP8 stands in its place."""
    return spell(shape.granularity) if shape.format == "fp8" else shape.format


@dataclass(frozen=True, order=True)
class Shape:
    """`a [m, k] @ b [n, k].T`. In a grouped layout, `m` is per group; in `k_grouped`, `k` is."""

    m: int
    n: int
    k: int
    granularity: tuple[int, int] = (1, 128)
    layout: str = "dense"
    groups: int = 1
    format: str = "fp8"  # of b
    # These two tell the tuner how to time it, and are no part of its rule.
    group_sizes: tuple[int, ...] = field(default=(), compare=False)  # or random ones around m
    back_to_back: bool = field(default=False, compare=False)  # or as in a model

    def __post_init__(self) -> None:
        _check_format(self.format, self.granularity)
        self._check_sizes()
        self._check_layout()
        if self.group_sizes:
            self._check_group_sizes()

    def __str__(self) -> str:
        text = f"{self.m}x{self.n}x{self.k}"
        if self.layout != "dense":
            text = f"{self.groups} groups of {text}, {self.layout}"
        elif self.granularity != (1, 128):
            text = f"{text}, {spell(self.granularity)} scales"
        return text if self.format == "fp8" else f"{text}, {self.format}"

    @property
    def is_uncast(self) -> bool:
        """A dense shape with a 4-bit `b` stands for a linear, whose input is not cast."""
        return self.layout == "dense" and FORMATS[self.format].runs_uncast

    def as_dispatched(self) -> "Shape":
        """With many rows, the library folds an MXFP8 `b` into FP8 with 1x128 scales beforehand."""
        folds = self.layout == "dense" and FORMATS[self.format].packing == "fold"
        if not folds or self.m < FOLDED_FROM_ROWS:
            return self
        return replace(self, granularity=(1, 1), format="fp8")

    def _check_sizes(self) -> None:
        for name in ("m", "n", "k", "groups"):
            _check_range(name, getattr(self, name), MAX_GROUPS if name == "groups" else MAX_SIZE)
        if self.k % (multiple := FORMATS[self.format].k_multiple):
            raise ShapeError(f"k is {self.k}; it must be a multiple of {multiple}")
        elements = self.groups * max(self.m * self.k, self.n * self.k, self.m * self.n)
        if elements > MAX_ELEMENTS:
            raise ShapeError(f"{self} has a tensor of {elements} elements; the limit is 2^34")

    def _check_layout(self) -> None:
        if self.layout not in LAYOUTS:
            raise ShapeError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        if self.granularity not in GRANULARITIES:
            choices = ", ".join(map(spell, GRANULARITIES))
            raise ShapeError(f"granularity is {spell(self.granularity)}; use one of {choices}")
        if self.layout == "dense" and self.groups != 1:
            raise ShapeError(f"a dense shape has 1 group, not {self.groups}; name a grouped layout")
        if self.layout in ROW_GROUPED_LAYOUTS and self.granularity != (1, 128):
            raise ShapeError(f"the {self.layout} layout needs granularity 1x128")
        if self.layout == "k_grouped" and (self.granularity != (1, 1) or self.k % 128):
            raise ShapeError("the k_grouped layout needs granularity 1x1 and k a multiple of 128")

    def _check_group_sizes(self) -> None:
        if self.layout not in ROW_GROUPED_LAYOUTS or len(self.group_sizes) != self.groups:
            raise ShapeError("tune_group_sizes needs groups of rows, and one size for each group")
        for size in self.group_sizes:
            _check_range("a size in tune_group_sizes", size, self.m * self.groups)


@dataclass(frozen=True, order=True)
class ExpertLayer:
    """A call of `octile.fused_moe`. Granularity (1, 1) stands for weights in 1x128 blocks."""

    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    granularity: tuple[int, int] = (1, 128)
    format: str = "fp8"  # of both weights

    def __post_init__(self) -> None:
        _check_format(self.format, self.granularity)
        _check_range("tokens", self.tokens, MAX_SIZE)
        _check_range("experts", self.experts, MAX_GROUPS)
        _check_range("top_k", self.top_k, MOST_TOP_K)
        for name, size in (("hidden", self.hidden), ("inner", self.inner)):
            _check_range(name, size, MAX_SIZE // 2)
            if size % (multiple := FORMATS[self.format].layer_multiple):
                raise ShapeError(f"{name} is {size}; it must be a multiple of {multiple}")
        if self.granularity not in LAYER_GRANULARITIES:
            raise ShapeError(
                f"granularity is {spell(self.granularity)}; an expert layer takes 1x128 or 1x1, "
                f"or {' or '.join(DECODED_FORMATS)}"
            )
        if (elements := self.experts * 2 * self.inner * self.hidden) > MAX_ELEMENTS:
            raise ShapeError(f"gate_up would have {elements} elements; the limit is 2^34")
        with located(str(self)):
            self.gemms()

    def __str__(self) -> str:
        scales = "" if self.granularity == (1, 128) else f", {spell(self.granularity)} scales"
        scales = scales if self.format == "fp8" else f", {self.format}"
        return (
            f"{self.tokens} tokens through {self.top_k} of {self.experts} experts "
            f"of {self.hidden}x{self.inner}{scales}"
        )

    @property
    def is_uncast(self) -> bool:
        return FORMATS[self.format].runs_uncast

    def gemms(self) -> tuple[Shape, Shape]:
        """The sizes of its two GEMMs in one chunk, over the experts that even routing reaches."""
        tokens = min(self.tokens, MOE_CHUNK_TOKENS)
        passed_over = max(1 - self.top_k / self.experts, 0) ** tokens
        groups = max(round(self.experts * (1 - passed_over)), 1)
        rows = max(round(tokens * self.top_k / groups), 1)
        gate_up = Shape(rows, 2 * self.inner, self.hidden, (1, 128), "offsets", groups, self.format)
        return gate_up, replace(gate_up, n=self.hidden, k=self.inner)


AnyShape = Shape | ExpertLayer


def newest_feature(shape: AnyShape, version_of_format: int) -> tuple[int, str]:
    """The first version of a file that may hold this shape, and what needs that version."""
    if isinstance(shape, ExpertLayer) and version_of_format <= 2:
        return 2, "an expert layer"
    return version_of_format, shape.format
