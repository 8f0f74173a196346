"""cuBLASLt and CUTLASS need rows in multiples of 4, so they get them ready-made."""

import torch
from torch.nn.functional import pad

from octile.scaled import Scaled
from octile.tune.problems import operand_copies


def with_rows_padded(operands: list[Scaled]) -> list[Scaled]:
    """Equal operands with 1x128 scales, with zero rows added if there is need."""
    data, scale = operands[0]
    if not (rows := -len(data) % 4):
        return operands
    data = pad(data.view(torch.uint8), (0, 0, 0, rows)).view(data.dtype)
    scale = pad(scale.T, (0, rows)).contiguous().T
    return operand_copies(Scaled(data, scale), len(operands))
