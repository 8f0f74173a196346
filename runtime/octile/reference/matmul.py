"""Dense and grouped GEMM in float64, rounded at the end. `options` change nothing here."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from octile._gemm.call import Call, GemmSpec, check_call
from octile._gemm.memory import check_memory
from octile._native.abi import Layout
from octile.groups import Groups, unpack_groups
from octile.options import Options
from octile.scaled import Operand, round_up

Index = tuple[int | slice | Tensor, ...]


def gemm(
    a: Operand,
    b: Operand,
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
    b: Operand,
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
    b: Operand,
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
    spec = check_call(call)
    check_memory(call)
    return compute(call, spec)


@torch.no_grad()
def compute(call: Call, problem: GemmSpec) -> Tensor:
    """The result of a checked call."""
    out = call.out
    if out is None:
        out = call.a[0].new_zeros(problem.out_shape, dtype=problem.out_dtype)
    for index, product in _products(call, problem.granularity):
        if call.bias is not None:
            product += call.bias
        if call.accumulate:
            product += out[index]
        out[index] = product.to(out.dtype)
    return out


def _dequantize(data: Tensor, scale: Tensor, block_rows: int) -> Tensor:
    rows, k = data.shape[-2:]
    scale = scale.repeat_interleave(block_rows, -2)[..., :rows, :]
    # On the CPU, a table of all 256 values is several times faster than a conversion.
    table = torch.arange(256, dtype=torch.uint8, device=data.device).view(data.dtype).double()
    values = table.index_select(0, data.view(torch.uint8).int().flatten()).view(data.shape)
    whole = k // 128
    values[..., : whole * 128].unflatten(-1, (whole, 128)).mul_(scale[..., :whole, None])
    if k % 128:
        values[..., whole * 128 :] *= scale[..., whole:]
    return values


def _products(call: Call, granularity: tuple[int, int]) -> Iterator[tuple[Index, Tensor]]:
    """Each part of the result, and where it goes."""
    (a_data, a_scale), (b_data, b_scale) = call.a, call.b
    if call.groups is None:
        yield (), _dequantize(*call.a, granularity[0]) @ _dequantize(*call.b, granularity[1]).mT
    elif call.layout == Layout.K_GROUPED:
        a, b = _dequantize(*call.a, 1), _dequantize(*call.b, 1)
        k = b.shape[-1]
        ends = [end if end == k else end // 128 * 128 for end in _rising(call.groups, k)]
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            yield (group,), a[:, start:end] @ b[:, start:end].T
    else:
        for group, rows in enumerate(_group_rows(call, call.groups)):
            if len(data := a_data.view(torch.uint8)[rows]):
                a = _dequantize(data.view(a_data.dtype), a_scale[rows], 1)
                yield rows, a @ _dequantize(b_data[group], b_scale[group], granularity[1]).T


def _rising(ends: Tensor, limit: int) -> list[int]:
    """`ends` within [0, limit], none below the one before it."""
    return list(itertools.accumulate(ends.clamp(0, limit).tolist(), max))


def _group_rows(call: Call, routing: Tensor) -> list[Index]:
    """Each group's rows in `a` and in the result."""
    m = call.a[0].shape[-2]
    if call.layout == Layout.INDICES:
        return [(routing == group,) for group in range(len(call.b[0]))]
    if call.layout == Layout.MASKED:
        return [(group, slice(count)) for group, count in enumerate(routing.clamp(0, m).tolist())]
    bounds = itertools.pairwise([0, *_rising(routing, m)])
    return [(slice(round_up(start, call.alignment), end),) for start, end in bounds]
