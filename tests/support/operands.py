"""Seeded operands and poisoned outputs, in every layout that the kernels take."""

import math

import torch

import octile
from octile.scaled import E8M0, FP4, ceil_div, round_up, scale_shape
from support.formats import (
    FORMAT_BLOCKS,
    is_mx,
)
from support.tensors import POISON, Guarded, bits

SCALE_LAYOUTS = ("fast", "row_major", "column_major", "stacked", "shifted", "strided")
OUT_LAYOUTS = ("packed", "padded", "unaligned")


def _strides(shape, row_stride, column_stride, gap=0):
    matrix = max(shape[-2] * row_stride, shape[-1] * column_stride) + gap
    return (matrix, row_stride, column_stride)[-len(shape) :]


def _scale_layout(name, shape, block_rows):
    """Strides, and the address's offset."""
    rows, blocks = shape[-2:]
    if name == "stacked":  # all matrices' rows in one column, as quantize gives them
        return (rows, 1, round_up(math.prod(shape[:-1]), 4))[-len(shape) :], 0
    if name == "fast":
        name = "padded" if block_rows == 1 else "row_major"
    row_stride, block_stride, offset = {
        "padded": (1, round_up(rows, 4), 0),
        "row_major": (blocks, 1, 0),
        "column_major": (1, rows, 0),
        "shifted": (1, round_up(rows, 4), 1),
        "strided": (2 * blocks + 1, 2, 3),
    }[name]
    return _strides(shape, row_stride, block_stride), offset


class Buffers:
    """Makes seeded operands and poisoned outputs, each between guards."""

    def __init__(self, device, guard, seed, sliced, extreme=False, spread=0, loose=False):
        self.device, self.guard, self.sliced, self.extreme = device, guard, sliced, extreme
        self.spread, self.loose = spread, loose
        self.random = torch.Generator(device).manual_seed(seed)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.random, device=self.device)

    def _uniform(self, *shape):
        return torch.rand(shape, generator=self.random, device=self.device)

    def _operand(self, shape, dtype, block_rows, scale_layout, format=None, scale_dtype="float32"):
        dtype, (*batch, rows, k) = getattr(torch, dtype), shape
        block = FORMAT_BLOCKS.get(format, (block_rows, 128))
        grid = scale_shape(shape, block)
        if format == "mxfp4":
            dtype, shape = FP4, (*batch, rows, k // 2)
            values = (self._uniform(*shape) * 256).to(torch.uint8)
        elif self.extreme:
            finite = 0x7F if dtype == torch.float8_e4m3fn else 0x7C
            codes = (self._uniform(*shape) * finite).floor() + 128 * (self._uniform(*shape) < 0.5)
            codes[self._uniform(*shape) < 0.5 / max(math.prod(shape), 1)] = POISON
            values = codes.to(torch.uint8)
        else:
            values = bits(self._normal(*shape).mul_(100).clamp_(-448, 448).to(dtype))
        scales = self._mx_scales(grid, format) if is_mx(format) else self._scales(grid, scale_dtype)
        if self.loose and is_mx(format) and grid[-1] > 1:
            values = self._loosen(values, dtype, bits(scales), block[0])
        gap = 48 if self.sliced else 0
        strides = _strides(shape, shape[-1] + gap, 1, gap)
        data = Guarded(shape, dtype, self.device, strides, gap, self.guard)
        layout = _scale_layout(scale_layout, grid, 128 if is_mx(format) else block[0])
        scale = Guarded(grid, scales.dtype, self.device, *layout, self.guard)
        bits(data.tensor).copy_(values)
        bits(scale.tensor).copy_(bits(scales))
        return octile.Scaled(data.tensor, scale.tensor)

    def _scales(self, shape, dtype):
        dtype = getattr(torch, dtype)
        if self.extreme:
            scales = torch.exp2(self._uniform(*shape) * 40 - 30)
            if dtype != E8M0:
                scales *= self._normal(*shape).round().sign()
        else:
            scales = (self._uniform(*shape) * 1.5 + 0.5) / 100
        return (scales * torch.exp2(self._row_exponents(shape))).to(dtype)

    def _mx_scales(self, shape, format):
        """Ordinary values have a deviation near 1.3, as in the other formats."""
        *rows, blocks = shape
        apart = 15 if self.extreme and format == "mxfp4" else 4
        top = 127 if format == "mxfp4" else 122
        exponents = top - (self._uniform(*shape) * apart).floor() + self._row_exponents(shape)
        if self.extreme:
            shared = (self._uniform(*rows, ceil_div(blocks, 4)) * 40 - 25).floor()
            exponents += shared.repeat_interleave(4, -1)[..., :blocks]
        return exponents.to(torch.uint8).view(E8M0)

    def _loosen(self, values, dtype, exponents, block_rows):
        """Raises some blocks' `exponents`, and returns the elements' bytes that go with them."""

        def of_bytes(of_blocks):
            of_rows = of_blocks.repeat_interleave(block_rows, -2)[..., : values.shape[-2], :]
            return of_rows.repeat_interleave(16 if dtype == FP4 else 32, -1)[
                ..., : values.shape[-1]
            ]

        def up_to(most):
            return (self._uniform(*exponents.shape) * most).to(torch.uint8)

        if dtype != FP4:
            shifts = up_to(15) * (up_to(4) == 0)
            exponents += shifts
            values = bits((values.view(dtype).float() * 0.5 ** of_bytes(shifts)).to(dtype))
        zeros = up_to(4) == 0
        exponents.copy_(torch.where(zeros, 20 + up_to(220), exponents))
        return torch.where(of_bytes(zeros), values & (0x88 if dtype == FP4 else 0x80), values)

    def _row_exponents(self, shape):
        if not self.spread:
            return torch.zeros((), device=self.device)
        return ((self._uniform(*shape[:-1], 1) - 0.5) * self.spread).round()

    def _output(self, shape, dtype, layout):
        n, dtype = shape[-1], getattr(torch, dtype)
        pitch, gap = {"packed": (n, 0), "padded": (round_up(n, 8) + 8, 8), "unaligned": (n + 3, 1)}[
            layout
        ]
        return Guarded(shape, dtype, self.device, _strides(shape, pitch, 1, gap), gap, self.guard)


def ones(*shape, block_rows=1, device):
    """An operand whose data and scales are all 1."""
    *batch, rows, k = shape
    return octile.Scaled(
        torch.ones(shape, device=device).to(torch.float8_e4m3fn),
        torch.ones(*batch, ceil_div(rows, block_rows), ceil_div(k, 128), device=device),
    )
