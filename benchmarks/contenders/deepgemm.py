"""DeepGEMM at its best: dependent launch, sizes compiled in, and a choice of layouts."""

import functools
import importlib
from typing import Any

import torch

from benchmarks.contest import Entry, Runner
from benchmarks.report.results import DEEPGEMM
from octile.scaled import Scaled
from octile.tune import timing
from octile.tune.problems import Problem
from octile_gen.shapes import Shape


@functools.cache
def library() -> Any:
    module = importlib.import_module("deep_gemm")
    module.set_pdl(True)
    return module


def entries(shape: Shape) -> list[Entry]:
    if shape.layout == "k_grouped":
        return [Entry(DEEPGEMM, _k_grouped)]
    if shape.layout != "dense":
        return [Entry(DEEPGEMM, _masked, "masked")] + [
            Entry(DEEPGEMM, functools.partial(_contiguous, psum, alignment), f"{name} {alignment}")
            for name, psum in (("indices", False), ("psum", True))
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


def _dense(problem: Problem) -> Runner:
    gemm = library().fp8_gemm_nt
    a, b, out = _pairs(problem.a), _pairs(problem.b), problem.out

    def call(i: int) -> torch.Tensor:
        gemm(a[i], b[i], out[i], compiled_dims="nk")
        return out[i]

    return problem, call


def _weight_gradient(problem: Problem) -> Runner:
    gemm, problem = library().fp8_gemm_nt, problem.accumulating()
    a, b, out = _pairs(problem.a), _pairs(problem.b), problem.out

    def call(i: int) -> torch.Tensor:
        gemm(a[i], b[i], out[i], c=out[i], recipe=(1, 1, 128), compiled_dims="nk")
        return out[i]

    return problem, call


def _contiguous(psum: bool, alignment: int, problem: Problem) -> Runner:
    deep_gemm, problem = library(), problem.in_layout("offsets" if psum else "indices", alignment)
    a, b, out = _pairs(problem.a), _pairs(problem.b), problem.out

    def call(i: int) -> torch.Tensor:
        deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            a[i],
            b[i],
            out[i],
            problem.routing,
            compiled_dims="nk",
            use_psum_layout=psum,
            expected_m_for_psum_layout=problem.shape.m if psum else None,
        )
        return out[i]

    return problem, call


def _masked(problem: Problem) -> Runner:
    gemm, problem = library().m_grouped_fp8_fp4_gemm_nt_masked, problem.in_layout("masked")
    a, b, out = _pairs(problem.a), _pairs(problem.b), problem.out

    def call(i: int) -> torch.Tensor:
        gemm(a[i], b[i], out[i], problem.routing, problem.shape.m, compiled_dims="nk")
        return out[i]

    return problem, call


def _k_grouped(problem: Problem) -> Runner:
    gemm, out = library().k_grouped_fp8_gemm_nt_contiguous, problem.out
    a, b = _group_by_group(problem.a, problem.sizes), _group_by_group(problem.b, problem.sizes)
    sizes = torch.tensor(problem.sizes, dtype=torch.int32, device=problem.device)
    library().set_mk_alignment_for_contiguous_layout(128)

    def call(i: int) -> torch.Tensor:
        gemm(a[i], b[i], out[i], problem.sizes, sizes, c=out[i], compiled_dims="mn")
        return out[i]

    return problem, call


def _pairs(operands: list[Scaled]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """It accepts plain tuples only."""
    return [(data, scale) for data, scale in operands]


def _group_by_group(
    operands: list[Scaled], sizes: list[int]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Its K-grouped data is flat, with each group's matrix contiguous."""
    data = operands[0].data
    flat = torch.cat([part.flatten() for part in data.view(torch.uint8).split(sizes, dim=1)])
    copies = timing.copies(flat.view(data.dtype), len(operands))
    return [(copy, operand.scale) for copy, operand in zip(copies, operands, strict=True)]
