"""Draws a run's rows."""

import collections
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.report import results
from benchmarks.report.results import CEILING, COMPILED, OCTILE, OCTILE_CAST, Row

_SPEEDUP_TICKS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6)
_CAST_BARS = {OCTILE_CAST: (OCTILE, "#1f6fb2"), COMPILED: (COMPILED, "#b8b8b8")}


def speedup_over_m(rows: Sequence[Row]) -> Figure | None:
    """One line for each size of weights, and their geometric mean."""
    lines: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for row in rows:
        if speedup := results.speedup(row):
            lines["{n} x {k}".format(**row["shape"])][row["shape"]["m"]] = speedup
    if not lines:
        return None
    sizes = sorted({m for line in lines.values() for m in line})
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        values = [line.get(m, float("nan")) for m in sizes]
        axes.plot(values, marker="o", markersize=3.5, linewidth=1, alpha=0.75, label=label)
    means = [statistics.geometric_mean(s[m] for s in lines.values() if m in s) for m in sizes]
    axes.plot(means, color="black", marker="o", linewidth=2.5, label="geometric mean")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    _ratio_scale(axes)
    axes.set_xticks(range(len(sizes)), [str(m) for m in sizes])
    axes.set(xlabel="M (tokens)", ylabel="Best peer's time over Octile's")
    axes.set_title("Dense FP8 GEMM against the best peer (above 1x, Octile is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="N x K", loc="outside right center", frameon=False)
    return figure


def cast_bandwidth(rows: Sequence[Row]) -> Figure | None:
    """A panel for each square size; the other sizes are too small to show a bandwidth."""
    panels: dict[int, dict[str, dict[str, float]]] = collections.defaultdict(dict)
    for row in rows:
        if row["rows"] == row["columns"]:
            panels[row["rows"]][row["cast"]] = results.cast_bandwidths(row)
    if not panels:
        return None
    casts = list(dict.fromkeys(cast for panel in panels.values() for cast in panel))
    figure = Figure(figsize=(8.5, 1.6 + 0.34 * len(casts)), layout="constrained")
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (size, panel) in zip(grid, sorted(panels.items()), strict=True):
        _cast_panel(axes, [panel.get(cast, {}) for cast in casts])
        axes.set(title=f"bfloat16, {size} x {size}", xlabel="GB/s")
    grid[0].set_yticks(range(len(casts)), casts)
    grid[0].invert_yaxis()
    legend = grid[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    return figure


_PLOTS = {
    "speedup-over-m": (speedup_over_m, ("decode", "batch", "ragged", "prefill")),
    "cast-bandwidth": (cast_bandwidth, ("casts",)),
}


def write(tables: Mapping[str, Sequence[Row]], page: Path) -> None:
    """Saves each plot whose tables are all there beside `page`. Equal rows give equal bytes."""
    for name, (draw, sources) in _PLOTS.items():
        rows = [row for table in sources for row in tables.get(table, ())]
        if tables.keys() >= set(sources) and (figure := draw(rows)):
            with matplotlib.rc_context({"svg.hashsalt": "octile", "svg.fonttype": "none"}):
                path = page.with_name(f"{page.stem}-{name}.svg")
                figure.savefig(path, metadata={"Date": None, "Creator": None})


def _ratio_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_yticks([tick for tick in _SPEEDUP_TICKS if low <= tick <= high])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid(axis="y", alpha=0.25)


def _cast_panel(axes: Axes, rates: Sequence[Mapping[str, float]]) -> None:
    for offset, (name, (label, color)) in zip((-0.2, 0.2), _CAST_BARS.items(), strict=True):
        places = [index + offset for index in range(len(rates))]
        axes.barh(places, [rate.get(name, 0) for rate in rates], 0.4, color=color, label=label)
    if ceilings := [rate[CEILING] for rate in rates if CEILING in rate]:
        label = "ceiling: the compiled row-wise cast"
        axes.axvline(statistics.median(ceilings), color="black", linestyle="--", label=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.02)
