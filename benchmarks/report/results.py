"""The JSON file of a run, the contenders' names in it, and the figures derived from its rows."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octile_gen.files import write_atomically

FORMAT = 1

OCTILE, OCTILE_CAST = "Octile", "octile"  # the table of casts saves it in lower case
CONSTANT_B, OCTILE_BLOCKS = "Octile, constant_b", "Octile, 128x128"
CAST_INPUT = "Octile, cast_input"
OPTIONAL_PEERS = VLLM, HUMMING, DEEPGEMM = "vLLM", "Humming", "DeepGEMM"
CUBLASLT, CUTLASS = "cuBLASLt", "CUTLASS"
PEERS = (*OPTIONAL_PEERS, CUBLASLT, CUTLASS)
BFLOAT16, PER_128, PER_TOKEN = "bfloat16", "per-128", "per-token"
HUMMING_MODES = {mode: f"{HUMMING}, {mode}" for mode in (BFLOAT16, PER_128, PER_TOKEN)}
CUBLAS, SCALED_MM, COMPILED = "cuBLAS, bfloat16", "torch._scaled_mm", "torch.compile"
TORCHAO, YARDSTICK, CEILING = "torchao", "Yardstick", "ceiling"
PYTORCH, ROUND = "PyTorch", "Round"  # beside a call on ragged sizes
MARLIN, MACHETE = f"{VLLM}, Marlin", f"{VLLM}, Machete"
W4A8, TRITON_KERNELS = f"{VLLM}, CUTLASS W4A8", f"{VLLM}, triton_kernels"
# The peers on MX, per-channel and 4-bit weights. The first of them leave the input in bfloat16.
UNCAST_PEERS = (HUMMING_MODES[BFLOAT16], MARLIN, MACHETE, TRITON_KERNELS, CUBLAS)
FORMAT_PEERS = (*UNCAST_PEERS, HUMMING_MODES[PER_128], HUMMING_MODES[PER_TOKEN], W4A8)
# The other contenders, in the order of a table's columns.
NOT_OURS = (*FORMAT_PEERS, SCALED_MM, *PEERS, BFLOAT16, COMPILED, TORCHAO, YARDSTICK)

Row = dict[str, Any]
Run = dict[str, Any]
_RUN_KEYS = {"format", "command", "card", "versions", "tables"}  # `tables` has rows by table name


def speedup(row: Row, ours: str = OCTILE, peers: Sequence[str] = PEERS) -> float | None:
    """The best peer's time over ours, or None where either is missing."""
    times = [row["us"][peer] for peer in peers if peer in row["us"]]
    return min(times) / row["us"][ours] if times and ours in row["us"] else None


def peers_of_default(row: Row) -> Sequence[str]:
    """On 4-bit weights, a call that left its input uncast is held against peers that do too."""
    return FORMAT_PEERS if OCTILE in row["cast_by"] else UNCAST_PEERS


def own_failures(row: Row) -> list[str]:
    return [name for name in row.get("failures", ()) if not name.startswith(NOT_OURS)]


def alignment_speedup(row: Row) -> float | None:
    """The time at the baseline alignment over that at the row's, or None if one failed."""
    if row["alignment"] == row["baseline"]:
        return 1.0
    return speedup(row, str(row["alignment"]), [str(row["baseline"])])


def cast_bandwidths(row: Row) -> dict[str, float]:
    """Each contender's GB/s on a row of the casts table."""
    moved = {CEILING: row["ceiling_bytes"]}
    return {name: moved.get(name, row["bytes"]) / us / 1e3 for name, us in row["us"].items()}


def save(run: Run, path: Path) -> None:
    write_atomically(path, f"{json.dumps(run)}\n".encode())


def load(path: Path) -> Run:
    try:
        run = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not (isinstance(run, dict) and run.keys() >= _RUN_KEYS and run["format"] == FORMAT):
        raise ValueError(f"{path} is not a benchmark run of format {FORMAT}; write one with --json")
    return run
