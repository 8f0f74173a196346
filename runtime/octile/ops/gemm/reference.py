"""Dense and grouped GEMM in float64, rounded at the end. `options` change nothing here."""

import itertools
from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor

from octile._native.abi import Layout
from octile.formats import Weight
from octile.formats.rows import by_row
from octile.groups import Groups, unpack_groups
from octile.ops.gemm.call import Call, GemmSpec, check_call
from octile.options import Options
from octile.scaled import Operand, round_up

Index = tuple[int | slice | Tensor, ...]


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
    """See `octile.gemm`."""
    return _run(Call(Layout.DENSE, a, b, bias, None, 0, None, out, out_dtype, accumulate, options))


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
    """See `octile.grouped_gemm`."""
    layout, routing, alignment = unpack_groups(groups)
    call = Call(layout, a, b, None, routing, alignment, expected_m, out, out_dtype, False, options)
    return _run(call)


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
    """See `octile.k_grouped_gemm`."""
    call = Call(Layout.K_GROUPED, a, b, None, ends, 0, None, out, out_dtype, accumulate, options)
    return _run(call)


def _run(call: Call) -> Tensor:
    return compute(call, check_call(call))


@torch.no_grad()
def compute(call: Call, spec: GemmSpec) -> Tensor:
    """The result of a checked call."""
    out = call.out
    if out is None:
        out = spec.a.data.new_zeros(spec.out_shape, dtype=spec.out_dtype)
    for index, product in _products(call, spec):
        if call.bias is not None:
            product += call.bias
        if call.accumulate:
            product += out[index]
        out[index] = product.to(out.dtype)
    return out


def _products(call: Call, spec: GemmSpec) -> Iterator[tuple[Index, Tensor]]:
    """Each part of the result, and where it goes."""
    if call.groups is None:
        yield (), spec.a.values(torch.float64) @ spec.b.values(torch.float64).mT
    elif call.layout == Layout.K_GROUPED:
        a, b = spec.a.values(torch.float64), spec.b.values(torch.float64)
        ends = _rising(call.groups, b.shape[-1])
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            yield (group,), a[:, start:end] @ b[:, start:end].T
    else:
        tokens, weights = by_row(spec.a), spec.b.with_scale_grid()
        for group, rows in enumerate(_group_rows(call, spec, call.groups)):
            if len((own := tokens.map(itemgetter(rows))).data):
                weight = weights.map(itemgetter(group))
                yield rows, own.values(torch.float64) @ weight.values(torch.float64).T


def _rising(ends: Tensor, limit: int) -> list[int]:
    """`ends` within [0, limit], none below the one before it."""
    return list(itertools.accumulate(ends.clamp(0, limit).tolist(), max))


def _group_rows(call: Call, spec: GemmSpec, routing: Tensor) -> list[Index]:
    """Each group's rows in `a` and in the result."""
    m = spec.a.shape[-2]
    if call.layout == Layout.INDICES:
        return [(routing == group,) for group in range(spec.b.shape[0])]
    if call.layout == Layout.MASKED:
        return [(group, slice(count)) for group, count in enumerate(routing.clamp(0, m).tolist())]
    bounds = itertools.pairwise([0, *_rising(routing, m)])
    return [(slice(round_up(start, call.alignment), end),) for start, end in bounds]
