"""`rms_norm_quantize` and a GEMM, against a compiled norm and cast before the same GEMM."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import octile
from benchmarks.contenders import plain_casts
from octile.tune import timing_in_model
from octile.tune.problems import Problem
from octile_gen.shapes import Shape

TOKENS = (1, 16)
WEIGHTS = ((1536, 1536), (7168, 1536), (512, 7168), (2112, 7168))  # of up to 16 MB
_MOST_DIFFERENCE = 0.02  # a few elements round the other way
_OPTIONS = octile.Options(constant_b=True)  # as in octile.nn.Linear

Norm = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def run(
    weights: Sequence[tuple[int, int]] = WEIGHTS, device: str = "cuda"
) -> Iterator[dict[str, str]]:
    compiled = torch.compile(plain_casts.rms_norm, fullgraph=True, dynamic=False)
    for tokens, (n, k) in itertools.product(TOKENS, weights):
        yield measure(Shape(tokens, n, k), compiled, device)


def measure(shape: Shape, compiled: Norm, device: str) -> dict[str, str]:
    problem = Problem(shape, device=device)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    feed = timing_in_model.Feed([(normal(shape.m, shape.k),)] * problem.sets)
    (x,), gain = feed.tensors, normal(shape.k)

    def step(norm: Norm, index: int) -> Tensor:
        return octile.gemm(norm(x, gain), problem.b[index], options=_OPTIONS)

    norms: dict[str, Norm] = {"torch.compile": compiled, "Octile": octile.rms_norm_quantize}
    steps = {name: functools.partial(step, norm) for name, norm in norms.items()}
    theirs, ours = (each(0).float() for each in steps.values())
    if not (error := float((ours - theirs).norm() / theirs.norm())) < _MOST_DIFFERENCE:
        raise ArithmeticError(f"the two norms disagree on {shape}: relative error {error:.2g}")
    times = timing_in_model.compare(steps, feed)
    line = {"Problem": str(shape)} | {f"{name}, µs": f"{us:.2f}" for name, us in times.items()}
    return line | {"Speedup": f"{times['torch.compile'] / times['Octile']:.2f}x"}
