"""DeepGEMM at its best: dependent launch, sizes compiled in, and a choice of layouts."""

import copy
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.contest import Entry
from benchmarks.report.results import DEEPGEMM
from benchmarks.workloads.gemm import PADDED_LAYOUTS, Runner
from octile import Scaled
from octile.tune import timing
from octile.tune.problems import Problem
from octile_gen.shapes import Shape


def share_cache() -> None:
    """Gives later processes one folder of compiled kernels. vLLM would move it in some of them."""
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(Path.home() / ".deep_gemm"))


@functools.cache
def library() -> Any:
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)
    return module


def entries(shape: Shape) -> list[Entry]:
    if shape.layout == "k_grouped":
        return [Entry(DEEPGEMM, _k_grouped)]
    if shape.layout != "dense":
        return [Entry(DEEPGEMM, functools.partial(_grouped, "masked", None), "masked")] + [
            Entry(DEEPGEMM, functools.partial(_grouped, layout, alignment), f"{name} {alignment}")
            for name, layout in PADDED_LAYOUTS.items()
            for alignment in alignments(shape.m)
        ]
    if shape.granularity == (1, 1):
        return [Entry(DEEPGEMM, _weight_gradient, "adds into float32")]
    return [Entry(DEEPGEMM, _dense)] if shape.granularity == (1, 128) else []


def alignments(rows_per_group: int) -> tuple[int, ...]:
    """Its tile is as tall as the alignment, so only those near the group's size can win."""
    if rows_per_group <= 32:
        return 32, 64
    return (64, 128) if rows_per_group <= 256 else (128, 256)


def grouped_gemm(layout: str, alignment: int | None, expected_m: int) -> Callable[..., None]:
    """Its GEMM for one of Octile's layouts, as a function of `(a, b, out, routing)`."""
    deep_gemm, psum = library(), layout == "offsets"

    def masked(*operands: Any) -> None:
        deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(*operands, expected_m, compiled_dims="nk")

    def contiguous(*operands: Any) -> None:
        deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            *operands,
            compiled_dims="nk",
            use_psum_layout=psum,
            expected_m_for_psum_layout=expected_m if psum else None,
        )

    return masked if layout == "masked" else contiguous


def _dense(problem: Problem) -> Runner:
    return _runner(problem, functools.partial(library().fp8_gemm_nt, compiled_dims="nk"))


def _weight_gradient(problem: Problem) -> Runner:
    gemm = functools.partial(library().fp8_gemm_nt, recipe=(1, 1, 128), compiled_dims="nk")
    return _runner(problem.accumulating(), lambda a, b, out: gemm(a, b, out, c=out))


def _grouped(layout: str, alignment: int | None, problem: Problem) -> Runner:
    gemm = grouped_gemm(layout, alignment, problem.shape.m)
    laid_out = problem.in_layout(layout, alignment)
    return _runner(laid_out, lambda a, b, out: gemm(a, b, out, laid_out.routing))


def _k_grouped(problem: Problem) -> Runner:
    gemm = functools.partial(library().k_grouped_fp8_gemm_nt_contiguous, compiled_dims="mn")
    library().set_mk_alignment_for_contiguous_layout(128)
    sizes = torch.tensor(problem.sizes, dtype=torch.int32, device=problem.device)
    flat = copy.copy(problem)
    flat.a, flat.b = (_group_by_group(each, problem.sizes) for each in (problem.a, problem.b))
    _, call = _runner(flat, lambda a, b, out: gemm(a, b, out, problem.sizes, sizes, c=out))
    return problem, call


def _runner(problem: Problem, gemm: Callable[..., None]) -> Runner:
    """DeepGEMM takes its operands only as plain tuples."""
    a, b, out = list(map(tuple, problem.a)), list(map(tuple, problem.b)), problem.out

    def call(i: int) -> torch.Tensor:
        gemm(a[i], b[i], out[i])
        return out[i]

    return problem, call


def _group_by_group(operands: list[Scaled], sizes: list[int]) -> list[Scaled]:
    """Its K-grouped data is flat, with each group's matrix contiguous."""
    data = operands[0].data
    flat = torch.cat([part.flatten() for part in data.view(torch.uint8).split(sizes, dim=1)])
    copies = timing.copies(flat.view(data.dtype), len(operands))
    return [Scaled(each, operand.scale) for each, operand in zip(copies, operands, strict=True)]
