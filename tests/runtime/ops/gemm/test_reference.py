"""The reference on values worked out by hand. tests/gpu/ also runs its device tests on it."""

import pytest
import torch
from support.operands import ones

import octile
from octile import reference

A = ones(6, 16, device="cpu")
EXPERTS = octile.Scaled(ones(3, 1, 16, device="cpu").data, torch.tensor([1.0, 2, 3]).view(3, 1, 1))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def group_of_each_row(a, groups):
    """1 for the first group, and -1 for a row left alone."""
    out = torch.full((*a.data.shape[:-1], 1), -16.0)
    return (reference.grouped_gemm(a, EXPERTS, groups, out=out)[..., 0] / 16).tolist()


def test_scales_multiply_their_own_blocks():
    a = (torch.full((2, 144), 0.5).to(torch.float8_e5m2), torch.tensor([[1.0, 2], [3, 4]]))
    b = (ones(129, 144, device="cpu").data, torch.tensor([[1.0, 10], [100, 1000]]))
    result = reference.gemm(a, b, bias=torch.ones(129), out_dtype=torch.float32)
    assert result[:, [0, 127, 128]].tolist() == [[225, 225, 22401], [513, 513, 51201]]


def test_offsets_start_at_the_alignment():
    assert group_of_each_row(A, octile.Offsets(int32(1, 1, 4))) == [1, 3, 3, 3, -1, -1]
    assert group_of_each_row(A, octile.Offsets(int32(1, 3, 6), 2)) == [1, -1, 2, -1, 3, 3]


def test_offsets_never_fall_or_pass_the_end():
    assert group_of_each_row(A, octile.Offsets(int32(2, -9, 99))) == [1, 1, 3, 3, 3, 3]


def test_indices_out_of_range_are_padding():
    assert group_of_each_row(A, octile.Indices(int32(2, 2, -1, 3, -7, -1))) == [
        3,
        3,
        -1,
        -1,
        -1,
        -1,
    ]


def test_counts_are_clamped():
    rows = group_of_each_row(ones(3, 2, 16, device="cpu"), octile.Masked(int32(1, -1, 5)))
    assert rows == [[1, -1], [-1, -1], [3, 3]]


def test_k_groups_end_at_any_column():
    a = ones(1, 400, device="cpu")
    result = reference.k_grouped_gemm(a, a, int32(130, 0, 399, 999, 400), out_dtype=torch.float32)
    assert result.flatten().tolist() == [130, 0, 269, 1, 0]


def test_autocast_and_autograd_do_not_apply():
    scale = torch.full((6, 1), 1 + 2**-12, requires_grad=True)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="a needs a gradient"):
        result = octile.gemm((A.data, scale), A, out_dtype=torch.float32)
    assert result.eq(16 + 2**-8).all() and not result.requires_grad
