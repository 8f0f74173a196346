"""Times many choices on random GEMMs and expert layers, as samples for `fit-costs`.

The tuner would take many times as long. This checks no result, and times all of a shape's choices
in one graph. Several processes build their graphs side by side, and take turns on the card.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import octile
from benchmarks.cost_model.choices import gemm_choices, layer_choices
from benchmarks.cost_model.samples import ZERO_POINTS
from benchmarks.cost_model.shapes import KINDS, random_shapes
from octile.tune import timing
from octile.tune.layer_problem import LayerProblem, weight_copies
from octile.tune.linear_problem import LinearProblem
from octile.tune.problems import Problem
from octile.tune.rounds import HEAVY_FLOPS, AnyChoice, AnyProblem, options_of
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import FORMATS
from octile_gen.rules.files import Rule, RuleFile
from octile_gen.rules.writing import append_samples
from octile_gen.shapes import AnyShape, ExpertLayer
from octile_gen.shapes.files import read_shape_file

_MOST_WORKERS, _BYTES_PER_WORKER = 12, 9e9
_CHOICE_US, _MOST_CALLS = 200, 20
_TRIAL_US, _FEWEST_CHOICES = 20_000, 7  # a slow shape has only as many choices as fit that time
_REST_PER_BUSY, _CYCLES_PER_US = 1.5, 2000
_CAST_SHARE = 0.5  # of the shapes with 4-bit weights, whose calls allow the cast to FP8
_ZERO_POINT_SHARE = 0.3  # of the shapes with INT4 weights
_SKEWS = (0, 0.2, 0.5)  # with the second, the rows of the experts deviate by about a third
_NAMED_SKEW = 0.2

_card: AbstractContextManager[object] = nullcontext()


@dataclasses.dataclass(frozen=True)
class Trial:
    """A shape, and what its rules don't record. It has the choices under each of `cast_inputs`."""

    shape: AnyShape
    cast_inputs: tuple[bool, ...] = (False,)
    skew: float = 0
    per_row: bool = False
    zero_points: bool = False

    @classmethod
    def named(cls, shape: AnyShape) -> "Trial":
        return cls(shape, (False, True) if shape.is_uncast else (False,), _NAMED_SKEW)

    @classmethod
    def drawn(cls, shape: AnyShape) -> "Trial":
        draw = random.Random(str(shape))
        return cls(
            shape,
            (shape.is_uncast and draw.random() < _CAST_SHARE,),
            draw.choice(_SKEWS),
            # The dispatcher plans a scale for each row like 128x128 blocks, and so do rules.
            (shape.format, shape.granularity) == ("fp8", (1, 128)) and draw.random() < 0.4,
            shape.format == "int4" and draw.random() < _ZERO_POINT_SHARE,
        )


def _time_trial(trial: Trial, device: str) -> dict[Any, float]:
    shape, draw = trial.shape, random.Random(str(trial.shape))
    problem: Any
    with _card:
        if isinstance(shape, ExpertLayer):
            problem = LayerProblem(
                shape, device, trial.per_row, trial.skew, zero_points=trial.zero_points
            )
            feed = problem.feed
        elif shape.is_uncast:
            problem, feed = LinearProblem(shape, False, device, trial.zero_points).fed()
        else:
            problem, feed = Problem(shape, device=device).fed()
        torch.cuda.synchronize()
    ranked: Any = layer_choices if isinstance(shape, ExpertLayer) else gemm_choices
    choices: dict[Any, None] = {}
    for cast_input in trial.cast_inputs:
        if shape.is_uncast:
            problem.cast_input = cast_input
        own = ranked(problem, draw)
        rough_us = problem.plan(options_of(own[0])).estimated_us
        busy_us = _repeats(problem, feed, rough_us) * rough_us
        affordable = _TRIAL_US / (busy_us + _rest_us(problem, busy_us))
        choices |= dict.fromkeys(own[: max(round(affordable), _FEWEST_CHOICES)])
    return time_choices(problem, draw.sample([*choices], len(choices)), feed, rough_us)


def sample(trial: Trial, deadline: float = math.inf, device: str = "cuda") -> list[Rule]:
    if time.monotonic() > deadline:
        return []
    try:
        times = _time_trial(trial, device)
    except (torch.OutOfMemoryError, octile.UnsupportedError) as error:
        print(f"{trial.shape}: skipped: {str(error).splitlines()[0]}", file=sys.stderr)
        times = {}
    weight_copies.cache_clear()
    if torch.cuda.memory_reserved() > _BYTES_PER_WORKER / 2:
        with _card:
            torch.cuda.empty_cache()
    return [Rule(trial.shape, choice, us) for choice, us in times.items() if us > 0]


def _repeats(problem: AnyProblem, feed: Feed, rough_us: float) -> int:
    """The calls of each choice. All of a layer's choices must see the same routings."""
    repeats = min(max(round(_CHOICE_US / rough_us), 2), _MOST_CALLS)
    return repeats + -repeats % feed.sets if isinstance(problem, LayerProblem) else repeats


def _rest_us(problem: AnyProblem, busy_us: float) -> float:
    return _REST_PER_BUSY * busy_us if problem.flops >= HEAVY_FLOPS else 0


def time_choices(
    problem: AnyProblem, choices: Sequence[AnyChoice], feed: Feed, rough_us: float
) -> dict[AnyChoice, float]:
    """Each choice's microseconds behind the feed, which alone takes a time that is subtracted."""
    repeats = _repeats(problem, feed, rough_us)
    mark = functools.partial(torch.cuda.Event, enable_timing=True, external=True)
    runs = [*(feed.before(problem.call(options_of(each))) for each in choices), feed.write]
    spans = [(mark(), mark()) for _ in runs]
    graph = torch.cuda.CUDAGraph()
    stream, pool_owner = timing.capture_context(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        graph.capture_begin(pool_owner.pool(), capture_error_mode="relaxed")
        try:
            for index, (call, (start, end)) in enumerate(zip(runs, spans, strict=True)):
                if rest_us := _rest_us(problem, repeats * rough_us):
                    torch.cuda._sleep(round(_CYCLES_PER_US * rest_us))
                start.record()
                for turn in range(index * repeats, (index + 1) * repeats):
                    call(turn % feed.sets)
                end.record()
        finally:
            graph.capture_end()
    rounds = []
    with _card:
        for _ in range(2):
            graph.replay()
            torch.cuda.synchronize()
            rounds.append([start.elapsed_time(end) for start, end in spans])
    # Another process's set-up can stall a call, and a first replay can wait for its upload.
    *times, feed_us = (min(ms) * 1e3 / repeats for ms in zip(*rounds, strict=True))
    return {choice: us - feed_us for choice, us in zip(choices, times, strict=True)}


def _share_card(lock: AbstractContextManager[object]) -> None:
    global _card
    _card = lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupted worker could keep the lock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", type=Path, help="a new file, in the format of rules")
    add("--shapes", type=Path, metavar="FILE", help="shapes to sample before the random ones")
    add("--kinds", nargs="+", choices=KINDS, default=[*KINDS], help="default: both")
    add("--formats", nargs="+", choices=FORMATS, default=[*FORMATS], help="default: all")
    add("--count", type=int, default=500, help="shapes of each kind and format (default: 500)")
    add("--seconds", type=float, default=math.inf, help="start no shape after this time")
    add("--seed", type=int, default=0, help="another gives other shapes")


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    outs = {False: options.out, True: options.out.with_name(f"{ZERO_POINTS}.{options.out.name}")}
    for out in filter(os.path.lexists, outs.values()):
        raise ValueError(f"{out} exists; name a new file")
    trials = [*map(Trial.named, read_shape_file(options.shapes) if options.shapes else ())]
    if not torch.cuda.is_available():
        raise ValueError("the sampler needs a Hopper GPU, but PyTorch sees no CUDA device")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    stamp = RuleFile(card.name, card.multi_processor_count, octile.__version__)
    append_samples(options.out, stamp)
    # The kinds and formats take turns, so that a run that is cut short has some of each.
    kinds = itertools.product(dict.fromkeys(options.kinds), dict.fromkeys(options.formats))
    turns = zip(*(random_shapes(*each, options.seed) for each in kinds), strict=False)
    trials += map(Trial.drawn, itertools.chain(*itertools.islice(turns, options.count)))
    room = max(int(card.total_memory // _BYTES_PER_WORKER), 1)
    context = multiprocessing.get_context("spawn")
    workers, count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, room), 0
    with ProcessPoolExecutor(workers, context, _share_card, (context.Lock(),)) as pool:
        results = zip(trials, pool.map(sample, trials, itertools.repeat(deadline)), strict=True)
        try:
            for trial, rules in tqdm(results, total=len(trials), unit="shape", disable=None):
                if rules:
                    library = (
                        f"{stamp.library} {ZERO_POINTS}" if trial.zero_points else stamp.library
                    )
                    file = dataclasses.replace(stamp, library=library, rules=tuple(rules))
                    append_samples(outs[trial.zero_points], file)
                    count += 1
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"Wrote the samples of {count} shapes to {options.out}")
    return 0
