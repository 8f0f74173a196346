"""The types, shapes and devices that a GEMM of each layout needs.

Nothing here reads a stride or an address, so it also serves fake tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_bool, check_choice, check_int
from octile._native.abi import Layout
from octile.errors import ArgumentError, ArgumentTypeError
from octile.groups import INDICES_ALIGNMENTS
from octile.ops.gemm.operands import (
    INPUT_BLOCKS,
    ROW_BLOCKS,
    WEIGHT_BLOCKS,
    as_input,
    as_weight,
    check_k,
)
from octile.options import Options, check_options
from octile.scaled import (
    FLOAT_DTYPES,
    FP4,
    INDEX_DTYPES,
    Block,
    Operand,
    check_devices,
    check_dtype,
    check_tensor,
    infer_block,
    value_shape,
)


class Call(NamedTuple):
    """The arguments of a GEMM of any layout, as given."""

    layout: Layout
    a: Operand
    b: Operand
    bias: Tensor | None = None
    groups: Tensor | None = None
    alignment: int = 0
    expected_m: int | None = None
    out: Tensor | None = None
    out_dtype: torch.dtype | None = None
    accumulate: bool = False
    options: Options | None = None

    def inputs(self) -> dict[str, Tensor]:
        """The tensors that are read, by the names that messages give them."""
        named = {
            "a's data": self.a[0],
            "a's scale": self.a[1],
            "b's data": self.b[0],
            "b's scale": self.b[1],
            "bias": self.bias,
            _RULES[self.layout].groups: self.groups,
        }
        return {name: tensor for name, tensor in named.items() if tensor is not None}


class GemmSpec(NamedTuple):
    """What a checked call computes."""

    blocks: tuple[Block, Block]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype


class _Rule(NamedTuple):
    a_dims: str
    b_dims: str
    a_blocks: tuple[Block, ...]
    b_blocks: tuple[Block, ...]
    groups: str


_RULES = {
    Layout.DENSE: _Rule("", "", INPUT_BLOCKS, WEIGHT_BLOCKS, ""),
    Layout.OFFSETS: _Rule("MK", "GNK", ROW_BLOCKS, WEIGHT_BLOCKS, "ends"),
    Layout.INDICES: _Rule("MK", "GNK", ROW_BLOCKS, WEIGHT_BLOCKS, "m_indices"),
    Layout.MASKED: _Rule("GMK", "GNK", ROW_BLOCKS, WEIGHT_BLOCKS, "counts"),
    Layout.K_GROUPED: _Rule("MK", "NK", ROW_BLOCKS, ROW_BLOCKS, "ends"),
}


def check_call(call: Call) -> GemmSpec:
    """Raises unless the call's types, shapes and devices fit together."""
    rule = _RULES[call.layout]
    a, b = as_input("a", call.a), as_weight("b", call.b)
    _check_shapes(call.layout, a.data, b.data)
    blocks = infer_block("a", a, rule.a_blocks), infer_block("b", b, rule.b_blocks)
    out_shape = (*a.data.shape[:-1], b.data.shape[-2])
    if call.bias is not None:
        _check_vector("bias", call.bias, FLOAT_DTYPES, out_shape[-1], "row of b")
    if call.layout != Layout.DENSE:
        _check_groups(call)
    if call.layout == Layout.K_GROUPED and call.groups is not None:
        out_shape = (call.groups.shape[0], *out_shape)
    out_dtype = _check_out(call, out_shape)
    check_options(call.options)
    check_devices("a", {**call.inputs(), "out": call.out})
    return GemmSpec(blocks, out_shape, out_dtype)


def _check_shapes(layout: Layout, a: Tensor, b: Tensor) -> None:
    rule = _RULES[layout]
    if layout == Layout.DENSE:
        fits = b.dim() == 2 or a.dim() == b.dim() == 3
    else:
        fits = (a.dim(), b.dim()) == (len(rule.a_dims), len(rule.b_dims))
    if not fits or (a.dim() == b.dim() == 3 and a.shape[0] != b.shape[0]):
        wanted = f"[{', '.join(rule.a_dims)}] and [{', '.join(rule.b_dims)}] with {rule.groups}"
        if layout == Layout.DENSE:
            wanted = "[..., M, K] and [N, K], or [L, M, K] and [L, N, K]"
        raise ArgumentError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}, but they must be {wanted}"
        )
    if a.shape[-1] != value_shape(b)[-1]:
        halved = ", of which MXFP4 holds K / 2 bytes" if b.dtype == FP4 else ""
        raise ArgumentError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}, but both must end in the same "
            f"K{halved}: the product is a @ b.T"
        )
    check_k("a and b have", a.shape[-1], b)


def _check_vector(
    name: str, vector: Tensor, dtypes: tuple[torch.dtype, ...], length: int, per: str
) -> None:
    check_tensor(name, vector, dtypes)
    if tuple(vector.shape) != (length,):
        raise ArgumentError(
            f"{name} has shape {tuple(vector.shape)}, but must have shape ({length},): "
            f"one value per {per}"
        )


def _check_groups(call: Call) -> None:
    name, groups = _RULES[call.layout].groups, call.groups
    check_tensor(name, groups, INDEX_DTYPES)
    assert groups is not None
    if call.layout == Layout.INDICES:
        _check_vector(name, groups, INDEX_DTYPES, call.a[0].shape[0], "row of a")
        check_int("alignment", call.alignment, 1)
        check_choice("alignment", call.alignment, INDICES_ALIGNMENTS)
    else:
        count = groups.numel() if call.layout == Layout.K_GROUPED else call.b[0].shape[0]
        _check_vector(name, groups, INDEX_DTYPES, count, "group")
    if call.layout == Layout.OFFSETS:
        check_int("alignment", call.alignment, 1, 2**20)
    if call.expected_m is not None and not isinstance(call.expected_m, torch.SymInt):
        check_int("expected_m", call.expected_m, 0)


def _check_out(call: Call, shape: tuple[int, ...]) -> torch.dtype:
    check_bool("accumulate", call.accumulate)
    if call.out_dtype is not None:
        check_dtype("out_dtype", call.out_dtype, FLOAT_DTYPES)
    if call.out is None:
        if call.accumulate:
            raise ArgumentError("accumulate=True adds into out, so pass out")
        return torch.bfloat16 if call.out_dtype is None else call.out_dtype
    check_tensor("out", call.out, FLOAT_DTYPES)
    if tuple(call.out.shape) != shape:
        raise ArgumentError(f"out has shape {tuple(call.out.shape)}, but the result has {shape}")
    if call.out_dtype not in (None, call.out.dtype):
        raise ArgumentTypeError(
            f"out is {call.out.dtype} but out_dtype is {call.out_dtype}; pass only one of them"
        )
    return call.out.dtype
