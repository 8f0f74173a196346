"""The JSON file of a run, and the figures that are derived from its rows."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from octile_gen.files import write_atomically

FORMAT = 1

OCTILE = "Octile"
CONSTANT_B = "Octile, constant_b"
DEEPGEMM = "DeepGEMM"
CUBLASLT = "cuBLASLt"
CUTLASS = "CUTLASS"
VLLM = "vLLM"
HUMMING = "Humming"
YARDSTICK = "Yardstick"
SCALED_MM = "torch._scaled_mm"
CUBLAS = "cuBLAS, bfloat16"
OCTILE_BLOCKS = "Octile, 128x128"
BFLOAT16, PER_128, PER_TOKEN = "bfloat16", "per-128", "per-token"  # the forms of Humming's input
HUMMING_MODES = {mode: f"{HUMMING}, {mode}" for mode in (BFLOAT16, PER_128, PER_TOKEN)}
LAYER_PEERS = (VLLM, HUMMING, DEEPGEMM)
PEERS = (*LAYER_PEERS, CUBLASLT, CUTLASS)

Row = dict[str, Any]
Run = dict[str, Any]  # format, command, card, versions, method, and tables: their rows by name


class Summary(NamedTuple):
    mean: float  # geometric
    worst: float
    worst_problem: str
    problems: int


def speedup(row: Row, ours: str = OCTILE, peers: Sequence[str] = PEERS) -> float | None:
    """The best peer's time over ours, or None where either is missing."""
    times = [row["us"][peer] for peer in peers if peer in row["us"]]
    return min(times) / row["us"][ours] if times and ours in row["us"] else None


def summarize(
    rows: Sequence[Row], ours: str = OCTILE, peers: Sequence[str] = PEERS
) -> Summary | None:
    """Over the rows that have a speedup."""
    speedups = [(s, row["problem"]) for row in rows if (s := speedup(row, ours, peers))]
    if not speedups:
        return None
    mean = statistics.geometric_mean(value for value, _ in speedups)
    return Summary(mean, *min(speedups), len(speedups))


def own_failures(row: Row) -> list[str]:
    """The entries that failed and are not a peer's or a yardstick's."""
    others = (*PEERS, CUBLAS, YARDSTICK, SCALED_MM, "torch.compile", "ceiling")
    return [name for name in row.get("failures", ()) if not name.startswith(others)]


def alignment_speedup(row: Row) -> float | None:
    """The time at the baseline alignment over that at the row's, or None if one failed."""
    if row["alignment"] == row["baseline"]:
        return 1.0
    return speedup(row, str(row["alignment"]), [str(row["baseline"])])


def cast_bandwidths(row: Row) -> dict[str, float]:
    """Each contender's GB/s on a row of the casts table."""
    moved = {"ceiling": row["ceiling_bytes"]}
    return {name: moved.get(name, row["bytes"]) / us / 1e3 for name, us in row["us"].items()}


def save(run: Run, path: Path) -> None:
    write_atomically(path, f"{json.dumps(run)}\n".encode())


def load(path: Path) -> Run:
    try:
        run = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(run, dict) or run.get("format") != FORMAT or "tables" not in run:
        raise ValueError(f"{path} is not a benchmark run of format {FORMAT}; write one with --json")
    return run
