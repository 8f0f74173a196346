"""Dense and grouped GEMM. No call here records a gradient: `octile.linear` does."""

from typing import Any

import torch
from torch import Tensor

from octile._native.abi import Layout
from octile.formats import Weight
from octile.groups import Groups, unpack_groups
from octile.ops import registry
from octile.ops.gemm.call import Call
from octile.ops.gemm.launch import run
from octile.ops.tracing import needs_operator
from octile.options import Options
from octile.scaled import Operand

_DENSE = Layout.DENSE  # reading an enum's member is slow
_ARGUMENTS = (
    "str layout, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, Tensor? groups, "
    "int alignment, SymInt? expected_m, ScalarType? out_dtype, bool accumulate, "
    f"{registry.OPTIONS}, {registry.WEIGHT_REST.format('b')}, {registry.CAST_INPUT}"
)


def gemm(
    a: Operand,
    b: Weight,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    options: Options | None = None,
) -> Tensor:
    """`a @ b.T + bias`, for `a [..., M, K]` and `b [N, K]`, or `a [L, M, K]` and `b [L, N, K]`.

    Args:
        a: `(data, scale)`: e4m3 or e5m2, with scales for 1x128 or 128x128 blocks, for each row,
            for the tensor, or as MXFP8. The data is contiguous along K, a multiple of 16, with a
            16-byte aligned address and strides. Scale strides are free.
        b: The same in e4m3, or in MXFP4, or what `octile.pack` gives.
        bias: `[N]`, in any of the output types.
        out: Where to write, contiguous along N.
        out_dtype: bfloat16 (the default), float16 or float32.
        accumulate: Add into `out`.
        options: Overrides of the dispatcher's choices.
    """
    call = _record if needs_operator("a b bias out", a, b, bias, out) else run
    return call(_DENSE, a, b, bias, None, 0, None, out, out_dtype, accumulate, options)


def grouped_gemm(
    a: Operand,
    b: Weight,
    groups: Groups,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    options: Options | None = None,
) -> Tensor:
    """Multiplies each group's rows of `a` by that group's `b[g].T`.

    Rows outside every group never affect the others. `Offsets` and `Masked` leave them untouched
    in `out`, so uninitialized in a new result; under `Indices` they hold anything.

    Args:
        a: `[M, K]`, or `[G, M, K]` for `Masked`, in any format whose blocks are one row high, or
            with one scale.
        b: `[G, N, K]`, in any format of `gemm`'s `b`.
        groups: `Offsets`, `Indices` or `Masked`. Values out of range are clamped or skipped.
        expected_m: The usual rows per group. It only steers dispatch.
    """
    layout, routing, alignment = unpack_groups(groups)
    call = _record if needs_operator("a b groups out", a, b, routing, out) else run
    return call(layout, a, b, None, routing, alignment, expected_m, out, out_dtype, False, options)


def k_grouped_gemm(
    a: Operand,
    b: Weight,
    ends: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    options: Options | None = None,
) -> Tensor:
    """The weight gradient of a grouped GEMM: `[G, M, N]`, with zeros for an empty group.

    Args:
        a: `[M, K]`, in any format whose blocks are one row high, or with one scale.
        b: `[N, K]`, likewise.
        ends: Group g sums over columns `ends[g-1]:ends[g]`. Multiples of 128 run fastest.
    """
    call = _record if needs_operator("a b ends out", a, b, ends, out) else run
    return call(Layout.K_GROUPED, a, b, None, ends, 0, None, out, out_dtype, accumulate, options)


def _record(*fields: Any) -> Tensor:
    """Records `run` in the graph. Both take the fields of `Call`."""
    call = Call(*fields)
    b, b_scale, b_format, b_rest = registry.flatten("b", call.b)
    return registry.record(
        "gemm",
        call.out,
        call.layout.name,
        *registry.as_pair("a", call.a),
        *(b, b_scale, call.bias, call.groups),
        *(call.alignment, call.expected_m, call.out_dtype, call.accumulate),
        *registry.flat_options(call.options),
        *registry.last_arguments(call.options, b_format, b_rest),
    )


def _kernel(out: Tensor | None, layout: str, *arguments: Any) -> Tensor:
    a, a_scale, b, b_scale, bias, groups, alignment, expected_m, *rest = arguments
    out_dtype, accumulate, *rest = rest
    flat, last = rest[: registry.OPTION_COUNT], rest[registry.OPTION_COUNT :]
    options = registry.options_from(*flat, None, None, *last[2:])
    weight = registry.unflatten(b, b_scale, *last[:2])
    settings = (alignment, expected_m, out, out_dtype, accumulate, options)
    return run(Layout[layout], (a, a_scale), weight, bias, groups, *settings)


def _fake(layout: str, a: Tensor, *arguments: Any) -> Tensor:
    _, b, _, _, groups, _, _, out_dtype, *_ = arguments
    shape = (*a.shape[:-1], b.shape[-2])
    if Layout[layout] == Layout.K_GROUPED:
        shape = (groups.numel(), *shape)
    return a.new_empty(shape, dtype=out_dtype or torch.bfloat16)


registry.define_both_forms("gemm", _ARGUMENTS, "Tensor", _kernel, _fake)
