"""Sends CPU tensors down the CUDA path, to a library that plans for real but launches nothing.

Its octile_gemm knows only the struct: it follows the addresses and strides, as a kernel would.
"""

import ctypes

import torch

from octile import dispatch
from octile._gemm import launch
from octile._gemm.call import Call, GemmSpec
from octile._native import abi
from octile._native import launch as _launch
from octile._native.abi import Layout
from octile.reference.matmul import compute
from octile.scaled import ceil_div

DTYPES = {code: getattr(torch, name) for name, code in abi.DTYPE_CODES.items()}
STREAM = 0x5EED


def emulate(monkeypatch):
    """Returns the list to which each launch's struct is added."""
    launches, planned = [], {}

    def octile_gemm(packed):
        launches.append(abi.GemmArgs.from_buffer_copy(packed))
        _multiply(launches[-1])
        return 0

    monkeypatch.setattr(abi.library(), "octile_gemm", octile_gemm)
    for module in (dispatch, launch):
        monkeypatch.setattr(module, "planned_calls", planned)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(_launch, "current_stream", lambda device: STREAM)
    monkeypatch.setattr(_launch, "_current_device", lambda: -1)
    return launches


def _tensor_at(address, dtype, shape, strides):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def _operand(operand, batch, rows, k):
    strides = (operand.batch_stride, operand.row_stride, 1)
    scale_strides = (operand.scale_batch_stride, operand.scale_row_stride, operand.scale_k_stride)
    scale_shape = (*batch, ceil_div(rows, operand.block_rows), ceil_div(k, 128))
    first = 1 - len(batch)
    return (
        _tensor_at(operand.data, DTYPES[operand.dtype], (*batch, rows, k), strides[first:]),
        _tensor_at(operand.scale, torch.float32, scale_shape, scale_strides[first:]),
    )


def _multiply(args):
    layout, batch = Layout(args.layout), (args.batch,)
    a = _operand(args.a, batch if layout in (Layout.DENSE, Layout.MASKED) else (), args.m, args.k)
    b = _operand(args.b, () if layout == Layout.K_GROUPED else batch, args.n, args.k)
    shape = (*(() if layout in (Layout.OFFSETS, Layout.INDICES) else batch), args.m, args.n)
    strides = (args.out.batch_stride, args.out.row_stride, 1)[-len(shape) :]
    out = _tensor_at(args.out.data, DTYPES[args.out.dtype], shape, strides)
    bias = args.bias and _tensor_at(args.bias, DTYPES[args.bias_dtype], (args.n,), (1,))
    count = args.m if layout == Layout.INDICES else args.batch
    groups = (
        None if layout == Layout.DENSE else _tensor_at(args.groups, torch.int32, (count,), (1,))
    )
    call = Call(layout, a, b, bias, groups, args.alignment, None, out, None, args.out.accumulate)
    compute(call, GemmSpec((args.a.block_rows, args.b.block_rows), shape, out.dtype))
