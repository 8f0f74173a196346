"""Dense and grouped GEMM in float64, rounded at the end. `options` change nothing here."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from octile._native.abi import Layout
from octile.groups import Groups, unpack_groups
from octile.ops.gemm.call import Call, GemmSpec, check_call
from octile.ops.gemm.memory import check_memory
from octile.ops.gemm.operands import WEIGHT_BLOCKS, with_row_scales
from octile.options import Options
from octile.scaled import FP4, WHOLE, Block, Operand, Scaled, infer_block, round_up, unpack

Index = tuple[int | slice | Tensor, ...]
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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
    for index, product in _products(call, problem.blocks):
        if call.bias is not None:
            product += call.bias
        if call.accumulate:
            product += out[index]
        out[index] = product.to(out.dtype)
    return out


def float64_values(operand: Operand, block: Block | None = None) -> Tensor:
    """The exact values of a GEMM's operand, in any of its formats."""
    block = block or infer_block("operand", Scaled(*operand), WEIGHT_BLOCKS)
    return _dequantize(*with_row_scales(unpack(operand), block), block)


def _dequantize(data: Tensor, scale: Tensor, block: Block) -> Tensor:
    # On the CPU, a table of all 256 bytes is several times faster than a conversion.
    codes = data.view(torch.uint8).int().flatten()
    table = _byte_values(data.dtype, data.device)
    rows, k = data.shape[-2], data.shape[-1] * table.shape[1]
    values = table.index_select(0, codes).view(*data.shape[:-1], k)
    scale = scale.double().repeat_interleave(max(block[0], 1), -2)[..., :rows, :]
    if (width := block[1]) == WHOLE:
        return values.mul_(scale)
    whole = k // width
    values[..., : whole * width].unflatten(-1, (whole, width)).mul_(scale[..., :whole, None])
    if k % width:
        values[..., whole * width :] *= scale[..., whole:]
    return values


def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each byte, the value or the two that it holds."""
    codes = torch.arange(256, device=device)
    if dtype != FP4:
        return codes.to(torch.uint8).view(dtype).double()[:, None]
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float64, device=device)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([codes % 16, codes // 16], 1)]


def _products(call: Call, blocks: tuple[Block, Block]) -> Iterator[tuple[Index, Tensor]]:
    """Each part of the result, and where it goes."""
    if call.groups is None:
        yield (), float64_values(call.a, blocks[0]) @ float64_values(call.b, blocks[1]).mT
    elif call.layout == Layout.K_GROUPED:
        a, b = float64_values(call.a, blocks[0]), float64_values(call.b, blocks[1])
        k = b.shape[-1]
        ends = [end if end == k else end // 128 * 128 for end in _rising(call.groups, k)]
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            yield (group,), a[:, start:end] @ b[:, start:end].T
    else:
        a_data, a_scale = with_row_scales(call.a, blocks[0])
        b_data, b_scale = with_row_scales(unpack(call.b), blocks[1])
        a_scale = a_scale.double()
        for group, rows in enumerate(_group_rows(call, call.groups)):
            if len(data := a_data.view(torch.uint8)[rows]):
                a = _dequantize(data.view(a_data.dtype), a_scale[rows], blocks[0])
                yield rows, a @ _dequantize(b_data[group], b_scale[group], blocks[1]).T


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
