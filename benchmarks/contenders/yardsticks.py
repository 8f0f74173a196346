"""Calls that do less work than a block-scaled GEMM, and so bound its time."""

import torch

from benchmarks.contest import Entry, Runner
from benchmarks.report.results import YARDSTICK
from octile.tune.problems import Problem
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

_DECODE_ROWS = 32


def entries(shape: Shape) -> list[Entry]:
    if shape.layout in ROW_GROUPED_LAYOUTS or shape.m <= _DECODE_ROWS:
        return [Entry(YARDSTICK, _read_weights, "reads the weights", checked=False)]
    if shape.layout == "dense":
        return [Entry(YARDSTICK, per_tensor_gemm, "one scale per tensor", checked=False)]
    return []


def per_tensor_gemm(problem: Problem) -> Runner:
    a, b = [a.data for a in problem.a], [b.data.T for b in problem.b]
    out, one = problem.out, torch.ones((), device=problem.device)
    return problem, lambda i: torch._scaled_mm(
        a[i], b[i], one, one, out_dtype=torch.bfloat16, use_fast_accum=True, out=out[i]
    )


def _read_weights(problem: Problem) -> Runner:
    from benchmarks.contenders.read_kernel import read  # needs Triton

    words = [b.data.flatten().view(torch.int32) for b in problem.b]
    return problem, lambda i: read(words[i])
