"""Checks the RMS norm and its cast against the reference, between guard bytes."""

import random

import torch

import octile
from octile import reference
from octile.scaled import scale_shape
from support.casts import DTYPES, E4M3, assert_same_cast, assert_same_values
from support.tensors import GUARD_BYTES, Guarded


def check_norm(device, shape, dtypes, scaling=None, ragged=False, guard=GUARD_BYTES):
    """`dtypes` are those of x, the weight and the residual, which may be None."""
    strides = torch.empty(*shape[:-1], shape[-1] + 3, device="meta").stride() if ragged else None
    given = [
        dtype and Guarded(size, dtype, device, each_strides, int(ragged), guard)
        for size, dtype, each_strides in zip(
            (shape, shape[-1:], shape), dtypes, (strides, None, strides), strict=True
        )
    ]
    out = [
        Guarded(shape, E4M3, device, strides, guard=guard),
        Guarded(scale_shape(shape, (1, 128)), torch.float32, device, guard=guard),
    ]
    x, weight, residual = (each and each.tensor.normal_() for each in given)
    x *= 2.0 ** torch.randint(-8, 8, (*shape[:-1], 1), device=device)
    summed = None if residual is None else residual.clone()
    expected = reference.rms_norm_quantize(x, weight, 1e-5, residual=summed, scaling=scaling)
    results = [each.tensor for each in out]
    actual = octile.rms_norm_quantize(
        x, weight, 1e-5, residual=residual, scaling=scaling, out=results
    )
    assert_same_cast(actual, expected)
    if residual is not None:
        assert_same_values(residual, summed)
    for each in filter(None, (*given, *out)):
        each.assert_intact()


def check_random_norm(seed, device, guard=GUARD_BYTES):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    length = draw.choice(
        [draw.randint(1, 300), 16 * draw.randint(1, 1100), 128 * draw.randint(1, 9)]
    )
    shape = (*draw.choice([(), (), (2,), (2, 3)]), draw.randint(1, 9), length)
    dtype = draw.choice(DTYPES)
    dtypes = dtype, draw.choice(DTYPES), draw.choice([None, dtype, draw.choice(DTYPES)])
    check_norm(device, shape, dtypes, draw.choice([None, "pow2"]), draw.random() < 0.25, guard)
