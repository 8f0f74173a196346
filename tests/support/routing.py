"""The routing and combining kernels against the reference, on guarded buffers."""

import random
from unittest import mock

import torch

import octile
from octile.ops.route import reference
from octile.ops.route.api import check_route as route_spec
from octile.ops.route.reference import RouteSpec
from support.casts import DTYPES
from support.tensors import GUARD_BYTES, Guarded, assert_same_bits, describe_errors


def choices(tokens, top_k, experts, seed=0):
    """Skewed ids, with repeats, and a few out of range on either side."""
    draws = torch.rand(tokens, top_k, generator=torch.Generator().manual_seed(seed))
    return ((draws ** (1 + seed % 3)) * (experts + 2)).long() - 1


def _held(values, device, guard, strides=None, offset=0):
    return Guarded(values.shape, values.dtype, device, strides, offset, guard).tensor.copy_(values)


def check_route(tokens, top_k, experts, layout, settings, seed, device="cuda", guard=GUARD_BYTES):
    ids = choices(tokens, top_k, experts, seed)
    if seed % 2:
        ids = ids.int()
    else:
        ids[::5, -1] += 2**32  # out of range, though the low bits are not
    ids = _held(ids, device, guard)
    spec = route_spec(ids, experts, layout, settings.get("alignment"), settings.get("capacity"))
    expected = reference.route(ids, spec)
    buffers = [Guarded(each.shape, each.dtype, device, guard=guard) for each in expected]
    context = f"{tokens} tokens, top-{top_k} of {experts}, {layout} {settings}, seed {seed}"
    for _ in range(2):  # unless it is remembered, the first call writes the guarded buffers
        with mock.patch.object(RouteSpec, "allocate", lambda *_: [b.tensor for b in buffers]):
            groups, *rest = octile.route(ids, experts, layout, **settings)
        results = zip(("groups", "tokens", "rows"), (groups[0], *rest), expected, strict=True)
        for name, actual, wanted in results:
            assert_same_bits(actual, wanted, f"{name} for {context}")
    for buffer in buffers:
        buffer.assert_intact()


def check_random_route(seed, device="cuda", guard=GUARD_BYTES):
    draw = random.Random(seed)
    layout, setting, values = draw.choice(
        [
            ("offsets", "alignment", [None, 3, 64, 128]),
            ("indices", "alignment", [None, 16, 32, 64]),
            ("masked", "capacity", [None, None, 1, 40]),
        ]
    )
    sizes = int(3000 ** draw.random()), draw.choice([1, 2, 6, 8, 33]), int(1500 ** draw.random())
    check_route(*sizes, layout, {setting: draw.choice(values)}, seed, device, guard)


def check_combine(seed, device="cuda", guard=GUARD_BYTES):
    """Of any width, pitch and alignment. Padding rows and dropped choices' weights are NaN."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tokens, top_k = draw.choice([1, 2, 37, 300]), draw.choice([1, 2, 8, 9, 40])
    columns = draw.choice([1, 7, 8, 128, 264, 1001] + [7168] * (tokens < 10))
    routing = octile.route(choices(tokens, top_k, 5, seed).to(device), 5, alignment=16)
    kept = routing.rows >= 0
    gap, offset = draw.choice([(0, 0), (0, 0), (8, 8), (3, 1)])
    shape = (len(routing.tokens), columns)
    y = Guarded(shape, draw.choice(DTYPES), device, (columns + gap, 1), offset, guard).tensor
    y[routing.rows[kept]] = torch.randn(int(kept.sum()), columns, generator=generator).to(y)
    weights = torch.randn(tokens, top_k, generator=generator).to(device, draw.choice(DTYPES))
    weights = _held(weights.masked_fill(~kept, torch.nan), device, guard)
    terms = reference.chosen_rows(y, routing.rows).double() * weights.nan_to_num()[..., None]
    expected, kind = terms.sum(1), torch.finfo(y.dtype)
    limit = top_k * 2.0**-23 * terms.abs().sum(1) + kind.eps / 2 * (expected.abs() + kind.tiny)
    for _ in range(2):  # checked, then repeated
        actual = routing.combine(y, weights)
        assert (actual.shape, actual.dtype) == (expected.shape, y.dtype)
        if (wrong := ~((actual - expected).abs() <= limit)).any():
            raise AssertionError(f"combine {seed}: {describe_errors(wrong, actual, expected)}")
