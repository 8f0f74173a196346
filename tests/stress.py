"""Runs every stress check on a Hopper GPU and prints the counts: python tests/stress.py

Name a part to run it alone, as in: python tests/stress.py fuzz --first 123 --count 1
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import stress_alone, stress_parts
from support.gpu import why_no_gpu
from support.tally import Tally

import octile

TESTS = Path(__file__).parent
FUZZ_PROCESSES = 6
TIME_LIMIT = 600
PARTS = [
    "fuzz",
    "schedules",
    "families",
    "formats",
    "four_bit",
    "casts",
    "routing",
    "fences",
    "repeats",
    "threads",
    "shared",
    "memory",
    "scaling",
]
ALONE = ["memory", "scaling"]  # they measure the whole card
# Each run's tool and part, and whether it must be clean. docs/testing.md explains the last one.
SANITIZERS = {
    "memcheck": ("memcheck", "schedules", True),
    "synccheck": ("synccheck", "schedules", True),
    "racecheck of the casts": ("racecheck", "casts", True),
    "racecheck of routing": ("racecheck", "routing", True),
    "racecheck of the GEMMs": ("racecheck", "families", False),
}
KNOWN_FAULTS = "known_faults or past_two_to_the_31 or just_in_time"


def commands(first, count):
    """The parts that may run side by side, by name."""
    stress = [sys.executable, __file__]
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    listed = {"known faults": [*pytest, "-k", KNOWN_FAULTS, TESTS / "gpu"]}
    share = -(-count // FUZZ_PROCESSES)
    for start in range(first, first + count, share):
        size = min(share, first + count - start)
        listed[f"fuzz from {start}"] = [*stress, "fuzz", f"--first={start}", f"--count={size}"]
    for name, (tool, part, clean) in SANITIZERS.items():
        # Without PyTorch's cache each tensor is an allocation of its exact size.
        prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"]
        prefix += [
            f"--error-exitcode={int(clean)}",
            "--report-api-errors=no",
            "--show-backtrace=no",
        ]
        prefix += ["--print-limit=200", "--demangle=simple", "--padding=256"]
        prefix += ["--kernel-name=kns=octile", "--kernel-name=kns=cutlass13device_kernel"]
        listed[name] = [*prefix, *stress, part]
    return listed | {part: [*stress, part] for part in ("fences", "repeats", "threads", "shared")}


def run_command(name, command):
    start = time.monotonic()
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(["timeout", str(TIME_LIMIT), *command], env=environment, **pipes)
    lines = result.stdout.splitlines()
    summary = [line for line in lines if line.startswith("failures") or "SUMMARY" in line]
    # A sanitizer that may report hazards exits with 0 even if its program failed or hung.
    finished = name not in SANITIZERS or any(line.startswith("failures: 0") for line in lines)
    passed = result.returncode == 0 and finished
    shown = (summary or lines[-1:]) if passed else lines
    verdict = "ok" if passed else "FAILED"
    print(f"{name}: {verdict} in {time.monotonic() - start:.0f} s", *shown, sep="\n  ", flush=True)
    return passed


def run_part(part, first=0, count=0):
    with Tally() as tally:
        if part == "fuzz":
            stress_parts.fuzz(tally, range(first, first + count))
        else:
            getattr(stress_alone if part in ALONE else stress_parts, part)(tally)
    return not tally.counts["failures"]


def run_all(first, count):
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    octile.kernels()  # builds the library once, if it must be built
    listed = commands(first, count)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(run_command, listed, listed.values()))
    for part in ALONE:
        print(f"{part}:", flush=True)
        passed.append(run_part(part))
    print(f"{sum(passed)} of {len(passed)} parts passed, with {count} fuzzed problems")
    return all(passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--first", type=int, default=0, help="the fuzz's first seed")
    parser.add_argument("--count", type=int, default=5400, help="problems to fuzz")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be 1 or more")
    if why_no_gpu():
        sys.exit(f"The stress run {why_no_gpu()}")
    seeds = (arguments.first, arguments.count)
    sys.exit(not (run_part(arguments.part, *seeds) if arguments.part else run_all(*seeds)))


if __name__ == "__main__":
    main()
