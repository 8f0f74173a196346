"""What one eager call costs the host."""

import itertools
from collections.abc import Iterator

import torch

import octile
from benchmarks.contenders import deepgemm, ours, pytorch
from benchmarks.contest import Entry, Settings, attempt, host_us
from benchmarks.report.results import BFLOAT16, OCTILE, SCALED_MM, Row
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

# All are small, so that the GPU keeps up.
GEMM_SHAPES = (Shape(16, 576, 7168), Shape(1024, 512, 1024))
LINEAR_SHAPES = (Shape(1, 1024, 1024), Shape(16, 2048, 1024))
_BURSTS = 31
_BURST_CALLS = 200  # few enough that the host never waits for room in the launch queue


def gemms(settings: Settings) -> Iterator[Row]:
    for shape in GEMM_SHAPES:
        problem, calls = Problem(shape, device=settings.device), {}
        failures: dict[str, str] = {}
        entries = [ours.entry(), Entry(SCALED_MM, pytorch.per_tensor), *deepgemm.entries(shape)]
        for entry in settings.admitted(entries):
            with attempt(entry.contender, failures):
                _, call = entry.prepare(problem)
                call(0)
                calls[entry.contender] = call
        times = host_us(calls, problem.sets, _BURSTS, _BURST_CALLS)
        yield {"problem": str(shape), "us": times, "failures": failures}


@torch.no_grad()
def linears(settings: Settings) -> Iterator[Row]:
    for shape, bias in itertools.product(LINEAR_SHAPES, (False, True)):
        plain = torch.nn.Linear(shape.k, shape.n, bias, settings.device, torch.bfloat16)
        x = torch.randn(1, shape.m, shape.k, dtype=torch.bfloat16, device=settings.device)
        layers = {BFLOAT16: plain, OCTILE: octile.nn.Linear.from_linear(plain)}
        calls = {name: lambda _, layer=layer, x=x: layer(x) for name, layer in layers.items()}
        times = host_us(calls, 1, _BURSTS, _BURST_CALLS)
        yield {"problem": f"{shape}" + ", with a bias" * bias, "us": times, "failures": {}}
