"""The products that PyTorch offers, from cuBLAS and cuBLASLt, and the yardsticks."""

import torch
from torch import Tensor
from torch.nn import functional

import octile
from benchmarks.contest import Entry
from benchmarks.report.results import CUBLAS, CUBLASLT, SCALED_MM, YARDSTICK
from benchmarks.workloads.gemm import Runner
from benchmarks.workloads.layers import Linear, LinearCase
from octile import Scaled
from octile.tune.problems import Call, Problem, operand_copies
from octile_gen.shapes import ROW_GROUPED_LAYOUTS, Shape

_DECODE_ROWS = 32


def entries(shape: Shape) -> list[Entry]:
    is_supported = shape.layout == "dense" and shape.granularity != (128, 128)
    return [Entry(CUBLASLT, _block_scaled)] if is_supported else []


def linear_entries(case: LinearCase) -> list[Entry]:
    row_wise = [Entry(SCALED_MM, _row_wise)] if case.format == "per_row" else []
    return [Entry(CUBLAS, _bfloat16), *row_wise]


def yardsticks(shape: Shape) -> list[Entry]:
    """Calls that do less work than a block-scaled GEMM, and so bound its time."""
    if shape.layout in ROW_GROUPED_LAYOUTS or shape.m <= _DECODE_ROWS:
        return [Entry(YARDSTICK, _read_weights, "reads the weights")]
    return [Entry(YARDSTICK, per_tensor, "one scale per tensor")] if shape.layout == "dense" else []


def per_tensor(problem: Problem) -> Runner:
    a, b = [a.data for a in problem.a], [b.data.T for b in problem.b]
    out, one = problem.out, torch.ones((), device=problem.device)
    return problem, lambda i: torch._scaled_mm(
        a[i], b[i], one, one, out_dtype=torch.bfloat16, use_fast_accum=True, out=out[i]
    )


def with_rows_padded(operands: list[Scaled]) -> list[Scaled]:
    """cuBLASLt and CUTLASS need a multiple of 4 rows where each row has its own scales."""
    data, scale = operands[0]
    if not (rows := -len(data) % 4):
        return operands
    data = functional.pad(data.view(torch.uint8), (0, 0, 0, rows)).view(data.dtype)
    scale = functional.pad(scale.T, (0, rows)).contiguous().T
    return operand_copies(Scaled(data, scale), len(operands))


def _block_scaled(problem: Problem) -> Runner:
    shape, kinds = problem.shape, functional.ScalingType
    recipes = {1: kinds.BlockWise1x128, 128: kinds.BlockWise128x128}
    a_recipe, b_recipe = (recipes[rows] for rows in shape.granularity)
    a = _padded(problem.a, shape.granularity[0])
    b = [(data.T, scale) for data, scale in _padded(problem.b, shape.granularity[1])]

    def call(i: int) -> Tensor:
        (a_data, a_scale), (b_data, b_scale) = a[i], b[i]
        out = functional.scaled_mm(a_data, b_data, a_scale, a_recipe, b_scale, b_recipe)
        return out[: shape.m]

    return problem, call


def _padded(operands: list[Scaled], block_rows: int) -> list[Scaled]:
    if block_rows == 1:
        return with_rows_padded(operands)
    # Unless the K blocks are padded to a multiple of 4, cuBLASLt's result can be silently wrong.
    padding = (0, -operands[0].scale.shape[1] % 4)
    return [Scaled(data, functional.pad(scale, padding).T) for data, scale in operands]


def _read_weights(problem: Problem) -> Runner:
    from benchmarks.contenders.triton_kernels import read  # needs Triton

    words = [b.data.flatten().view(torch.int32) for b in problem.b]
    return problem, lambda i: read(words[i])


def _bfloat16(layer: Linear) -> Call:
    weights = layer.copies(layer.weight.values().bfloat16())
    return lambda i: functional.linear(layer.x, weights[i])


def _row_wise(layer: Linear) -> Call:
    """It borrows Octile's cast, since PyTorch's own operators would take several launches."""
    weights, scales = map(layer.copies, layer.weight)

    def call(i: int) -> Tensor:
        data, scale = octile.quantize(layer.x, (1, -1))
        a_scale, b_scale = scale.view(-1, 1), scales[i].view(1, -1)
        return torch._scaled_mm(
            data, weights[i].T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    return call
