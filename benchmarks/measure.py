"""Times Octile beside its peers, in the suites that docs/performance.md describes."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

import octile
from benchmarks import suites, warm_up
from benchmarks.contenders import deepgemm
from benchmarks.contest import DeviceLostError, Settings, attempt
from benchmarks.report import results, tables
from benchmarks.suites.table import LayerTable, Table
from benchmarks.workloads.models import SERVED
from octile.formats import FORMATS
from octile.tune import timing
from octile_gen import __version__

_SAVE_EVERY_SECONDS = 2.0
_PEERS = {name.lower(): name for name in results.OPTIONAL_PEERS}
_PACKAGES = (
    "sgl-deep-gemm",
    "deep_gemm",
    "vllm",
    "flashinfer-python",
    "humming-kernels",
    "triton",
    "transformers",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("more", nargs="*", type=_suite, metavar="SUITE", help="further suites")
    add("--json", type=Path, metavar="FILE", help="save the results, for the report command")
    add("--rounds", type=_count, default=timing.FULL.rounds, help="samples of each (default: 7)")
    add("--rest", type=_count, default=timing.FULL.rest_ms, help="ms before each (default: 30)")
    add("--peers", nargs="+", choices=[*_PEERS, "none"], default=_PEERS, help="none: Octile alone")
    add("--warm-up", action="store_true", help="only compile the peers' kernels, in parallel")
    add("--layouts", action="store_true", help="also time Octile's padded grouped layouts")
    add("--yardsticks", action="store_true", help="also time calls that do less work")
    add("--no-compiled-casts", action="store_true", help="compile only the casts' ceiling")
    add("--tokens", nargs="+", type=int, default=[], metavar="N", help="only these layers")
    add("--experts", nargs="+", type=int, default=[], metavar="N", help="likewise; 0 for linears")
    add("--formats", nargs="+", choices=FORMATS, default=[], help="likewise")
    add("--layers", type=_count, default=Settings.model_layers, help="of a model (default: 24)")
    add("--models", nargs="+", choices=SERVED, default=[], help="only these, in vllm-layers")


def run(options: argparse.Namespace) -> int:
    names = suites.tables_of([options.command, *options.more])
    settings = Settings(
        method=dataclasses.replace(timing.FULL, rounds=options.rounds, rest_ms=options.rest),
        peers=tuple(_PEERS[name] for name in options.peers if name != "none"),
        layouts=options.layouts,
        yardsticks=options.yardsticks,
        compiled_casts=not options.no_compiled_casts,
        tokens=tuple(options.tokens),
        experts=tuple(options.experts),
        formats=tuple(options.formats),
        model_layers=options.layers,
        models=tuple(options.models),
    )
    chosen = [table for name in names if isinstance(table := suites.TABLES[name], Table)]
    has_layers = any(
        isinstance(each, LayerTable) and each.chosen_cases(settings) for each in chosen
    )
    if (options.tokens or options.experts or options.formats) and not has_layers:
        raise ValueError("--tokens, --experts and --formats match no problem; run without them")
    if options.json:
        _check_writable(options.json)
    if not torch.cuda.is_available():
        raise ValueError("the benchmarks need a Hopper GPU, and PyTorch sees no CUDA device")
    deepgemm.share_cache()
    if options.warm_up:
        return 0 if warm_up.compile_peers(chosen, settings) else 1

    record: results.Run = {
        "format": results.FORMAT,
        "command": shlex.join(["python", "-m", "benchmarks", *_without_json(options.arguments)]),
        "card": _card(),
        "versions": _versions(),
        "method": dataclasses.asdict(settings.method),
        "tables": {},
    }
    print(tables.provenance(record))
    try:
        octile.kernels()  # a library that cannot load would fail every problem
        succeeded = [measure_table(name, settings, record, options.json) for name in names]
    except (DeviceLostError, octile.OctileError) as error:
        sys.exit(f"error: {error}")
    return 0 if all(succeeded) else 1


def measure_table(name: str, settings: Settings, record: results.Run, path: Path | None) -> bool:
    """Measures and prints one table, saving as it goes. Tells whether Octile ran it all."""
    rows = record["tables"][name] = []
    failures: dict[str, str] = {}
    started = saved = time.monotonic()
    torch.manual_seed(0)
    try:
        with attempt(name, failures):
            for row in tqdm(suites.TABLES[name](settings), name, leave=False, disable=None):
                rows.append(row)
                if path and time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    results.save(record, path)
                    saved = time.monotonic()
    finally:
        if path:
            results.save(record, path)
        print(f"\n## {name} ({time.monotonic() - started:.1f} s)\n")
        print(tables.render(name, rows, for_terminal=True), flush=True)
        if failures:
            print(f"error: {name} stopped early: {failures[name]}", file=sys.stderr)
    return not failures and not any(results.own_failures(row) for row in rows)


def _card() -> str:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{properties.name}, {properties.multi_processor_count} SMs"


def _versions() -> dict[str, str]:
    found = {"Octile": __version__, "PyTorch": torch.__version__, "CUDA": str(torch.version.cuda)}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
    return found


def _suite(name: str) -> str:
    if name not in suites.NAMES:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(suites.NAMES)}")
    return name


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text}")
    return int(text)


def _check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"--json: the folder {path.parent} does not exist")
    try:
        if path.exists():
            results.load(path)
    except (OSError, ValueError) as error:
        message = f"--json: {path} exists and is not an earlier run; choose another name"
        raise ValueError(message) from error


def _without_json(arguments: Sequence[str]) -> list[str]:
    """Where a run was saved does not help to repeat it."""
    return [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if before != "--json" and not argument.startswith("--json")
    ]
