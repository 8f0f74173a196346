"""Times many choices on many random shapes, as samples for the cost model.

python -m benchmarks.sample_costs h100.samples

The tuner would take many times as long. This checks no result, and times all of a shape's choices
in one graph, which processes build side by side while one of them has the card.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import random
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import islice, repeat
from pathlib import Path

import torch
from tqdm import tqdm

import octile
from benchmarks.suites import held_out
from octile.tune import timing
from octile.tune.problems import Problem
from octile.tune.search import HEAVY_FLOPS, legal_choices, options_of
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import DECODED_FORMATS
from octile_gen.rules.files import Choice, Rule, RuleFile, write_rules
from octile_gen.shapes import Shape

_MOST_WEIGHTS = 6e8
_MOST_WORKERS = 12
_WITHIN = 1.7
_LIKELY, _FURTHER = 30, 16  # choices: those with the best estimates, and a draw from the others
_CHOICE_US, _MOST_CALLS = 200, 20
_REST_CYCLES_PER_US = 3000

_card: AbstractContextManager[object] = nullcontext()


def shapes(seed: int) -> Iterator[Shape]:
    """Dense and grouped shapes without end, none of them held out."""
    draw = random.Random(seed)
    seen = set(held_out.shapes())
    size = functools.partial(held_out.draw_size, draw)
    while True:
        m = size(1, 16384, 1) if draw.random() < 0.7 else size(32, 8192, 32)
        n, k = size(256, 32768, draw.choice([8, 64, 64, 128, 512])), size(128, 20000, 128)
        kind = draw.random()
        if kind < 0.84:
            shape = Shape(m, n, k, (1, 128) if kind < 0.75 else (1, 1))
        elif kind < 0.98:
            sizes = size(2, 4096, 1), size(512, 8192, 128), size(128, 8192, 128)
            shape = Shape(*sizes, layout="offsets", groups=size(2, 128, 1))
        else:
            sizes = size(512, 8192, 128), size(512, 8192, 128), size(256, 4096, 128)
            shape = Shape(*sizes, (1, 1), "k_grouped", size(2, 16, 1))
        weights = shape.groups * shape.n * shape.k
        fits = weights <= _MOST_WEIGHTS and 2 * shape.m * weights <= held_out.MOST_FLOPS
        if fits and shape not in seen:
            seen.add(shape)
            yield shape


def in_format(format: str, plain: Iterator[Shape]) -> Iterator[Shape]:
    """Those that can reach an instance of this format."""
    if format == "fp8":
        return plain
    usual = (each for each in plain if each.granularity == (1, 128))
    found = (dataclasses.replace(each, format=format) for each in usual)
    return (each for each in found if each.as_dispatched() == each)


def entrants(estimates: dict[Choice, float], draw: random.Random) -> list[Choice]:
    """Those worth timing, in an order that favours none."""
    ranked = sorted((each for each, us in estimates.items() if us), key=estimates.__getitem__)
    near = [each for each in ranked if estimates[each] <= _WITHIN * estimates[ranked[0]]]
    others = near[_LIKELY:]
    chosen = near[:_LIKELY] + draw.sample(others, min(len(others), _FURTHER))
    draw.shuffle(chosen)
    return chosen


def sample(shape: Shape, in_model: bool = True) -> list[Rule]:
    with _card:
        problem, feed = Problem(shape).fed() if in_model else (Problem(shape), None)
        torch.cuda.synchronize()
    estimates = dict(legal_choices(problem))
    choices = entrants(estimates, random.Random(str(shape)))
    times = _times(problem, choices, min(estimates[each] for each in choices), feed)
    return [Rule(shape, choice, us) for choice, us in zip(choices, times, strict=True) if us > 0]


def _times(
    problem: Problem, choices: Sequence[Choice], rough_us: float, feed: Feed | None
) -> list[float]:
    """A `feed` runs before each call, and its time alone is subtracted."""
    calls = min(max(round(_CHOICE_US / rough_us), 2), _MOST_CALLS)
    heavy = problem.flops >= HEAVY_FLOPS
    mark = functools.partial(torch.cuda.Event, enable_timing=True, external=True)
    gemms: list[timing.Call] = [problem.call(options_of(choice)) for choice in choices]
    runs = [*map(feed.before, gemms), feed.write] if feed else gemms
    spans = [(mark(), mark()) for _ in runs]
    graph = torch.cuda.CUDAGraph()
    stream, pool_owner = timing.capture_context(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        graph.capture_begin(pool_owner.pool(), capture_error_mode="relaxed")
        for index, (call, (start, end)) in enumerate(zip(runs, spans, strict=True)):
            if heavy:
                torch.cuda._sleep(round(_REST_CYCLES_PER_US * calls * rough_us))
            start.record()
            for turn in range(index * calls, (index + 1) * calls):
                call(turn % problem.sets)
            end.record()
        graph.capture_end()
    rounds = []
    with _card:
        for _ in range(2):
            graph.replay()
            torch.cuda.synchronize()
            rounds.append([start.elapsed_time(end) for start, end in spans])
    # Another process's set-up can stall a choice, and a first replay can wait for its upload.
    times = [min(ms) * 1e3 / calls for ms in zip(*rounds, strict=True)]
    return [us - times[-1] for us in times[:-1]] if feed else times


def _share_card(lock: AbstractContextManager[object]) -> None:
    global _card
    _card = lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # interrupted, it could keep the lock


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sample_costs", description=__doc__.splitlines()[0]
    )
    parser.add_argument("out", type=Path, help="a new file, in the format of rules")
    parser.add_argument("--count", type=int, default=3000, help="shapes; 3,500 fill a file")
    parser.add_argument("--seed", type=int, default=0, help="another gives other shapes")
    parser.add_argument("--format", choices=("fp8", *DECODED_FORMATS), default="fp8", help="of b")
    parser.add_argument(
        "--in-model",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time behind a plain kernel (default), or back to back",
    )
    options = parser.parse_args(argv)
    if options.out.exists():
        parser.error(f"{options.out} exists; name a new file")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    context = multiprocessing.get_context("spawn")
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    rules: list[Rule] = []
    with ProcessPoolExecutor(workers, context, _share_card, (context.Lock(),)) as pool:
        chosen = in_format(options.format, shapes(options.seed))
        results = pool.map(sample, islice(chosen, options.count), repeat(options.in_model))
        try:
            for found in tqdm(results, total=options.count, unit="shape", disable=None):
                rules += found
        finally:  # an interrupted run keeps what it has, even if a worker then hangs
            stamp = (card.name, card.multi_processor_count, octile.__version__)
            write_rules(options.out, RuleFile(*stamp, tuple(rules)))
    print(f"Wrote {len(rules)} samples to {options.out}")
