"""What one eager call costs the host, and an eager training step by the wall clock."""

import functools
import itertools
import time
from collections.abc import Iterator

import torch

import octile
from benchmarks.contenders import deepgemm, ours, pytorch
from benchmarks.contest import Entry, Settings, attempt, host_us, in_turns
from benchmarks.report.results import BFLOAT16, OCTILE, SCALED_MM, Row
from octile.formats import FORMATS
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

# All are small, so that the GPU keeps up.
GEMM_SHAPES = (Shape(16, 576, 7168), Shape(1024, 512, 1024))
LINEAR_SHAPES = (Shape(1, 1024, 1024), Shape(16, 2048, 1024))
TRAINING_SHAPES = (Shape(2048, 2048, 2048), Shape(16384, 4096, 2560))
_STEP_BURSTS, _BURST_STEPS = 7, 30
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


def training(settings: Settings) -> Iterator[Row]:
    """A linear's two passes, with its weight trainable, and frozen in each format as under LoRA."""

    def burst(layer: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor) -> float:
        learned = [x, *(each for each in layer.parameters() if each.requires_grad)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST_STEPS):
            torch.autograd.grad(layer(x), learned, dy)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / _BURST_STEPS

    for shape, format in itertools.product(TRAINING_SHAPES, (None, *FORMATS)):
        plain = torch.nn.Linear(shape.k, shape.n, False, settings.device, torch.bfloat16)
        plain.requires_grad_(format is None)
        converted = octile.nn.convert(plain, trainable=format is None, format=format or "block")
        x, dy = (plain.weight.new_empty(shape.m, size).normal_() for size in (shape.k, shape.n))
        samplers = {
            name: functools.partial(burst, layer, x.requires_grad_(), dy)
            for name, layer in ((BFLOAT16, plain), (OCTILE, converted))
        }
        times = in_turns(samplers, _STEP_BURSTS)
        yield {"problem": f"{shape}, {format or 'trainable'}", "us": times, "failures": {}}
