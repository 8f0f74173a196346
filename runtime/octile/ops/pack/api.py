"""Weights in the form that runs fastest."""

import torch

from octile.ops.pack import operators as traced
from octile.ops.pack.launch import aligned, check_weight, fold_on_gpu, pack_with
from octile.ops.pack.reference import fold
from octile.ops.tracing import needs_operator
from octile.scaled import Operand, Packed


def pack(weight: Operand) -> Packed:
    """The form of `weight` that runs fastest, for any call that takes the weight itself.

    It changes no row by more than 1e-4 in relative L2, and takes at most 1.05 times the memory.
    It shares the weight's data, except in the MX formats.

    Call it once, at load time: for MXFP8 it waits for the GPU, to learn whether one scale a row is
    close enough. While a graph is traced or captured it doesn't, and keeps one for each 1x128.

    Args:
        weight: `(data, scale)` in any weight format, for `[N, K]` or `[E, N, K]`.
    """
    if needs_operator("weight", weight):
        return traced.pack(weight)
    checked = aligned(check_weight(weight))
    data = checked.scaled.data
    if not data.is_cuda:
        return pack_with(fold, checked, may_synchronize=not data.is_meta)
    return pack_with(fold_on_gpu, checked, not torch.cuda.is_current_stream_capturing())
