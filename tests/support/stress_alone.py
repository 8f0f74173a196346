"""The parts of tests/stress.py that measure the whole card, and so run alone."""

import dataclasses
import mmap
import random
from pathlib import Path

import torch

import octile
from octile.tune import problems, timing
from octile_gen.shapes import Shape
from support.gemm_cases import Case, GemmTensors

CALLS, HOST_GROWTH_LIMIT = 100_000, 4 * 2**20
SCALING_LIMIT = 1.1  # a long call runs into the card's power limit


def _memory_in_use():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return host, -torch.cuda.mem_get_info()[0]


def memory(tally):
    """Each new shape is used for a cast and three products. The first fifth fills the caches."""
    x = torch.randn(4096, 2048, dtype=torch.bfloat16, device="cuda")
    data, scale = GemmTensors(Case(1, 256, 2048), "cuda").b
    ends = torch.tensor([9999], dtype=torch.int32, device="cuda")
    shapes = [(m, k) for m in range(1, 4097) for k in range(128, 2049, 128)]
    shapes = random.Random(0).sample(shapes, CALLS // 4)

    def run(shapes):
        for m, k in shapes:
            a, b = octile.quantize(x[:m, :k]), (data[:, :k], scale[:, : k // 128])
            octile.gemm(a, b)
            octile.gemm(a, b)
            octile.grouped_gemm(a, [tensor[None] for tensor in b], octile.Offsets(ends))
            tally.progress()
        tally.counts["calls"] += 4 * len(shapes)
        return _memory_in_use()

    with tally.check("flat", "memory"):
        before, after = run(shapes[: CALLS // 20]), run(shapes[CALLS // 20 :])
        host, device = after[0] - before[0], after[1] - before[1]
        tally.counts.update({"host bytes gained": host, "device bytes gained": device})
        # The driver loads a kernel's code when it is first launched.
        assert host < HOST_GROWTH_LIMIT and device <= 2**21, "memory grew"


def scaling(tally):
    """Ten times the rows take no more than ten times as long."""
    rows = (16, 128, 512, 4224)
    shapes = [Shape(m, n, k) for m in rows for n, k in ((2112, 7168), (7168, 2048))]
    shapes += [Shape(m, 1536, 2048, layout="offsets", groups=32) for m in (20, 256, 4096)]
    for shape in shapes:
        with tally.check("shapes", shape):
            ratio = _time(dataclasses.replace(shape, m=10 * shape.m)) / _time(shape)
            tally.counts["largest ratio"] = max(tally.counts["largest ratio"], round(ratio, 1))
            assert ratio <= 10 * SCALING_LIMIT, f"ten times the rows took {ratio:.1f} times as long"


def _time(shape):
    problem = problems.Problem(shape)
    return timing.measure(problem.call(), problem.sets, timing.Method(rounds=3))
