"""The lines under a table that sum up its speedups."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.report import results
from benchmarks.report.results import (
    CAST_INPUT,
    CUBLAS,
    FORMAT_PEERS,
    OCTILE,
    PEERS,
    UNCAST_PEERS,
    Row,
)

_SLOWER = 0.98


class Summary(NamedTuple):
    """Whom Octile is held against, on which of a table's problems."""

    label: str
    includes: Callable[[Row], bool] = lambda row: True
    peers: Sequence[str] | Callable[[Row], Sequence[str]] = PEERS
    ours: str = OCTILE

    def speedup(self, row: Row) -> float | None:
        peers = self.peers(row) if callable(self.peers) else self.peers
        return results.speedup(row, self.ours, peers)

    def speedups(self, rows: Sequence[Row]) -> list[float | None]:
        return [self.speedup(row) for row in rows if self.includes(row)]

    def line(self, rows: Sequence[Row]) -> str:
        return _line(self.label, self.speedups(rows))


def _line(label: str, speedups: Sequence[float | None], more: str = "") -> str:
    if not (measured := list(filter(None, speedups))):
        return ""
    count = f"{len(measured)} of " * (len(measured) < len(speedups)) + f"{len(speedups)} problem"
    count += "s" * (len(speedups) > 1)
    mean, worst = statistics.geometric_mean(measured), min(measured)
    return f"- {label} ({count}): {mean:.2f}x in the geometric mean, {worst:.2f}x at worst{more}."


def _tokens(label: str, least: int, most: int) -> Summary:
    return Summary(label, lambda row: least <= row.get("layer", row)["tokens"] <= most)


GEMMS = (
    Summary("Against the best peer"),
    Summary("With `constant_b`", ours=results.CONSTANT_B),
    Summary("Against stock CUTLASS", peers=[results.CUTLASS]),
)
IN_MODEL = (
    _tokens("1 to 16 tokens", 1, 16),
    _tokens("64 and 256 tokens", 64, 256),
    _tokens("2,048 tokens", 2048, 2048),
)
EXPERTS = (
    _tokens("1 token", 1, 1),
    _tokens("16 and 128 tokens", 16, 128),
    _tokens("1,024 and 4,096 tokens", 1024, 4096),
)
FORMATS = (
    Summary(
        "MXFP8, against the best peer",
        lambda row: row["format"] == "MXFP8" and not row["both_sides"],
        FORMAT_PEERS,
    ),
    Summary(
        "MXFP8 on both sides and not packed, against bfloat16 cuBLAS",
        lambda row: row.get("both_sides", False),
        [CUBLAS],
    ),
    Summary(
        "Per-channel, against Octile's own 128x128",
        lambda row: row["format"] == "per-channel",
        [results.OCTILE_BLOCKS],
    ),
)


def decoder_layers(rows: Sequence[Row]) -> list[str]:
    steps = dict.fromkeys(row["step"] for row in rows)
    return [_line(step, [results.speedup(r) for r in rows if r["step"] == step]) for step in steps]


def _four_bit(label: str, tokens: range, kind: str = "") -> Summary:
    def includes(row: Row) -> bool:
        return row["tokens"] in tokens and kind in ("", "experts" if "layer" in row else "linears")

    return Summary(label, includes, results.peers_of_default)


_MANY = _four_bit("4,096 rows or tokens", range(4096, 4097))
_FOUR_BIT = (
    _four_bit("Linears, up to 16 rows", range(17), "linears"),
    _four_bit("Linears, 64 and 128 rows", range(64, 129), "linears"),
    _four_bit("Experts, 1 token", range(2), "experts"),
    _four_bit("Experts, 16 and 128 tokens", range(16, 129), "experts"),
    _MANY,
    Summary(
        "The same with `cast_input=True`, uncast peers", _MANY.includes, UNCAST_PEERS, CAST_INPUT
    ),
    Summary("The same with `cast_input=True`, all peers", _MANY.includes, FORMAT_PEERS, CAST_INPUT),
)


def four_bit(rows: Sequence[Row]) -> list[str]:
    """A table with a column for each format."""
    by_format = {row["format"]: [r for r in rows if r["format"] == row["format"]] for row in rows}
    lines = [
        [each.label, *(_mean_and_worst(each.speedups(some)) for some in by_format.values())]
        for each in _FOUR_BIT
    ]
    return [tabulate(lines, ["Geometric mean (worst)", *by_format], "github") + "\n"]


def _mean_and_worst(speedups: Sequence[float | None]) -> str:
    if not (measured := list(filter(None, speedups))):
        return ""
    missing = f", {len(measured)} of {len(speedups)}" * (len(measured) < len(speedups))
    return f"{statistics.geometric_mean(measured):.2f}x ({min(measured):.2f}x){missing}"


def alignment_scan(rows: Sequence[Row]) -> list[str]:
    lines = []
    for alignment in sorted({row["alignment"] for row in rows}):
        speedups = [results.alignment_speedup(row) for row in rows if row["alignment"] == alignment]
        measured = list(filter(None, speedups))
        best, losses = max(measured, default=0.0), sum(each < _SLOWER for each in measured)
        more = f", {best:.2f}x at best; {losses} are over 2% slower"
        lines.append(_line(f"Where {alignment} is recommended", speedups, more))
    return lines


def held_out(rows: Sequence[Row]) -> list[str]:
    excess = {row["problem"]: row["us"]["dispatched"] / row["us"]["best"] - 1 for row in rows}
    mean, worst = statistics.fmean(excess.values()), max(excess, key=excess.__getitem__)
    return [
        f"On {len(rows)} shapes, the dispatched kernel takes {mean:.1%} longer than the best in "
        f"the mean, and {excess[worst]:.1%} at worst ({worst})."
    ]
