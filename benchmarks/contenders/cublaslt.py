"""cuBLASLt's block-scaled GEMM, through PyTorch."""

import torch
from torch.nn import functional

from benchmarks.contenders.padding import with_rows_padded
from benchmarks.contest import Entry, Runner
from benchmarks.report.results import CUBLASLT
from octile.scaled import Scaled
from octile.tune.problems import Problem
from octile_gen.shapes import Shape


def entries(shape: Shape) -> list[Entry]:
    if shape.layout != "dense" or shape.granularity == (128, 128):
        return []
    return [Entry(CUBLASLT, _prepare)]


def _prepare(problem: Problem) -> Runner:
    shape = problem.shape
    recipes = {
        1: functional.ScalingType.BlockWise1x128,
        128: functional.ScalingType.BlockWise128x128,
    }
    a_recipe, b_recipe = (recipes[rows] for rows in shape.granularity)
    a = _operands(problem.a, shape.granularity[0])
    b = [(data.T, scale) for data, scale in _operands(problem.b, shape.granularity[1])]

    def call(i: int) -> torch.Tensor:
        (a_data, a_scale), (b_data, b_scale) = a[i], b[i]
        out = functional.scaled_mm(a_data, b_data, a_scale, a_recipe, b_scale, b_recipe)
        return out[: shape.m]

    return problem, call


def _operands(operands: list[Scaled], block_rows: int) -> list[Scaled]:
    if block_rows == 1:
        return with_rows_padded(operands)
    # Unless the K blocks are padded to a multiple of 4, the result can be silently wrong.
    padding = (0, -operands[0].scale.shape[1] % 4)
    return [Scaled(data, functional.pad(scale, padding).T) for data, scale in operands]
