"""The command line of `generate.py` and `octile-generate`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from octile_gen import __version__, locations, space
from octile_gen.build.diagnostics import slow_kernels
from octile_gen.build.folder import differences, lock, sync
from octile_gen.build.ninja import build
from octile_gen.build.package import check_prefix, export, install
from octile_gen.build.render import Project, render_project
from octile_gen.build.toolchain import find_toolchain
from octile_gen.catalog.codes import GRANULARITIES, SCHEDULES, Pair
from octile_gen.catalog.families.base import PROFILES
from octile_gen.choice import Request, choose, refused
from octile_gen.errors import GeneratorError
from octile_gen.shapes import flags as shape_flags


def _pair(text: str) -> Pair:
    if not (match := re.fullmatch(r"([0-9]{1,4})[xX]([0-9]{1,4})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form MxN, such as 128x128")
    return int(match[1]), int(match[2])


def _granularity(text: str) -> Pair:
    if _pair(text) not in GRANULARITIES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of 1x1, 1x128, 128x1 and 128x128")
    return _pair(text)


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Renders Octile's kernels and builds the library.", allow_abbrev=False
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="print the instances, one a line")
    add("--emit-only", action="store_true", help="render only; needs no CUDA")
    add("--check", action="store_true", help="exit with 1 if the rendered files are out of date")
    add("--prefix", type=Path, metavar="DIR", help="build, then install for C and C++ into DIR")
    add("--export", type=Path, metavar="DIR", help="write sources and a CMakeLists.txt into DIR")
    add = parser.add_argument
    add("--version", action="version", version=__version__)
    add("--rejected", action="store_true", help="with --list: the pruned instances, and why")
    add("--out", type=Path, metavar="DIR", help="where to render and build (default: emitted)")
    add("--rules", type=Path, metavar="FILE", help="build in rules and their instances")
    add("--cutlass", type=Path, metavar="DIR", help="a CUTLASS tree to use instead of the wheel's")
    add("--jobs", "-j", type=_positive, metavar="N", help="compilers to run at once")
    add("--strict", action="store_true", help="fail if a kernel spills or serializes its WGMMAs")
    add = parser.add_argument_group("instances", "Repeat a filter for alternatives.").add_argument
    add("--profile", choices=PROFILES, default="default")
    add("--only", action="append", metavar="GLOB", help="instances whose name matches")
    add("--granularity", action="append", type=_granularity, metavar="MxN", help="GEMMs for it")
    add("--schedule", action="append", choices=SCHEDULES, help="GEMMs that can run it")
    add(
        "--alignment",
        action="append",
        type=_positive,
        metavar="A",
        help="GEMMs that serve outputs, scales and groups aligned to A elements",
    )
    tiles = parser.add_argument_group(
        "tiles", "Repeat a flag for more. A combination that the profile lacks is constructed."
    )
    add = tiles.add_mutually_exclusive_group().add_argument
    add("--tile", action="append", type=_pair, metavar="MxN", help="only GEMMs with this tile")
    add("--add-tile", action="append", type=_pair, metavar="MxN", help="the profile and this tile")
    for axis in space.AXES:
        flag = "--" + axis.key.replace("_", "-")
        tiles.add_argument(flag, action="append", choices=axis.spelled, help=axis.help)
    shape_flags.add_arguments(parser)
    return parser


def _request(options: argparse.Namespace) -> Request:
    region: space.Region = {
        axis.key: [axis.spelled[word] for word in words]
        for axis in space.AXES
        if (words := getattr(options, axis.key))
    }
    if tiles := options.tile or options.add_tile:
        region = {"tile": tiles, **region}
    narrowed, added = ({}, region) if options.add_tile else (region, {})
    others = (options.granularity, options.schedule, options.alignment)
    filters = space.Filters(options.only or (), narrowed, *(values or () for values in others))
    return Request(options.profile, filters, added, options.rules, shape_flags.read_shapes(options))


def _check(project: Project, out: Path) -> int:
    stale = differences(out, project.files)
    for name in stale:
        print(f"out of date: {out / name}", file=sys.stderr)
    if stale:
        print("run the generator with --emit-only to update", file=sys.stderr)
    return 1 if stale else 0


def _build(project: Project, folder: Path, options: argparse.Namespace) -> None:
    library = build(project, folder, find_toolchain(options.cutlass), options.jobs)
    faults = slow_kernels(project, folder)
    if faults and options.strict:
        raise GeneratorError("the compiler made slow kernels:\n" + "\n".join(faults))
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    print(f"Built {library}")
    if options.prefix:
        install(folder, options.prefix)
        print(f"Installed into {options.prefix}")


def _run(options: argparse.Namespace) -> int:
    if options.rejected:
        for instance in refused(_request(options)):
            print(f"{instance.name}: {instance.rejection()}")
        return 0
    instances = choose(_request(options))
    if options.list:
        print("\n".join(instance.name for instance in instances))
        return 0
    if options.prefix:
        check_prefix(options.prefix)
    project = render_project(instances, options.rules)
    if options.export:
        export(project, options.export)
        print(f"Exported {len(instances)} instances into {options.export}")
        return 0
    out = options.out or (locations.checkout() or Path()) / "emitted"
    if options.check:
        return _check(project, out)
    with lock(out / "build"):
        sync(out, project.files)
        print(f"Rendered {len(instances)} instances into {out}", flush=True)
        if not options.emit_only:
            _build(project, out / "build", options)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.rejected and (
        options.emit_only or options.check or options.prefix or options.export
    ):
        parser.error("--rejected only lists instances; use it with --list")
    if options.export and (options.out or options.cutlass or options.jobs or options.strict):
        parser.error("--export builds nothing, so it takes no --out, --cutlass, --jobs or --strict")
    try:
        return _run(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # as in `--list | head`
        return 0
    except (GeneratorError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
