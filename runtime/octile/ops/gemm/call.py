"""The types, shapes, devices and memory that a GEMM of each layout needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_bool, check_choice, check_int
from octile._native.abi import Layout
from octile._native.memory import check_output, is_unit_stride
from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats import Quantized, Weight, along_k, by_rows, read_input, read_weight
from octile.groups import INDICES_ALIGNMENTS
from octile.ops.gemm.operands import by_field, check_k, check_memory, for_messages
from octile.ops.gemm.uncast import check_takes_fp8
from octile.options import Options, check_options
from octile.scaled import FLOAT_DTYPES, INDEX_DTYPES, check_dtype, check_shaped, check_tensor


class Call(NamedTuple):
    """The arguments of a GEMM of any layout, as given."""

    layout: Layout
    a: Weight
    b: Weight
    bias: Tensor | None = None
    groups: Tensor | None = None
    alignment: int = 0
    expected_m: int | None = None
    out: Tensor | None = None
    out_dtype: torch.dtype | None = None
    accumulate: bool = False
    options: Options | None = None


class GemmSpec(NamedTuple):
    """A checked call's operands, in their formats, and its result."""

    a: Quantized
    b: Quantized
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype


# For each grouped layout: the dimensions of a and of b, and the name of its tensor of groups.
_GROUPED = {
    Layout.OFFSETS: ("MK", "GNK", "ends"),
    Layout.INDICES: ("MK", "GNK", "m_indices"),
    Layout.MASKED: ("GMK", "GNK", "counts"),
    Layout.K_GROUPED: ("MK", "NK", "ends"),
}


def check_call(call: Call) -> GemmSpec:
    """Raises unless the arguments fit together, and `out` can be written safely."""
    layout, groups_name = call.layout, "groups"
    a = read_input("a", call.a, along_k if layout == Layout.DENSE else by_rows)
    b = read_weight("b", call.b, by_rows if layout == Layout.K_GROUPED else along_k)
    check_options(call.options)
    check_takes_fp8({"b": b}, call.options, "a is FP8", "use octile.quantized_linear or fused_moe")
    _check_shapes(layout, a, b)
    out_shape = (*a.shape[:-1], b.shape[-2])
    if call.bias is not None:
        check_vector("bias", call.bias, FLOAT_DTYPES, out_shape[-1], "row of b")
    if layout != Layout.DENSE:
        groups_name = _GROUPED[layout][2]
        _check_groups(groups_name, call, a.shape[0], b.shape[0])
    if layout == Layout.K_GROUPED and call.groups is not None:
        out_shape = (call.groups.shape[0], *out_shape)
    spec = GemmSpec(a, b, out_shape, _check_out(call, out_shape))
    named = for_messages(inputs(call, spec, groups_name))
    check_memory("a", named, {"a": a, "b": b}, call.out)
    if call.out is not None:
        check_output(call.out, named)
    return spec


def inputs(call: Call, spec: GemmSpec, groups: str = "groups") -> dict[str, Tensor]:
    """The tensors that are read, by their fields in the library's struct."""
    vectors = {"bias": call.bias, groups: call.groups}
    given = {name: tensor for name, tensor in vectors.items() if tensor is not None}
    return by_field("a", spec.a) | by_field("b", spec.b) | given


def _check_shapes(layout: Layout, a: Quantized, b: Quantized) -> None:
    dims = a.data.dim(), b.data.dim()
    if layout == Layout.DENSE:
        fits = dims[1] == 2 or dims == (3, 3)
        wanted = "must be [..., M, K] and [N, K], or [L, M, K] and [L, N, K]"
    else:
        a_dims, b_dims, groups = _GROUPED[layout]
        fits = dims == (len(a_dims), len(b_dims))
        wanted = f"must be [{', '.join(a_dims)}] and [{', '.join(b_dims)}] with {groups}"
    if fits and (dims != (3, 3) or a.shape[0] == b.shape[0]):
        if a.shape[-1] == b.shape[-1]:
            return check_k("a and b have", b)
        held = f", of which {b.name.upper()} holds K / {8 // b.bits} bytes" if b.bits < 8 else ""
        wanted = f"must end in the same K{held}: the product is a @ b.T"
    raise ArgumentError(
        f"a has shape {tuple(a.data.shape)} and b {tuple(b.data.shape)}, but they {wanted}"
    )


def check_vector(
    name: str, vector: Tensor, dtypes: tuple[torch.dtype, ...], length: int, per: str
) -> None:
    check_shaped(name, vector, dtypes, (length,), f"one value per {per}")
    if not is_unit_stride(vector):
        raise ArgumentError(f"{name} has stride {vector.stride(0)}; pass {name}.contiguous()")


def _check_groups(name: str, call: Call, rows: int, matrices: int) -> None:
    groups = call.groups
    check_tensor(name, groups, INDEX_DTYPES)
    assert groups is not None
    if call.layout == Layout.INDICES:
        check_vector(name, groups, INDEX_DTYPES, rows, "row of a")
        check_int("alignment", call.alignment, 1)
        check_choice("alignment", call.alignment, INDICES_ALIGNMENTS)
    else:
        count = groups.numel() if call.layout == Layout.K_GROUPED else matrices
        check_vector(name, groups, INDEX_DTYPES, count, "group")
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
