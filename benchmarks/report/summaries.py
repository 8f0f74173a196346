"""The lines under a table that sum up its speedups."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.report import results
from benchmarks.report.results import CUBLAS, HUMMING_MODES, OCTILE, PEERS, Row

_SLOWER = 0.98


class Summary(NamedTuple):
    """Whom Octile is held against, on which of a table's problems."""

    label: str
    includes: Callable[[Row], bool] = lambda row: True
    peers: Sequence[str] = PEERS
    ours: str = OCTILE

    def line(self, rows: Sequence[Row]) -> str:
        speedups = [results.speedup(r, self.ours, self.peers) for r in rows if self.includes(r)]
        return _line(self.label, speedups)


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
_FORMAT_PEERS = (*HUMMING_MODES.values(), CUBLAS)
FORMATS = (
    Summary(
        "MXFP4 up to 128 tokens, against the best peer",
        lambda row: row["format"] == "MXFP4" and row["tokens"] <= 128,
        _FORMAT_PEERS,
    ),
    Summary(
        "MXFP4 at 4,096 tokens, against the best peer with bfloat16 or per-128 input",
        lambda row: row["format"] == "MXFP4" and row["tokens"] > 128,
        [peer for peer in _FORMAT_PEERS if peer != HUMMING_MODES[results.PER_TOKEN]],
    ),
    Summary(
        "MXFP8, against the best peer",
        lambda row: row["format"] == "MXFP8" and not row["both_sides"],
        _FORMAT_PEERS,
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
