"""`python -m octile doctor` and `python -m octile explain M N K`, for a GEMM or an expert layer."""

import argparse
import sys
from collections.abc import Sequence

from octile import __version__
from octile._native.doctor import FIX, diagnose
from octile.dispatch import FORMATS, INPUT_DTYPES, INPUT_FORMATS, explain
from octile.dispatch.moe import explain_moe
from octile.errors import OctileError
from octile.options import Options
from octile_gen.catalog.codes import GRANULARITIES, SCHEDULES, spell

_GRANULARITIES = {spell(granularity): granularity for granularity in GRANULARITIES}
_GROUPING = ("layout", "batch", "alignment", "expected_m", "a_format", "a_dtype")
_LAYER_FLAGS = ("top_k", "all_experts", "down_kernel", "down_splits")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m octile")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show the card, toolchain and library, and what to fix")
    explainer = commands.add_parser(
        "explain", help="show what a GEMM or a layer would run, and why"
    )
    add = explainer.add_argument
    for size in "mnk":
        add(size, type=int, metavar=size.upper())
    add("--granularity", choices=_GRANULARITIES, default="1x128")
    add("--a-format", choices=INPUT_FORMATS, default="block", help="block is --granularity's")
    add("--b-format", choices=FORMATS, default="block", help="of b, or of a layer's weights")
    add("--a-dtype", choices=INPUT_DTYPES, help="a type of high precision asks about a linear")
    add("--group", type=int, help="the columns that share an INT4 scale, or -1 for whole rows")
    add("--layout", default="dense", help="dense, offsets, indices, masked or k_grouped")
    add("--batch", type=int, default=1, help="the number of matrices or groups")
    add("--alignment", type=int, help="of each group's first row")
    add("--expected-m", type=int, help="the usual rows per group")
    add("--kernel", help="force an instance")
    add("--schedule", choices=SCHEDULES)
    add("--splits", type=int)
    add("--sm-limit", type=int)
    add("--batch-invariant", action="store_true")
    add("--cast-input", action=argparse.BooleanOptionalAction, help="for 4-bit weights")
    add = explainer.add_argument_group(
        "expert layers", "With --experts, M N K are the tokens, the hidden size and the inner size."
    ).add_argument
    add("--experts", type=int, help="on this GPU")
    add("--top-k", type=int, help="the experts of each token")
    add("--all-experts", type=int, help="on all GPUs, under an expert_map")
    add("--down-kernel", help="force the second GEMM's instance")
    add("--down-splits", type=int)
    return parser


def _check_flags(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    """Refuses the flags that would be ignored."""
    defaults = vars(parser.parse_args(["explain", "0", "0", "0"]))
    is_layer = given.experts is not None
    for name in _GROUPING if is_layer else _LAYER_FLAGS:
        if vars(given)[name] != defaults[name]:
            fault = "is for a GEMM, so leave out --experts" if is_layer else "needs --experts"
            parser.error(f"--{name.replace('_', '-')} {fault}")
    if is_layer and given.top_k is None:
        parser.error("--experts needs --top-k")
    if is_layer and _GRANULARITIES[given.granularity][0] != 1:
        parser.error("a layer's tokens have a scale each, so --granularity is 1x128 or 1x1")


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
        cast_input=given.cast_input,
        down_kernel=given.down_kernel,
        down_splits=given.down_splits,
    )
    granularity = _GRANULARITIES[given.granularity]
    if given.experts is not None:
        sizes = given.m, given.experts, given.n, given.k, given.top_k
        block_rows = granularity[1], granularity[1]
        weights = {"block_rows": block_rows, "weight_format": given.b_format, "group": given.group}
        print(explain_moe(*sizes, all_experts=given.all_experts, options=options, **weights))
        return 0
    grouping = {name: vars(given)[name] for name in (*_GROUPING, "b_format", "group")}
    print(explain(given.m, given.n, given.k, granularity=granularity, options=options, **grouping))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.command == "explain":
        _check_flags(parser, given)
    try:
        return _doctor() if given.command == "doctor" else _explain(given)
    except OctileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
