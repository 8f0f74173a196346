"""`python -m octile doctor` and `python -m octile explain M N K`."""

import argparse
import sys
from collections.abc import Sequence

from octile import __version__
from octile._doctor import FIX, diagnose
from octile.dispatch import explain
from octile.errors import OctileError
from octile.options import Options
from octile_gen.instance import GRANULARITIES, SCHEDULES, spell

_GRANULARITIES = {spell(granularity): granularity for granularity in GRANULARITIES}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m octile")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show the card, toolchain and library, and what to fix")
    add = commands.add_parser("explain", help="show what a GEMM would run, and why").add_argument
    for size in "mnk":
        add(size, type=int, metavar=size.upper())
    add("--granularity", choices=_GRANULARITIES, default="1x128")
    add("--layout", default="dense", help="dense, offsets, indices, masked or k_grouped")
    add("--batch", type=int, default=1, help="the number of matrices or groups")
    add("--alignment", type=int, help="of each group's first row")
    add("--expected-m", type=int, help="the usual rows per group")
    add("--kernel", help="force an instance")
    add("--schedule", choices=SCHEDULES)
    add("--splits", type=int)
    add("--sm-limit", type=int)
    add("--batch-invariant", action="store_true")
    return parser


def _doctor() -> int:
    findings = diagnose()
    for verdict, subject, text in findings:
        print(f"{verdict:<5} {subject:<8} {text}")
    return int(any(finding.verdict == FIX for finding in findings))


def _explain(given: argparse.Namespace) -> int:
    options = Options(
        kernel=given.kernel,
        schedule=given.schedule,
        splits=given.splits,
        sm_limit=given.sm_limit,
        batch_invariant=given.batch_invariant,
    )
    granularity = _GRANULARITIES[given.granularity]
    grouping = {name: vars(given)[name] for name in ("layout", "batch", "alignment", "expected_m")}
    print(explain(given.m, given.n, given.k, granularity=granularity, options=options, **grouping))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        return _doctor() if given.command == "doctor" else _explain(given)
    except OctileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
