"""Puts the checkout's source roots on sys.path and runs the benchmarks."""

import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent.parent
    sys.path[:0] = [str(checkout / root) for root in ("generator", "templates", "runtime")]

    from benchmarks.cli import main

    sys.exit(main())
