"""The classes of the `mx` suite's problems, and whom Octile is held against in each."""

from typing import NamedTuple

from benchmarks.report.results import (
    CUBLAS,
    HUMMING_MODES,
    OCTILE,
    OCTILE_BLOCKS,
    PER_TOKEN,
    SCALED_MM,
    Row,
)

MXFP4, MXFP8, PER_CHANNEL = "MXFP4", "MXFP8", "per-channel"
COLUMNS = (OCTILE, *HUMMING_MODES.values(), CUBLAS, SCALED_MM, OCTILE_BLOCKS)
_FEW_TOKENS = 128
_PEERS = (*HUMMING_MODES.values(), CUBLAS)


class FormatClass(NamedTuple):
    label: str
    against: str
    peers: tuple[str, ...]


CLASSES = _FEW_MXFP4, _MANY_MXFP4, _MXFP8, _BOTH_SIDES, _PER_CHANNEL = (
    FormatClass("MXFP4, up to 128 tokens", "the best peer", _PEERS),
    FormatClass(
        "MXFP4, 4,096 tokens",
        "the best peer with bfloat16 or per-128 input",
        tuple(peer for peer in _PEERS if peer != HUMMING_MODES[PER_TOKEN]),
    ),
    FormatClass("MXFP8", "the best peer", _PEERS),
    FormatClass("MXFP8 on both sides, not packed", "bfloat16 cuBLAS", (CUBLAS,)),
    FormatClass("Per-channel", "Octile's own 128x128", (OCTILE_BLOCKS,)),
)


def class_of(row: Row) -> FormatClass:
    if row["format"] == MXFP4:
        return _FEW_MXFP4 if row["tokens"] <= _FEW_TOKENS else _MANY_MXFP4
    if row["format"] == MXFP8:
        return _BOTH_SIDES if row["both_sides"] else _MXFP8
    return _PER_CHANNEL
