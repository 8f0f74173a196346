"""A decoder layer's linears against DeepGEMM's, each behind a plain kernel as in a model."""

import math
from collections.abc import Iterator, Sequence

from benchmarks.contenders import deepgemm, ours, yardsticks
from benchmarks.contest import Entry, noting_failure, race
from benchmarks.report.results import Row
from benchmarks.settings import Settings
from benchmarks.suites.cases import Case
from octile.tune import timing
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

# (N, K) in the order of a layer's calls, with the projections that engines merge as one.
MODELS = {
    "DeepSeek-V3 over 8 GPUs": (
        (2112, 7168),  # q_a and kv_a
        (3072, 1536),  # q_b
        (4096, 512),  # kv_b
        (7168, 2048),  # o
        (512, 7168),  # the shared expert's gate and up
        (7168, 256),  # its down
    ),
    "Qwen3-8B": ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)),
}
TOKENS = (1, 8, 16, 64, 256, 2048)
DECODE_TOKENS = (1, 16)


def cases() -> list[Case]:
    """Every GEMM of the suite, for a peer to compile."""
    return [Case(Shape(m, n, k)) for m in TOKENS for sizes in MODELS.values() for n, k in sizes]


def layers(settings: Settings) -> Iterator[Row]:
    for model, sizes in MODELS.items():
        for tokens in TOKENS:
            shapes = [Shape(tokens, n, k) for n, k in sizes]
            entries = [ours.entry(), *deepgemm.entries(shapes[0])]
            row = measure(shapes, entries, settings)
            yield row | {"problem": f"{model}, M = {tokens}", "tokens": tokens}


def decode_gemms(settings: Settings) -> Iterator[Row]:
    for shape in (case.shape for case in cases() if case.shape.m in DECODE_TOKENS):
        entries = [ours.entry(), *deepgemm.entries(shape), *yardsticks.entries(shape)]
        yield measure([shape], entries, settings) | {"problem": str(shape)}


def measure(shapes: Sequence[Shape], entries: Sequence[Entry], settings: Settings) -> Row:
    """Each entry's time for these GEMMs in turn."""
    fed = [Problem(shape, device=settings.device).fed() for shape in shapes]
    total_bytes = sum(problem.bytes for problem, _ in fed)
    sets = min(timing.streamed_set_count(total_bytes), *(problem.sets for problem, _ in fed))

    def in_turn(calls: Sequence[timing.Call]) -> timing.Replay:
        return timing.Replay(lambda index: [call(index) for call in calls], sets, settings.method)

    failures: dict[str, str] = {}
    replays = {}
    for entry in entries:
        with noting_failure(str(entry), failures):
            calls = [feed.before(entry.checked_runner(problem)[1]) for problem, feed in fed]
            replays[entry] = in_turn(calls)
    feeds = in_turn([feed.write for _, feed in fed])
    feed_us = timing.compare({0: feeds}, settings.method)[0]
    row = race(replays, settings.method)
    return row | {
        "us": {name: us - feed_us for name, us in row["us"].items()},
        "feed_us": feed_us,
        "flops": sum(2 * math.prod((shape.m, shape.n, shape.k)) for shape in shapes),
        "bytes": total_bytes,
        "failures": failures,
    }
