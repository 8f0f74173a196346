"""Runs a GEMM of any layout."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from octile._native import abi
from octile._native.abi import Layout
from octile._native.launch import Launch, repeat
from octile.dispatch import ask_plan, contiguous_args
from octile.formats import Weight
from octile.groups import as_int32
from octile.ops.gemm.call import Call, GemmSpec, check_call, inputs
from octile.ops.gemm.operands import (
    LEADING,
    LEADING_AND_ROWS,
    NO_DIMS,
    ROWS,
    describe_operand,
    merges,
    set_strides,
)
from octile.ops.gemm.reference import compute
from octile.options import Options, pack_options


def run(
    layout: Layout,
    a: Weight,
    b: Weight,
    bias: Tensor | None,
    groups: Tensor | None,
    alignment: int,
    expected_m: int | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
    options: Options | None,
) -> Tensor:
    """Takes the fields of `Call`, and builds one only if `repeat` declines the call."""
    vector = bias  # no layout has both it and groups
    if groups is not None:
        vector = groups = as_int32(groups)
    try:
        a_data, a_scale = a
        tensors = (a_data, a_scale, *b)
        # fmt: off
        key: Any = (
            layout, alignment, expected_m, out_dtype, accumulate, options,
            a_data.numel(), tensors[2].numel(), type(b), vector is None, out is None,
        )
        # fmt: on
    except (AttributeError, IndexError, TypeError, ValueError):
        key = None  # the checks name the fault
    else:
        if vector is not None:
            tensors += (vector,)
        if out is not None:
            tensors += (out,)
        if results := repeat(key, tensors):
            return results[0]
    rest = (alignment, expected_m, out, out_dtype, accumulate, options)
    return _run_checked(Call(layout, a, b, bias, groups, *rest), key)


def _run_checked(call: Call, key: Hashable) -> Tensor:
    spec = check_call(call)
    on_gpu, options = spec.a.data.is_cuda, call.options
    if not on_gpu and not (options and options.forces_a_plan()):
        return compute(call, spec)
    out = call.out
    if out is None:
        out = spec.a.data.new_empty(spec.out_shape, dtype=spec.out_dtype)
    if not on_gpu:  # only the library knows which choices can be forced
        _workspace_bytes(_split(call, spec, out), stream=0)
        return compute(call, spec)
    prepare(call, spec, out).first(key)
    return out


def prepare(call: Call, spec: GemmSpec, out: Tensor) -> Launch:
    parts, read = _split(call, spec, out), inputs(call, spec)
    return Launch(
        abi.library().octile_gemm,
        parts[0],
        read,
        {"out.data": out},
        allocates=call.out is None,
        workspace_bytes=functools.partial(_workspace_bytes, parts),
        shifts=[_shift(parts[0], args, len(read)) for args in parts] if len(parts) > 1 else (),
    )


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


def _split(call: Call, spec: GemmSpec, out: Tensor) -> list[abi.GemmArgs]:
    """The call as one launch, or as one per index of leading dimensions that don't merge."""
    if args := gemm_args(call, spec, out):
        return [args]
    parts = zip(*spec.a.with_scale_grid(), out, strict=True)
    return [
        args
        for data, scale, part in parts
        for args in _split(call, spec._replace(a=spec.a.replace(data=data, scale=scale)), part)
    ]


def _workspace_bytes(parts: list[abi.GemmArgs], stream: int) -> int:
    """All parts are planned before any starts, so a refusal leaves `out` as it was."""
    return max(ask_plan(abi.on_stream(args, stream)).workspace_bytes for args in parts)


def _shift(first: abi.GemmArgs, part: abi.GemmArgs, input_count: int) -> list[int]:
    """The parts of a split call differ only in the addresses of `a`, its scale and the output."""
    a = [part.a.data - first.a.data, part.a.scale - first.a.scale]
    return [*a, *[0] * (input_count - 2), part.out.data - first.out.data]
