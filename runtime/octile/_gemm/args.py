"""Turns the tensors of a checked GEMM into the library's argument struct."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from octile._gemm.call import Call, GemmSpec
from octile._native import abi
from octile._native.abi import Layout
from octile.dispatch import packed_args
from octile.options import pack_options
from octile.scaled import Operand

_ROWS = slice(-2, -1)
_LEADING = slice(0, -2)
_LEADING_AND_ROWS = slice(0, -1)


def gemm_args(call: Call, spec: GemmSpec, out: Tensor) -> abi.GemmArgs | None:
    """The struct of one launch, or None if strides cannot describe a's leading dimensions."""
    a, b = call.a[0], call.b[0]
    row_wise = (*call.a, out)
    # Against one b, leading dimensions are best run as more rows; failing that, as a batch.
    whole_blocks = a.shape[-2] % spec.granularity[0] == 0
    shares_b = call.layout == Layout.DENSE and b.dim() == 2
    if shares_b and whole_blocks and all(merges(t, _LEADING_AND_ROWS) for t in row_wise):
        rows, batches = _LEADING_AND_ROWS, slice(0, 0)
    elif all(merges(t, _LEADING) for t in row_wise):
        rows, batches = _ROWS, _LEADING
    else:
        return None
    batch = b.shape[0] if b.dim() == 3 else math.prod(out.shape[batches])
    m = math.prod(a.shape[rows])
    args = packed_args(m, b.shape[-2], b.shape[-1], batch, spec.granularity)
    args.a.batch_stride = args.a.scale_batch_stride = args.out.batch_stride = 0
    args.b.batch_stride = args.b.scale_batch_stride = 0
    describe_operand(args.a, call.a, rows, batches)
    describe_operand(args.b, call.b, _ROWS, _LEADING)
    set_strides(args.out, out, row_stride=rows, batch_stride=batches)
    args.out.data = out.data_ptr()
    args.out.dtype = abi.dtype_code(out.dtype)
    args.out.accumulate = call.accumulate
    if call.bias is not None:
        args.bias = call.bias.data_ptr()
        args.bias_dtype = abi.dtype_code(call.bias.dtype)
    if call.groups is not None:
        args.groups = call.groups.data_ptr()
    args.layout = call.layout
    args.alignment = call.alignment
    args.expected_m = call.expected_m or 0
    args.options = pack_options(call.options)
    return args


def _steps(tensor: Tensor, dims: slice) -> Sequence[tuple[int, int]]:
    """(size, stride) of those of `dims` whose stride matters."""
    pairs = zip(tensor.shape[dims], tensor.stride()[dims], strict=True)
    return [pair for pair in pairs if pair[0] > 1] if tensor.numel() else []


def merges(tensor: Tensor, dims: slice) -> bool:
    """Whether one stride walks all of `dims`."""
    pairs = itertools.pairwise(_steps(tensor, dims))
    return all(outer == size * inner for (_, outer), (size, inner) in pairs)


def set_strides(target: abi.Operand | abi.Output, tensor: Tensor, **fields: slice) -> None:
    """Strides that don't matter are left as they are, since PyTorch's may be anything."""
    for name, dims in fields.items():
        if steps := _steps(tensor, dims):
            setattr(target, name, steps[-1][1])


def describe_operand(target: abi.Operand, operand: Operand, rows: slice, batches: slice) -> None:
    data, scale = operand
    target.data, target.scale = data.data_ptr(), scale.data_ptr()
    target.dtype = abi.dtype_code(data.dtype)
    set_strides(target, data, row_stride=rows, batch_stride=batches)
    set_strides(
        target,
        scale,
        scale_row_stride=rows,
        scale_k_stride=slice(-1, None),
        scale_batch_stride=batches,
    )
