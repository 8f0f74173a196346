"""Seeded random casts over shapes, strides, alignments and extreme values."""

import math
import random

import torch

import octile
from octile import reference
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.launch import prepare
from octile.scaled import scale_shape
from support.casts import (
    BLOCKS,
    DTYPES,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    MX_BLOCKS,
    PER_ROW,
    assert_same_cast,
    assert_same_values,
    scalings,
)
from support.tensors import GUARD_BYTES, Guarded, bits

SIZES = (1, 2, 7, 16, 31, 32, 48, 96, 127, 128, 129, 160, 256, 272, 384, 576, 1000, 1152, 2064)
# On each side of what a warp, a CTA and each size of cluster hold.
ROW_LENGTHS = (2048, 2050, 7168, 16384, 16400, 33000, 65552, 131072, 140_001, 199_984)
MOST_ELEMENTS = 400_000
EXTREMES = (0.0, -0.0, math.nan, math.inf, -math.inf, 448.0, 480.0, 2.0**-126, 2.0**-133, 3.3e38)


class Draw:
    """The choices and the tensors of one problem."""

    def __init__(self, seed, device, guard):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.generator = torch.Generator(device).manual_seed(seed)
        self.device, self.guard = device, guard
        self.tidy = self.random.random() < 0.5  # dense and aligned, as the fast paths want
        self.buffers, self.notes = [], []

    def note(self, **choices):
        self.notes += [f"{name}={choice}" for name, choice in choices.items()]
        return choices

    def shape(self, leading=None):
        sizes = [size for size in SIZES if not self.tidy or size % 16 == 0]
        while True:
            count = self.pick((0, 0, 0, 1, 1, 2, 3)) if leading is None else leading
            shape = [self.random.randint(1, 3) for _ in range(count)]
            shape += [self.pick(sizes), self.pick(sizes)]
            if self.random.random() < 0.02:
                shape[self.random.randrange(len(shape))] = 0
            if math.prod(shape) <= MOST_ELEMENTS:
                return tuple(shape)

    def paired_shape(self, block):
        """One that is even along the block."""
        shape, axis = list(self.shape()), block.index(32) - 2
        shape[axis] += shape[axis] % 2
        return tuple(shape)

    def empty(self, shape, dtype, column_major=False):
        """A poisoned tensor between guards, mostly in the layout asked for."""
        order = list(reversed(range(len(shape))))  # from the smallest stride up
        if column_major != (self.random.random() < 0.25):
            order[:2] = order[1::-1]
        if not self.tidy and self.random.random() < 0.2:
            self.random.shuffle(order)
        strides, stride = [0] * len(shape), 1 if self.tidy else self.pick((1, 1, 1, 1, 2))
        for axis in order:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
            stride += 0 if self.tidy else self.pick((0, 1, 4, -stride % 16, 16 + -stride % 16))
        offset = 0 if self.tidy else self.pick((0, 0, 0, 1, 4))
        self.notes.append(f"{dtype} {shape} strides {strides} offset {offset}")
        self.buffers.append(Guarded(shape, dtype, self.device, strides, offset, self.guard))
        return self.buffers[-1].tensor

    def values(self, shape):
        def normal(*size):
            return torch.randn(size, generator=self.generator, device=self.device)

        values, spread = normal(*shape), self.pick((0, 0, 3, 30))
        values *= (normal(*shape[:-1], 1) * spread).exp2() * (normal(shape[-1]) * spread).exp2()
        for _ in range(self.pick((0, 0, 1, 6)) if values.numel() else 0):
            index = [self.random.randrange(size) for size in shape]
            if self.random.random() < 0.3:
                index[self.pick((-1, -2))] = slice(None)
            values[tuple(index)] = self.pick(EXTREMES)
        return values

    def input(self, shape):
        x = self.empty(shape, self.pick(DTYPES)).copy_(self.values(shape))
        if not self.tidy and self.random.random() < 0.05:
            x = x.narrow(self.random.randrange(x.dim()), 0, min(1, x.numel()))
            x = x.expand(shape) if x.numel() else self.buffers[-1].tensor
        return x

    def scaled(self, shape, block, dtype, column_major, scale_dtype=None):
        scale_dtype = scale_dtype or cast_spec.SCALE_DTYPES[block]
        scale = self.empty(scale_shape(shape, block), scale_dtype, self.pick((False, True)))
        if dtype == FP4:
            shape = list(shape)
            shape[block.index(32) - 2] //= 2
        return octile.Scaled(self.empty(shape, dtype, column_major), scale)

    def recipe(self):
        block = self.pick(BLOCKS)
        return self.note(
            block=block, dtype=self.pick((E4M3, E5M2)), scaling=self.pick(scalings(block))
        )


def quantize(draw):
    _check_quantize(draw, draw.shape(), draw.recipe())


def quantize_mxfp4(draw):
    block = draw.pick(MX_BLOCKS)
    recipe = draw.note(block=block, dtype=FP4, scaling=draw.pick(scalings(block)))
    _check_quantize(draw, draw.paired_shape(block), recipe)


def quantize_rows(draw):
    *leading, length = draw.shape()
    if not length or draw.pick((False, True)):
        length = draw.pick(ROW_LENGTHS)
        leading = [draw.random.randint(1, MOST_ELEMENTS // length)]
    dtype, scaling = draw.pick((E4M3, E5M2)), draw.pick(scalings(PER_ROW))
    _check_quantize(
        draw, (*leading, length), draw.note(block=PER_ROW, dtype=dtype, scaling=scaling)
    )


def _check_quantize(draw, shape, recipe):
    x, block = draw.input(shape), recipe["block"]
    out = draw.scaled(x.shape, block, recipe["dtype"], block[1] == 1)
    assert_same_cast(octile.quantize(x, out=out, **recipe), reference.quantize(x, **recipe))


def quantize_both(draw):
    x, recipe = draw.input(draw.shape()), draw.recipe()
    block, dtype = recipe["block"], recipe["dtype"]
    out = draw.scaled(x.shape, block, dtype, False), draw.scaled(x.shape, block[::-1], dtype, True)
    results = octile.quantize_both(x, out=out, **recipe)
    for actual, expected in zip(results, reference.quantize_both(x, **recipe), strict=True):
        assert_same_cast(actual, expected)


def silu_mul_quantize(draw):
    masked = draw.pick((False, True))
    shape = draw.shape(leading=1 if masked else None)
    x = draw.input((*shape[:-1], 2 * shape[-1]))
    options = draw.note(scaling=draw.pick(("amax", "pow2")))
    if masked:
        counts = [draw.random.randint(-2, shape[1] + 2) for _ in range(shape[0])]
        options |= draw.note(counts=torch.tensor(counts, dtype=torch.int32, device=draw.device))
    out = draw.scaled(shape, (1, 128), E4M3, False)
    expected = reference.silu_mul_quantize(x, out=[part.clone() for part in out], **options)
    assert_same_cast(octile.silu_mul_quantize(x, out=out, **options), expected)


def dequantize(draw):
    shape, recipe, dtype = draw.shape(), draw.recipe(), draw.pick(DTYPES)
    q = draw.scaled(shape, recipe["block"], recipe["dtype"], recipe["block"][1] == 1)
    reference.quantize(draw.values(shape), out=q, **recipe)
    if draw.pick((False, True)):
        bits(q.data).random_(generator=draw.generator)
    _check_dequantize(draw, q, dtype)


def dequantize_published(draw):
    """Random bytes, in the formats that checkpoints hold."""
    block = draw.pick((*BLOCKS, *MX_BLOCKS, (32, 32), PER_ROW, (-1, 1), (-1, -1)))
    dtype = draw.pick((E4M3, E5M2, *[FP4] * 3 * (block in MX_BLOCKS)))
    shape = draw.paired_shape(block) if dtype == FP4 else draw.shape()
    draw.note(block=block)
    scale_dtype = E8M0 if 32 in block else draw.pick((*DTYPES, E8M0))
    q = draw.scaled(shape, block, dtype, block[1] == 1, scale_dtype)
    for tensor in q:
        bits(tensor).random_(generator=draw.generator)
    _check_dequantize(draw, q, draw.pick(DTYPES))


def _check_dequantize(draw, q, dtype):
    expected = reference.dequantize(q, dtype)
    assert_same_values(octile.dequantize(q, dtype), expected)
    if q.data.is_cuda:  # there is no `out`, so guards need the launcher
        out = draw.empty(expected.shape, dtype, expected.stride(-1) > 1)
        prepare(cast_spec.dequantize(q, dtype)._replace(out=[out])).first(None)
        assert_same_values(out, expected)


def scale_dim(draw):
    x, dim, size = draw.input(draw.shape()), draw.pick((0, 1)), draw.pick((16, 32, 64, 128))
    draw.note(dim=dim, block_size=size)
    expected = getattr(reference, f"scale_dim{dim}")(x, size)
    results = [getattr(octile, f"scale_dim{dim}")(x, size)]
    if x.is_cuda:
        maxima = Guarded(expected[1].shape, x.dtype, draw.device, guard=draw.guard)
        draw.buffers.append(maxima)
        out = (draw.empty(x.shape, x.dtype, bool(dim)), maxima.tensor)
        results.append(
            prepare(cast_spec.normalize(x, None, size, dim)._replace(out=out)).first(None)
        )
    for result in results:
        assert_same_values(result[1], expected[1])
        assert_same_values(result[0], expected[0])


CHECKS = (quantize, quantize, quantize_both, silu_mul_quantize, dequantize, scale_dim)
CHECKS += (quantize_mxfp4, quantize_rows, dequantize_published)


def check_random_cast(seed, device, guard=GUARD_BYTES):
    """Checks one problem and returns its operation's name. `guard=0` allocates exact sizes."""
    draw = Draw(seed, device, guard)
    check = draw.pick(CHECKS)
    try:
        check(draw)
        for buffer in draw.buffers:
            buffer.assert_intact()
    except AssertionError as error:
        notes = "\n  ".join(draw.notes)
        raise AssertionError(
            f"check_random_cast({seed}, {device!r}): {check.__name__}\n  {notes}\n{error}"
        ) from error
    return check.__name__
