"""PyTorch's products: cuBLAS on bfloat16 weights, and `_scaled_mm` with a scale for each row."""

import torch
from torch import Tensor

import octile
from benchmarks.report.format_classes import PER_CHANNEL
from benchmarks.report.results import CUBLAS, SCALED_MM
from benchmarks.workloads.experts import LayerCall
from benchmarks.workloads.linear import Linear, LinearCase, LinearEntry


def entries(case: LinearCase) -> list[LinearEntry]:
    row_wise = [LinearEntry(SCALED_MM, _row_wise)] if case.format == PER_CHANNEL else []
    return [LinearEntry(CUBLAS, _bfloat16), *row_wise]


def _bfloat16(layer: Linear) -> LayerCall:
    weights = layer.copies(layer.dequantized().bfloat16())
    return lambda index: torch.nn.functional.linear(layer.x, weights[index])


def _row_wise(layer: Linear) -> LayerCall:
    """It borrows Octile's cast, since PyTorch's own operators would take several launches."""
    weights, scales = map(layer.copies, layer.weight)

    def call(index: int) -> Tensor:
        data, scale = octile.quantize(layer.x, (1, -1))
        a_scale, b_scale = scale.view(-1, 1), scales[index].view(1, -1)
        return torch._scaled_mm(
            data, weights[index].T, a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    return call
