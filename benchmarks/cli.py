"""The command line of `python -m benchmarks`."""

import argparse
import dataclasses
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

import octile
from benchmarks import suites
from benchmarks.contest import DeviceLostError, noting_failure
from benchmarks.report import environment, results, tables
from benchmarks.settings import Settings
from benchmarks.suites import casts, moe_layer, mx, warm_up
from octile.tune import timing

_SAVE_EVERY_SECONDS = 2.0
_LAYER_PEERS = {name.lower(): name for name in results.LAYER_PEERS}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and (problem := _why_unwritable(options.json)):
        parser.error(f"--json: {problem}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a Hopper GPU, and PyTorch sees no CUDA device")
    chosen = suites.tables_of(options.suites)
    method = dataclasses.replace(timing.FULL, rounds=options.rounds)
    settings = Settings(
        method,
        options.layouts,
        options.yardsticks,
        options.compiled_casts,
        tuple(_LAYER_PEERS[name] for name in options.peers if name != "none"),
        tuple(options.tokens),
        tuple(options.experts),
    )
    if (options.tokens or options.experts) and not any(
        mx.cases_of(settings) if table == "mx" else moe_layer.cases_of(table, settings)
        for table in chosen
    ):
        parser.error("--tokens and --experts match no problem; run without them to see all")
    if options.warm_up:
        passed = warm_up.compile_deepgemm(chosen) & warm_up.compile_layer_peers(chosen, settings)
        if "casts" in chosen:
            casts.warm_up(options.compiled_casts)
        return 0 if passed else 1

    run: results.Run = {
        "format": results.FORMAT,
        "command": shlex.join(["python", "-m", "benchmarks", *_without_json(arguments)]),
        "card": environment.card(),
        "versions": environment.versions(),
        "method": dataclasses.asdict(method),
        "tables": {},
    }
    print(tables.provenance(run))
    try:
        octile.kernels()  # a library that cannot load would fail every problem
        succeeded = [measure(table, settings, run, options.json) for table in chosen]
    except (DeviceLostError, octile.OctileError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if all(succeeded) else 1


def measure(table: str, settings: Settings, run: results.Run, path: Path | None) -> bool:
    """Measures and prints one table, saving as it goes. Tells whether Octile ran it all."""
    rows = run["tables"][table] = []
    failures: dict[str, str] = {}
    started = saved = time.monotonic()
    try:
        with noting_failure(table, failures):
            for row in tqdm(suites.MEASUREMENTS[table](settings), table, leave=False, disable=None):
                rows.append(row)
                if path and time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    results.save(run, path)
                    saved = time.monotonic()
    finally:
        if path:
            results.save(run, path)
        print(f"\n## {table} ({time.monotonic() - started:.1f} s)\n")
        print(tables.render(table, rows, detailed=True), flush=True)
        if failures:
            print(f"error: {table} stopped early: {failures[table]}", file=sys.stderr)
    return not failures and not any(results.own_failures(row) for row in rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times Octile beside its peers. docs/performance.md describes the suites.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("suites", nargs="+", choices=suites.NAMES, metavar="SUITE", help=", ".join(suites.NAMES))
    add("--json", type=Path, metavar="FILE", help="save the results, for benchmarks.report")
    add("--rounds", type=int, default=timing.FULL.rounds, help="samples of each (default: 7)")
    add("--layouts", action="store_true", help="also time Octile's padded grouped layouts")
    add("--yardsticks", action="store_true", help="also time calls that do less work")
    add("--warm-up", action="store_true", help="only compile the peers' kernels, in parallel")
    add(
        "--no-compiled-casts",
        dest="compiled_casts",
        action="store_false",
        help="time the casts without torch.compile beside them, but for the ceiling",
    )
    add = parser.add_argument_group("the expert layer's suites, and mx").add_argument
    peers = [*_LAYER_PEERS]
    add("--peers", nargs="+", choices=[*peers, "none"], default=peers, help="default: all")
    add("--tokens", nargs="+", type=int, default=[], metavar="N", help="only these problems")
    add("--experts", nargs="+", type=int, default=[], metavar="N", help="only these models")
    return parser


def _why_unwritable(path: Path) -> str | None:
    if not path.parent.is_dir():
        return f"the folder {path.parent} does not exist"
    try:
        if path.exists():
            results.load(path)
    except (OSError, ValueError):
        return f"{path} exists and is not an earlier run; choose another name"
    return None


def _without_json(arguments: Sequence[str]) -> list[str]:
    """Where a run was saved does not help to repeat it."""
    return [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if before != "--json" and not argument.startswith("--json")
    ]
