"""The tuner's command line."""

import argparse
import contextlib
import dataclasses
import hashlib
import math
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from tqdm import tqdm

import octile
from octile_gen import __version__
from octile_gen.catalog.codes import spell
from octile_gen.errors import GeneratorError
from octile_gen.rules.files import Choice, LayerChoice, Rule, RuleFile
from octile_gen.rules.writing import add_rules, append_samples, earlier_rules
from octile_gen.shapes import AnyShape, ExpertLayer
from octile_gen.shapes import flags as shape_flags

if TYPE_CHECKING:
    from octile.tune.rounds import Outcome

_TILES = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m octile.tune",
        description="Times instances and settings on this GPU for your GEMMs and expert layers, "
        "and writes the fastest as rules for OCTILE_RULES or the generator's --rules.",
    )
    shape_flags.add_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("octile.rules"), metavar="FILE",
        help="the rules file; one that exists is continued (default: %(default)s)")  # fmt: skip
    add("--within", type=float, default=math.inf, metavar="FACTOR",
        help="try only what the cost model puts within this factor of its best")  # fmt: skip
    add(
        "--retune",
        action="store_true",
        help="also time the shapes that have rules, and replace those",
    )
    add("--samples", type=Path, metavar="FILE", help="also collect every timing, as a rules file")
    add = parser.add_argument_group("beyond the menu", "These need nvcc and g++.").add_argument
    add("--search", action="store_true", help="also build and time tiles that suit the shapes")
    add("--tiles", type=int, metavar="N",
        help=f"how many tiles to try for each shape (default: {_TILES})")  # fmt: skip
    add("--build-dir", type=Path, metavar="DIR", help="where to build (default: in the cache)")
    return parser


def _card() -> RuleFile:
    """An empty file for this card."""
    try:
        import torch
    except ImportError:
        raise octile.OctileError("the tuner needs PyTorch; install the `torch` extra") from None
    if not torch.cuda.is_available():
        raise octile.OctileError("the tuner needs a Hopper GPU, but PyTorch sees no CUDA device")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return RuleFile(card.name, card.multi_processor_count, "")


def _library() -> str:
    instances = hashlib.sha256(" ".join(each.name for each in octile.kernels()).encode())
    return f"{__version__} {instances.hexdigest()[:12]}"


def _load_candidates(
    shapes: Sequence[AnyShape], sms: int, per_shape: int, folder: Path | None
) -> set[str]:
    """Builds instances beyond the menu, loads them as the library, and returns their names."""
    try:
        from octile_gen import search
        from octile_gen.build import cache
        from octile_gen.build.folder import lock
    except ModuleNotFoundError as error:
        raise octile.OctileError(
            f"--search needs {error.name}; run `pip install 'octile[build]'`"
        ) from error
    folder = (folder or cache.folder() / "search").absolute()
    proposed = search.propose(shapes, sms, per_shape)
    tiles = ", ".join(dict.fromkeys(spell(each.tile) for each in proposed))
    print(f"Building the menu and {len(proposed)} more instances in {folder}: {tiles}", flush=True)
    with lock(folder):
        library, names = search.build_candidates(proposed, folder, any(s.is_uncast for s in shapes))
        os.environ["OCTILE_LIBRARY"] = str(library)
        loaded = {kernel.name for kernel in octile.kernels()}
    if not names <= loaded:
        raise octile.OctileError(
            "--search needs its own library, but this process has loaded another; "
            "run `python -m octile.tune` as a command"
        )
    return names


def _stamped(stamp: RuleFile, shape: AnyShape, times: Mapping[Any, float]) -> RuleFile:
    if shape.is_uncast:
        # The dispatcher widens a weight for FP8 instances by its estimates, and never by a rule.
        own = {each.name for each in octile.kernels() if each.manifest.get("takes_uncast")}
        times = {choice: us for choice, us in times.items() if choice.kernel in own}
    # The feed's time is subtracted, so noise can make a very short one negative.
    rules = tuple(Rule(shape, choice, max(us, 0)) for choice, us in times.items())
    return dataclasses.replace(stamp, rules=rules)


def _as_dispatched(shapes: Sequence[AnyShape]) -> list[AnyShape]:
    found = (each if isinstance(each, ExpertLayer) else each.as_dispatched() for each in shapes)
    return list(dict.fromkeys(found))


def _order(shape: AnyShape) -> tuple[object, ...]:
    """Puts GEMMs first, as they were given, and layers that share weights side by side."""
    if isinstance(shape, ExpertLayer):
        return shape.experts, shape.hidden, shape.inner, shape.granularity, shape.format
    return ()


def _search(shape: AnyShape, within: float, beyond: set[str]) -> "list[Outcome[Any]]":
    """If an instance that casts the input wins, a second search serves the calls that forbid it."""
    from octile.tune.layer_problem import LayerProblem
    from octile.tune.layer_search import search_layer
    from octile.tune.linear_problem import LinearProblem
    from octile.tune.problems import Problem
    from octile.tune.rounds import casts_input
    from octile.tune.search import search

    def outcome(cast_input: bool) -> "Outcome[Any]":
        if isinstance(shape, ExpertLayer):
            return search_layer(LayerProblem(shape, cast_input=cast_input), within, beyond)
        problem = LinearProblem(shape, cast_input) if shape.is_uncast else Problem(shape)
        return search(problem, within, beyond)

    first = outcome(cast_input=shape.is_uncast)
    return (
        [first, outcome(cast_input=False)]
        if shape.is_uncast and casts_input(first.menu_best)
        else [first]
    )


def _show(choice: Choice | LayerChoice) -> str:
    if isinstance(choice, LayerChoice):
        return f"{choice.kernel} {choice.splits}, then {choice.down_kernel} {choice.down_splits}"
    return f"{choice.kernel} {choice.schedule} {choice.splits}"


def _tune(options: argparse.Namespace, shapes: Sequence[AnyShape]) -> int:
    """Returns how many results were wrong or could not be measured."""
    stamp = _card()
    earlier = earlier_rules(options.out, stamp)
    if options.samples:
        earlier_rules(options.samples, stamp)
    beyond: set[str] = set()
    if options.search:
        beyond = _load_candidates(shapes, stamp.sms, options.tiles or _TILES, options.build_dir)
    stamp = dataclasses.replace(stamp, library=_library())

    import torch

    # A rule that this library can't run may serve another, so it stays in front of the new one.
    names = {kernel.name for kernel in octile.kernels()}
    usable: dict[AnyShape, list[Rule]] = defaultdict(list)
    for rule in earlier:
        if names.issuperset(rule.choice.kernels):
            usable[rule.shape].append(rule)
    # A rule for the menu may come from a run that did not search.
    new_winners = {s for s in usable if any(beyond & set(r.choice.kernels) for r in usable[s])}
    done = () if options.retune else new_winners if options.search else set(usable)
    todo = sorted((shape for shape in shapes if shape not in done), key=_order)
    print(f"Tuning {len(todo)} shapes on {stamp.card}; {len(shapes) - len(todo)} are done already")
    gains, faults = [], 0
    for shape in tqdm(todo, unit="shape", disable=None):
        try:
            outcomes = _search(shape, options.within, beyond)
        except (torch.OutOfMemoryError, octile.UnsupportedError) as error:
            tqdm.write(f"{shape}: skipped: {str(error).splitlines()[0]}", file=sys.stderr)
            faults += 1
            continue
        outcome = outcomes[0]
        for choice in (wrong := dict.fromkeys(c for each in outcomes for c in each.wrong)):
            tqdm.write(f"{shape}: {choice} gave a wrong result; please report it", file=sys.stderr)
        faults += len(wrong)
        best, menu_best = outcome.best, outcome.menu_best
        # The menu's best follows a new winner, and serves the libraries that lack it.
        winners = {c: each.times[c] for each in outcomes for c in (each.best, each.menu_best)}
        if options.retune or [*winners] != [rule.choice for rule in usable[shape][: len(winners)]]:
            add_rules(options.out, _stamped(stamp, shape, winners), usable[shape], options.retune)
        if options.samples:
            samples = {choice: us for each in outcomes for choice, us in each.samples.items()}
            append_samples(options.samples, _stamped(stamp, shape, samples))
        if best != menu_best:
            new_winners.add(shape)
        rival, rival_us = "dispatcher's choice", outcome.dispatched_us
        if options.search:
            rival, rival_us = f"menu's best ({', '.join(menu_best.kernels)})", winners[menu_best]
        gains.append(rival_us / winners[best])
        tqdm.write(
            f"{shape}: {winners[best]:.2f} us, {gains[-1]:.3f}x the {rival}, with {_show(best)}"
        )
    if gains:
        mean, most = statistics.fmean(gains), max(gains)
        print(f"Wrote {options.out}: {mean:.3f}x in the mean and {most:.3f}x at most")
    if new_winners:
        print(f"To build the new instances, pass --rules {options.out} to the generator")
    return faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if not options.shapes and not options.model:
        parser.error("name the shapes to tune with --shapes or --model")
    if not options.within >= 1:
        parser.error(f"--within is {options.within}; it must be at least 1")
    if not options.search and (options.tiles is not None or options.build_dir):
        parser.error("--tiles and --build-dir need --search")
    if options.tiles is not None and options.tiles < 1:
        parser.error(f"--tiles is {options.tiles}; it must be at least 1")
    if options.samples and options.samples.resolve() == options.out.resolve():
        parser.error("--samples and --out name the same file; choose two")
    try:
        shapes = _as_dispatched(shape_flags.read_shapes(options))
        with contextlib.ExitStack() as locks:
            for path in filter(None, (options.out, options.samples)):
                if not path.resolve().parent.is_dir():
                    raise GeneratorError(
                        f"{path} is in {path.parent}, which is no folder; create it"
                    )
                locks.enter_context(FileLock(f"{path.resolve()}.lock", timeout=0))
            return 1 if _tune(options, shapes) else 0
    except Timeout as error:
        taken = error.lock_file.removesuffix(".lock")
        print(f"error: another tuner is writing {taken}; name another file", file=sys.stderr)
    except (GeneratorError, octile.OctileError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted; the rules so far are saved", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
