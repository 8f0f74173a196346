"""cuBLASLt's block-scaled GEMM, through PyTorch."""

import torch
from torch.nn import functional

from benchmarks.contest import Entry, Runner
from benchmarks.results import CUBLASLT
from octile._problems import Problem, operand_copies
from octile.scaled import Scaled, round_up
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
    """The operands as it needs them, which for the scales means padded to multiples of 4."""
    data, scale = operands[0]
    if block_rows == 128:
        # Without this padding of K, the result can be silently wrong.
        padded = functional.pad(scale, (0, -scale.shape[1] % 4))
        return [Scaled(operand.data, padded.clone().T) for operand in operands]
    rows = round_up(len(data), 4)
    if rows == len(data):
        return operands
    padding = rows - len(data)
    data = functional.pad(data.view(torch.uint8), (0, 0, 0, padding)).view(data.dtype)
    scale = functional.pad(scale.T, (0, padding)).contiguous().T
    return operand_copies(Scaled(data, scale), len(operands))
