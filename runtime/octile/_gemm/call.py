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
from octile.options import Options, check_options
from octile.scaled import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Operand,
    Scaled,
    as_scaled,
    check_devices,
    check_dtype,
    check_tensor,
    infer_block,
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

    granularity: tuple[int, int]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype


class _Rule(NamedTuple):
    a_dims: str
    b_dims: str
    a_block_rows: tuple[int, ...]  # one row fits both sizes, and is read as the first
    b_block_rows: tuple[int, ...]
    groups: str


_RULES = {
    Layout.DENSE: _Rule("", "", (1, 128), (128, 1), ""),
    Layout.OFFSETS: _Rule("MK", "GNK", (1,), (128, 1), "ends"),
    Layout.INDICES: _Rule("MK", "GNK", (1,), (128, 1), "m_indices"),
    Layout.MASKED: _Rule("GMK", "GNK", (1,), (128, 1), "counts"),
    Layout.K_GROUPED: _Rule("MK", "NK", (1,), (1,), "ends"),
}


def check_call(call: Call) -> GemmSpec:
    """Raises unless the call's types, shapes and devices fit together."""
    rule = _RULES[call.layout]
    a, b = check_operand("a", call.a), check_operand("b", call.b)
    check_dtype("b's data", b.data.dtype, (torch.float8_e4m3fn,))
    _check_shapes(call.layout, a.data, b.data)
    granularity = (
        infer_block("a", a, [(rows, 128) for rows in rule.a_block_rows])[0],
        infer_block("b", b, [(rows, 128) for rows in rule.b_block_rows])[0],
    )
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
    return GemmSpec(granularity, out_shape, out_dtype)


def check_operand(name: str, operand: Operand) -> Scaled:
    scaled = as_scaled(name, operand)
    if scaled.scale.dtype != torch.float32:
        raise ArgumentTypeError(
            f"{name} has MX scales ({scaled.scale.dtype}), which Hopper's tensor cores cannot "
            "use; quantize it with block (1, 128) or (128, 128) for float32 scales"
        )
    return scaled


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
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}, but both must end in the same "
            "K: the product is a @ b.T"
        )
    if a.shape[-1] % 16:
        raise ArgumentError(
            f"a and b have K = {a.shape[-1]}, which must be a multiple of 16; "
            "pad both with zeros before quantizing"
        )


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
