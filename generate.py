#!/usr/bin/env python3
"""Runs Octile's generator from a checkout; see `python generate.py --help`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    sys.path[:0] = [str(root / "generator"), str(root / "templates")]
    try:
        from octile_gen.cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; install the dependencies with `pip install -e .` in {root}")
    sys.exit(main())
