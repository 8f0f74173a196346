"""The CPU tensors that the addresses and strides in the library's structs describe."""

import ctypes

import torch

from octile._native import abi
from octile.formats import FORMATS
from octile.ops import pack
from octile.scaled import FP4, ceil_div, round_up
from support.tensors import bits

DTYPES = {code: getattr(torch, name) for name, code in abi.DTYPE_CODES.items()}
SCALE_TYPES = {code: getattr(torch, name) for name, code in abi.SCALE_TYPE_CODES.items()}


def tensor_at(address, dtype, shape, strides):
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def operand_at(operand, batch, rows, k, described=None):
    """With a scale for each row's every 128 columns, or 32."""
    described, dtype = described or abi.Format(), DTYPES[operand.dtype]
    if described.scale_block_stride:
        return _packed(operand, batch, rows, k, described)
    width, first = described.block_cols or 128, 1 - len(batch)
    assert operand.block_rows in (1, width)
    strides = (operand.batch_stride, operand.row_stride, 1)
    data = tensor_at(
        operand.data, dtype, (*batch, rows, k // 2 if dtype == FP4 else k), strides[first:]
    )
    at = torch.arange(ceil_div(k, width)) * operand.scale_k_stride
    at = at + torch.arange(rows)[:, None] // operand.block_rows * operand.scale_row_stride
    if batch:
        at = at + torch.arange(batch[0])[:, None, None] * operand.scale_batch_stride
    span = int(at.max()) + 1 if at.numel() else 0
    memory = tensor_at(operand.scale, SCALE_TYPES[described.scale_type], (span,), (1,))
    return data, bits(memory)[at].view(memory.dtype)


def _packed(operand, batch, rows, k, described):
    """A packed 4-bit weight."""

    def at(address, dtype, batch_stride, shape, strides):
        return tensor_at(
            address, dtype, (*batch, *shape), (batch_stride, *strides)[1 - len(batch) :]
        )

    group, is_int4 = described.block_cols, DTYPES[operand.dtype] == torch.uint4
    published = FORMATS["int4" if is_int4 else "nvfp4" if group == 16 else "mxfp4"]
    kind, padded_rows = published.zeros((rows, k), "meta").packed_class(), round_up(rows, 16)
    assert operand.data % 16 == operand.row_stride % 16 == operand.batch_stride % 16 == 0
    shape, strides = (rows, round_up(k, 32) // 2), (operand.row_stride, 1)
    data = at(operand.data, torch.uint8, operand.batch_stride, shape, strides)
    grid = (
        (1, padded_rows, 1)
        if group < 0
        else (ceil_div(k, 128) + kind.extra_chunks, padded_rows, 128 // group)
    )
    strides = described.scale_block_stride, operand.scale_row_stride, operand.scale_k_stride
    assert strides == (grid[1] * grid[2], grid[2], 1)
    layout = operand.scale_batch_stride, grid, strides
    tensors = [
        data.view(kind.dtypes["data"][0]),
        at(operand.scale, SCALE_TYPES[described.scale_type], *layout),
    ]
    if operand.row_exponent:
        stride = operand.row_exponent_batch_stride
        tensors.append(at(operand.row_exponent, torch.uint8, stride, (padded_rows,), (1,)))
    if operand.zero_point:
        tensors.append(at(operand.zero_point, torch.uint8, *layout))
    if operand.global_scale:
        stride, strides = operand.global_scale_batch_stride, (operand.global_scale_row_stride, 1)
        tensors.append(at(operand.global_scale, torch.float32, stride, (rows, 1), strides))
    packed = kind(*tensors).with_block((1, group))
    if packed.data.numel():  # a kernel divides by these, so they must be this weight's
        again = pack.pack_weight(packed.unpack())
        assert torch.equal(packed.row_exponents(), again.row_exponents())
    return packed
