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
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from tqdm import tqdm

import octile
from benchmarks.cost_model.shapes import KINDS, random_shapes
from octile.tune import layer_search, search, timing
from octile.tune.layer_problem import LayerProblem, weight_copies
from octile.tune.linear_problem import LinearProblem
from octile.tune.problems import Problem
from octile.tune.rounds import HEAVY_FLOPS, AnyChoice, AnyProblem, GemmProblem, options_of
from octile.tune.timing_in_model import Feed
from octile_gen.catalog.formats import FORMATS
from octile_gen.rules.files import Choice, LayerChoice, Rule, RuleFile
from octile_gen.rules.writing import append_samples
from octile_gen.shapes import AnyShape, ExpertLayer, Shape

_MOST_WORKERS, _BYTES_PER_WORKER = 12, 9e9
_WITHIN = 1.7  # of the shortest estimate
_GEMM_CHOICES, _LAYER_CHOICES = (30, 16), (7, 5)  # the best estimates, and a draw from the others
_CHOICE_US, _MOST_CALLS = 200, 20
_REST_CYCLES_PER_US = 3000
_CAST_SHARE = 0.5  # of the shapes with 4-bit weights, whose calls allow the cast to FP8
_SKEWS = (0, 0.2)  # with the second, the rows of the experts deviate by about a third

_card: AbstractContextManager[object] = nullcontext()


def promising(
    estimates: Mapping[timing.Key, float], counts: tuple[int, int], draw: random.Random
) -> list[timing.Key]:
    """The choices worth timing. An estimate of 0 marks one that the cost model doesn't cover."""
    ranked = sorted((each for each, us in estimates.items() if us), key=estimates.__getitem__)
    near = [each for each in ranked if estimates[each] <= _WITHIN * estimates[ranked[0]]]
    best, others = near[: counts[0]], near[counts[0] :]
    return best + draw.sample(others, min(len(others), counts[1]))


def layer_choices(problem: LayerProblem, draw: random.Random) -> list[LayerChoice]:
    """The dispatcher's plan, the whole-layer ones, and plans that differ in one GEMM or in both."""
    layer, own = problem.shape, problem.plan()
    names = layer_search.gemm_instances(layer)
    start = dispatched = layer_search.choice_of(own)
    chosen = [dispatched, *layer_search.legal_plans(problem, layer_search.whole_choices(layer))]
    allowance = max(layer_search.workspace_allowance(layer), own.workspace_bytes)
    if dispatched.kernel not in names:
        unsplit = layer_search.legal_plans(problem, layer_search.twice(names))
        start = min(unsplit, key=lambda each: unsplit[each].estimated_us)
    for choices in (
        layer_search.first_gemms(layer, start, names),
        layer_search.second_gemms(layer, start, names),
        layer_search.twice(names),
    ):
        plans = layer_search.legal_plans(problem, choices).items()
        estimates = {c: plan.estimated_us for c, plan in plans if plan.workspace_bytes <= allowance}
        chosen += promising(estimates, _LAYER_CHOICES, draw)
    return list(dict.fromkeys(chosen))


def _time_gemm(shape: Shape, draw: random.Random, device: str) -> dict[Choice, float]:
    problem: GemmProblem
    with _card:
        if shape.is_uncast:
            problem, feed = LinearProblem(shape, draw.random() < _CAST_SHARE, device).fed()
        else:
            problem, feed = Problem(shape, device=device).fed()
        torch.cuda.synchronize()
    estimates = dict(search.legal_choices(problem))
    choices = promising(estimates, _GEMM_CHOICES, draw)
    draw.shuffle(choices)
    return time_choices(problem, choices, feed, min(map(estimates.__getitem__, choices)))


def _time_layer(layer: ExpertLayer, draw: random.Random, device: str) -> dict[LayerChoice, float]:
    # The dispatcher plans weights with a scale for each row like 128x128 blocks, and so do rules.
    per_row = layer.format == "fp8" and layer.granularity == (1, 128) and draw.random() < 0.4
    cast_input = layer.is_uncast and draw.random() < _CAST_SHARE
    with _card:
        problem = LayerProblem(layer, device, per_row, draw.choice(_SKEWS), cast_input)
        torch.cuda.synchronize()
    choices = layer_choices(problem, draw)
    draw.shuffle(choices)
    return time_choices(problem, choices, problem.feed, problem.plan().estimated_us)


def sample(shape: AnyShape, deadline: float = math.inf, device: str = "cuda") -> list[Rule]:
    if time.monotonic() > deadline:
        return []
    measure: Callable[..., dict] = _time_layer if isinstance(shape, ExpertLayer) else _time_gemm
    try:
        times = measure(shape, random.Random(str(shape)), device)
    except (torch.OutOfMemoryError, octile.UnsupportedError) as error:
        print(f"{shape}: skipped: {str(error).splitlines()[0]}", file=sys.stderr)
        times = {}
    weight_copies.cache_clear()
    if torch.cuda.memory_reserved() > _BYTES_PER_WORKER / 2:
        with _card:
            torch.cuda.empty_cache()
    return [Rule(shape, choice, us) for choice, us in times.items() if us > 0]


def time_choices(
    problem: AnyProblem, choices: Sequence[AnyChoice], feed: Feed, rough_us: float
) -> dict[AnyChoice, float]:
    """Each choice's microseconds behind the feed, which alone takes a time that is subtracted."""
    repeats = min(max(round(_CHOICE_US / rough_us), 2), _MOST_CALLS)
    if isinstance(problem, LayerProblem):  # every choice must see the same routings
        repeats += -repeats % feed.sets
    mark = functools.partial(torch.cuda.Event, enable_timing=True, external=True)
    runs = [*(feed.before(problem.call(options_of(each))) for each in choices), feed.write]
    spans = [(mark(), mark()) for _ in runs]
    graph = torch.cuda.CUDAGraph()
    stream, pool_owner = timing.capture_context(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        graph.capture_begin(pool_owner.pool(), capture_error_mode="relaxed")
        try:
            for index, (call, (start, end)) in enumerate(zip(runs, spans, strict=True)):
                if problem.flops >= HEAVY_FLOPS:
                    torch.cuda._sleep(round(_REST_CYCLES_PER_US * repeats * rough_us))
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
    add("--kinds", nargs="+", choices=KINDS, default=[*KINDS], help="default: both")
    add("--formats", nargs="+", choices=FORMATS, default=[*FORMATS], help="default: all")
    add("--count", type=int, default=500, help="shapes of each kind and format (default: 500)")
    add("--seconds", type=float, default=math.inf, help="start no shape after this time")
    add("--seed", type=int, default=0, help="another gives other shapes")


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    if os.path.lexists(options.out):
        raise ValueError(f"{options.out} exists; name a new file")
    if not torch.cuda.is_available():
        raise ValueError("the sampler needs a Hopper GPU, but PyTorch sees no CUDA device")
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    stamp = RuleFile(card.name, card.multi_processor_count, octile.__version__)
    append_samples(options.out, stamp)
    # The kinds and formats take turns, so that a run that is cut short has some of each.
    kinds = itertools.product(dict.fromkeys(options.kinds), dict.fromkeys(options.formats))
    turns = zip(*(random_shapes(*each, options.seed) for each in kinds), strict=False)
    shapes = [shape for turn in itertools.islice(turns, options.count) for shape in turn]
    room = max(int(card.total_memory // _BYTES_PER_WORKER), 1)
    context = multiprocessing.get_context("spawn")
    workers, count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, room), 0
    with ProcessPoolExecutor(workers, context, _share_card, (context.Lock(),)) as pool:
        results = pool.map(sample, shapes, itertools.repeat(deadline))
        try:
            for rules in tqdm(results, total=len(shapes), unit="shape", disable=None):
                append_samples(options.out, dataclasses.replace(stamp, rules=tuple(rules)))
                count += bool(rules)
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"Wrote the samples of {count} shapes to {options.out}")
    return 0
