"""Turns the tensors of a checked GEMM into the library's argument struct."""

import math

from torch import Tensor

from octile._native import abi
from octile._native.abi import Layout
from octile.dispatch import contiguous_args
from octile.ops.gemm.call import Call, GemmSpec
from octile.ops.gemm.operands import (
    LEADING,
    LEADING_AND_ROWS,
    NO_DIMS,
    ROWS,
    describe_operand,
    merges,
    set_strides,
)
from octile.options import pack_options


def gemm_args(call: Call, spec: GemmSpec, out: Tensor) -> abi.GemmArgs | None:
    """The struct of one launch, or None if strides cannot describe a's leading dimensions."""
    a, b = spec.a.data, spec.b.data
    a_block, b_block = spec.a.block, spec.b.block
    row_wise = (a, spec.a.kernel_scale()[0], out)
    # With a single b, a's leading dimensions run fastest as more rows, and else as a batch.
    whole_blocks = a.shape[-2] % max(a_block[0], 1) == 0
    shares_b = call.layout == Layout.DENSE and b.dim() == 2
    if shares_b and whole_blocks and all(merges(t, LEADING_AND_ROWS) for t in row_wise):
        rows, batches = LEADING_AND_ROWS, NO_DIMS
    elif all(merges(t, LEADING) for t in row_wise):
        rows, batches = ROWS, LEADING
    else:
        return None
    batch = b.shape[0] if b.dim() == 3 else math.prod(out.shape[batches])
    m = math.prod(a.shape[rows])
    args = contiguous_args(m, b.shape[-2], a.shape[-1], batch, (a_block[0], b_block[0]))
    args.a.batch_stride = args.a.scale_batch_stride = args.out.batch_stride = 0
    args.b.batch_stride = args.b.scale_batch_stride = 0
    args.a_format = describe_operand(
        args.a, spec.a, rows, batches, by_row=call.layout != Layout.DENSE
    )
    args.b_format = describe_operand(args.b, spec.b, by_row=call.layout == Layout.K_GROUPED)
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
