"""Random operands for one GEMM problem, as the tuner and the benchmarks time and check it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Sequence

import torch

import octile
from octile.formats import Quantized, Weight, format_named, read, read_weight
from octile.scaled import E8M0, FP4, Scaled, ceil_div, round_up, scale_shape
from octile.tune import timing
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

# Rounding to bfloat16 errs by 3.9e-3 at the very most, and a wrong scale or tile by about 1e-1.
TOLERANCE = 5e-3
BLOCK = 128
_SPREAD = 0.3
MOST_SETS = 1024
_MOST_STREAMING_ROWS = 512  # the tallest cluster of tiles
_CHECKED_GROUPS = 4
_CHECKED_ROWS = 32
_E4M3_MAX = 448.0
_DEVIATION = _E4M3_MAX / 4
_DRAWN_ROWS = 1021  # a prime, so that the repeats line up with no tile or expert
_MASKED_CAPACITY_STEP = 256

Call = Callable[[int], torch.Tensor]  # takes the index of a set of operands


def format_name(format: str) -> str:
    """A shape's format as `octile.explain` takes it."""
    return "block" if format == "fp8" else format


def group_sizes(shape: Shape) -> list[int]:
    """Rows per group (columns under `k_grouped`): the shape's own, or within 30% of its figure."""
    if shape.layout == "dense" or shape.group_sizes:
        return list(shape.group_sizes or [shape.m])
    draw = random.Random(shape.groups)
    factors = [draw.uniform(1 - _SPREAD, 1 + _SPREAD) for _ in range(shape.groups)]
    if shape.layout == "k_grouped":
        return [round(shape.k // BLOCK * factor) * BLOCK for factor in factors]
    return [round(shape.m * factor) for factor in factors]


def group_starts(sizes: Sequence[int], alignment: int) -> list[int]:
    """Where each group starts, and then the padded total."""
    return [0, *itertools.accumulate(round_up(size, alignment) for size in sizes)]


def random_operand(size: Sequence[int], block_rows: int, device: torch.device | str) -> Scaled:
    """Normal data that fills e4m3's range, as a cast leaves it, under scales that all differ."""
    generator = torch.Generator(device).manual_seed(math.prod(size) + block_rows)
    data = torch.empty(tuple(size), dtype=torch.float16, device=device)
    data.normal_(0, _DEVIATION, generator=generator).clamp_(-_E4M3_MAX, _E4M3_MAX)
    *batch, rows, columns = size
    scale_rows, k_blocks = ceil_div(rows, block_rows), ceil_div(columns, BLOCK)
    if block_rows == 1:
        scale = torch.empty(*batch, k_blocks, round_up(rows, 4), device=device).mT[..., :rows, :]
    else:
        scale = torch.empty(*batch, scale_rows, k_blocks, device=device)
    scale.uniform_(0.5 / _DEVIATION, 1.5 / _DEVIATION, generator=generator)
    return Scaled(data.to(torch.float8_e4m3fn), scale)


def random_weight(
    format: str,
    size: Sequence[int],
    device: torch.device | str,
    block_rows: int = BLOCK,
    zero_points: bool = False,
) -> Quantized:
    """A weight as a checkpoint would hold it, which keeps its input's deviation on average.

    Rows, or blocks of `block_rows`, differ in size. The data repeats after `_DRAWN_ROWS` rows,
    which is many times faster than drawing and casting gigabytes. Only INT4 has `zero_points`.
    """
    draw = torch.Generator(device).manual_seed(sum(size))
    rows, k = torch.arange(math.prod(size[:-1]), device=device), size[-1]
    drawn = min(len(rows), _DRAWN_ROWS), k

    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.index_select(0, rows % _DRAWN_ROWS).unflatten(0, size[:-1])

    def magnitudes(shape: Sequence[int]) -> torch.Tensor:
        return (torch.rand(shape, device=device, generator=draw) + 0.5) / math.sqrt(k)

    if format != "block":
        values = torch.randn(drawn, device=device, generator=draw) * magnitudes((drawn[0], 1))
        if zero_points:
            return octile.Int4.quantize(values, symmetric=False).map(repeated)
        return format_named(format).quantize(values).with_scale_grid().map(repeated)
    data = random_operand(drawn, BLOCK, device).data
    scale = magnitudes(scale_shape(size, (block_rows, BLOCK))) / _DEVIATION
    return format_named(format)(repeated(data.view(torch.uint8)).view(data.dtype), scale)


def as_served(weight: Quantized) -> Weight:
    """The weight as its format's own instances read it, which for some formats means packed."""
    return octile.pack(weight) if weight.record.runs_uncast else Scaled(*weight)


def served_options(options: octile.Options | None, cast_input: bool) -> octile.Options:
    """The options of a call on 4-bit weights, which in a model nothing writes."""
    return dataclasses.replace(options or octile.Options(), cast_input=cast_input, constant_b=True)


def operand_copies(operand: Scaled, count: int) -> list[Scaled]:
    def copies(tensor: torch.Tensor) -> list[torch.Tensor]:
        bits = tensor.view(torch.uint8) if tensor.dtype in (FP4, E8M0) else tensor
        return [each.view(tensor.dtype) for each in timing.copies(bits, count)]

    return list(map(Scaled, *map(copies, operand)))


class Problem:
    """Equal sets `a[i]`, `b[i]`, `out[i]` for a shape, enough to keep L2 cold.

    With `accumulate` the call adds into float32.
    """

    tolerance = TOLERANCE
    _check: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None

    def __init__(
        self,
        shape: Shape,
        *,
        accumulate: bool = False,
        device: torch.device | str = "cuda",
    ) -> None:
        self.shape, self.accumulate, self.device = shape, accumulate, torch.device(device)
        self.sizes = group_sizes(shape)
        streams = shape.layout == "dense" and shape.m <= _MOST_STREAMING_ROWS
        count = timing.streamed_set_count if streams else timing.set_count
        self.sets = min(count(self.bytes), MOST_SETS)
        b_size: tuple[int, ...] = (shape.n, shape.k)
        if shape.layout in ROW_GROUPED_LAYOUTS:
            b_size = (shape.groups, *b_size)
        elif shape.layout == "k_grouped":
            b_size = (shape.n, sum(self.sizes))
        if shape.format == "fp8":
            b = random_operand(b_size, shape.granularity[1], device)
        else:
            b = Scaled(*as_served(random_weight(shape.format, b_size, device)))
        self.b = operand_copies(b, self.sets)
        self._lay_out(None)

    @property
    def flops(self) -> int:
        other = self.shape.m if self.shape.layout == "k_grouped" else self.shape.k
        return 2 * sum(self.sizes) * self.shape.n * other

    @property
    def bytes(self) -> int:
        """The valid data that a call reads and writes, without the scales."""
        shape, total = self.shape, sum(self.sizes)
        out_bytes = 4 if self.accumulate else 2
        if shape.layout == "k_grouped":
            return (shape.m + shape.n) * total + shape.groups * shape.m * shape.n * out_bytes
        weight_bytes = shape.groups * shape.n * FORMATS[shape.format].data_bytes(shape.k)
        return total * (shape.k + shape.n * out_bytes) + weight_bytes

    def in_layout(self, layout: str, alignment: int | None = None) -> Problem:
        """The same routing and weights. Groups are aligned by default to 1, or 128 for indices."""
        other = copy.copy(self)
        other.shape = dataclasses.replace(self.shape, layout=layout)
        other._lay_out(alignment)
        return other

    def accumulating(self) -> Problem:
        """The same operands, added into float32."""
        other = copy.copy(self)
        other.accumulate = True
        other.out = other._outputs(self.out[0].shape)
        return other

    def with_row_major_scales(self) -> Problem:
        """The same operands, with `a`'s scales contiguous along K."""
        other = copy.copy(self)
        scales = timing.copies(self.a[0].scale.new_empty(self.a[0].scale.shape), self.sets)
        other.a = [Scaled(a.data, s.copy_(a.scale)) for a, s in zip(self.a, scales, strict=True)]
        return other

    def fed(self) -> tuple[Problem, Feed]:
        """The same problem with one `a` for all sets, and the feed that rewrites it."""
        data, scale = self.a[0]
        feed = Feed([(data,)] * self.sets)
        other = copy.copy(self)
        other.a = [Scaled(feed.tensors[0], scale)] * self.sets
        return other, feed

    def call(self, options: octile.Options | None = None) -> Call:
        """Octile's public call on set `i`."""
        a, b, out, add = self.a, self.b, self.out, self.accumulate
        if self.shape.layout == "dense":
            return lambda i: octile.gemm(a[i], b[i], out=out[i], accumulate=add, options=options)
        if self.shape.layout == "k_grouped":
            return lambda i: octile.k_grouped_gemm(
                a[i], b[i], self.routing, out=out[i], accumulate=add, options=options
            )
        groups = self._groups()
        return lambda i: octile.grouped_gemm(
            a[i], b[i], groups, out=out[i], expected_m=self.shape.m, options=options
        )

    def plan(self, options: octile.Options | None = None) -> octile.Plan:
        """What `call(options)` runs, given scales in the fastest layout."""
        shape, (m, k) = self.shape, self.a[0].data.shape[-2:]
        return octile.explain(
            m,
            shape.n,
            k,
            granularity=shape.granularity,
            options=options,
            batch=shape.groups,
            out_dtype=self.out[0].dtype,
            layout=shape.layout,
            alignment=self.alignment if shape.layout in ("offsets", "indices") else None,
            expected_m=shape.m if shape.layout in ROW_GROUPED_LAYOUTS else None,
            b_format=format_name(shape.format),
        )

    def error(self, call: Call) -> float:
        """Runs `call(0)` on a poisoned output and gives its relative L2 error on sampled rows.

        The error is infinite if any valid element was left unwritten. Compare with `tolerance`.
        """
        self.out[0].fill_(0 if self.accumulate else math.nan)
        result = call(0).reshape(-1, self.shape.n)
        if self._check is None:
            self._check = self._prepare_check()
        valid_rows, sampled_rows, expected = self._check
        error = (result[sampled_rows].double() - expected).norm() / expected.norm()
        value = float(error + 0 * result.sum(dim=1, dtype=torch.float32)[valid_rows].sum())
        return value if math.isfinite(value) else math.inf

    def _outputs(self, size: Sequence[int]) -> tuple[torch.Tensor, ...]:
        dtype = torch.float32 if self.accumulate else torch.bfloat16
        return timing.copies(torch.zeros(tuple(size), dtype=dtype, device=self.device), self.sets)

    def _lay_out(self, alignment: int | None) -> None:
        shape, sizes = self.shape, self.sizes
        self.alignment = alignment or (BLOCK if shape.layout == "indices" else 1)
        *self.starts, total = group_starts(sizes, self.alignment)
        routing = [start + size for start, size in zip(self.starts, sizes, strict=True)]
        a_size: tuple[int, ...] = (total, shape.k)
        out_size: tuple[int, ...] = (total, shape.n)
        if shape.layout == "k_grouped":
            a_size, out_size = (shape.m, total), (shape.groups, shape.m, shape.n)
        elif shape.layout == "masked":
            capacity = round_up(max(sizes), _MASKED_CAPACITY_STEP)
            self.starts, routing = [group * capacity for group in range(shape.groups)], sizes
            a_size, out_size = (shape.groups, capacity, shape.k), (shape.groups, capacity, shape.n)
        elif shape.layout == "indices":
            routing = []
            for group, size in enumerate(sizes):
                routing += [group] * size + [-1] * (-size % self.alignment)
        self.routing = torch.tensor(routing, dtype=torch.int32, device=self.device)
        self.a = operand_copies(
            random_operand(a_size, shape.granularity[0], self.device), self.sets
        )
        self.out = self._outputs(out_size)
        self._check = None

    def _groups(self) -> octile.Offsets | octile.Indices | octile.Masked:
        if self.shape.layout == "masked":
            return octile.Masked(self.routing)
        layout = octile.Offsets if self.shape.layout == "offsets" else octile.Indices
        return layout(self.routing, self.alignment)

    def _prepare_check(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """With the output as one matrix: its valid rows, some sampled rows, and their values."""
        shape = self.shape
        spans = list(zip(self.starts, self.sizes, strict=True))
        if shape.layout == "k_grouped":
            spans = [(group * shape.m, shape.m) for group in range(shape.groups)]
        sampled, expected = [], []
        for group in sample_of(shape.groups, _CHECKED_GROUPS):
            start, count = spans[group]
            rows = torch.tensor(sample_of(count, _CHECKED_ROWS), device=self.device)
            sampled.append(start + rows)
            expected.append(self._product(group, rows))
        valid = torch.cat([torch.arange(start, start + count) for start, count in spans])
        return valid.to(self.device), torch.cat(sampled), torch.cat(expected)

    def _product(self, group: int, rows: torch.Tensor) -> torch.Tensor:
        """These rows of one group's result, in float64."""
        shape, a, b = self.shape, self.a[0], self.b[0]
        columns = slice(None)
        if shape.layout == "k_grouped":
            columns = slice(self.starts[group], self.starts[group] + self.sizes[group])
        elif shape.layout == "masked":
            a = Scaled(a.data[group], a.scale[group])
        else:
            rows = rows + self.starts[group]
        if shape.layout in ROW_GROUPED_LAYOUTS:
            b = Scaled(b.data[group], b.scale[group])
        data = a.data.view(torch.uint8)[rows].view(a.data.dtype)
        left = read("a", (data, a.scale[rows // shape.granularity[0]])).values(torch.float64)
        return left[:, columns] @ read_weight("b", b).values(torch.float64)[:, columns].T


def sample_of(count: int, most: int) -> list[int]:
    """The first and last of `range(count)`, and seeded picks between."""
    return sorted({0, count - 1, *random.Random(count).sample(range(count), min(count, most - 2))})
