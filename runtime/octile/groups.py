"""Which rows of a grouped GEMM belong to which group.

Each layout holds a tensor on the operands' device: int32, or int64 at the cost of converting it.
The host never reads it, so one captured CUDA graph serves every routing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import INT32_MAX
from octile._native.abi import Layout
from octile.errors import ArgumentTypeError

INDICES_ALIGNMENTS = (16, 32, 64, 128)


class Offsets(NamedTuple):
    """Group g ends at row `ends[g]` and starts at the previous end rounded up to `alignment`."""

    ends: Tensor
    alignment: int = 1


class Indices(NamedTuple):
    """Row i belongs to group `m_indices[i]`, or is padding if that is -1.

    Rows run fastest where groups start on multiples of `alignment`: 16, 32, 64 or 128.
    """

    m_indices: Tensor
    alignment: int = 128


class Masked(NamedTuple):
    """The first `counts[g]` rows of group g are valid, in an `a` of shape `[G, M, K]`."""

    counts: Tensor


Groups = Offsets | Indices | Masked


def unpack_groups(groups: Groups) -> tuple[Layout, Tensor, int]:
    """The layout, its tensor and its alignment."""
    if isinstance(groups, Offsets):
        return Layout.OFFSETS, groups.ends, groups.alignment
    if isinstance(groups, Indices):
        return Layout.INDICES, groups.m_indices, groups.alignment
    if isinstance(groups, Masked):
        return Layout.MASKED, groups.counts, 0
    raise ArgumentTypeError(
        "groups must be octile.Offsets(ends), octile.Indices(m_indices) or octile.Masked(counts), "
        f"not {type(groups).__name__}"
    )


def as_int32(routing: Tensor) -> Tensor:
    """Narrows int64; values out of range stay out of range. Other types are left to the checks."""
    if getattr(routing, "dtype", None) is torch.int64 and routing.layout is torch.strided:
        return routing.clamp(-1, INT32_MAX).int()
    return routing
