"""Times whole models: python -m benchmarks.engines vllm transformers"""

import argparse
import sys

import torch
from tabulate import tabulate

from benchmarks.report import environment
from benchmarks.suites import generation, serving

SUITES = {"vllm": serving.run, "transformers": generation.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--layers", type=int, default=24, help="of each model (default: 24)")
    options = parser.parse_args()
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("error: the benchmarks need a Hopper GPU, and PyTorch sees no CUDA device")
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    print(f"{environment.card()}; {versions}.")
    for name in options.suites:
        lines = SUITES[name](options.layers)
        table = tabulate(lines, headers="keys", tablefmt="github", disable_numparse=True)
        print(f"\n## {name}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
