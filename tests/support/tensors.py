"""Poisoned buffers with guard bytes, and comparisons that say where a result is wrong."""

import torch

from support.fenced import FENCES, fenced_bytes

POISON = 0xFF  # NaN in every floating-point type, FP8 included
GUARD_BYTES = 512
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.element_size()])


class Guarded:
    """A poisoned `tensor` between guard bytes. `offset` elements misalign its address.

    With `guard=0` the allocation ends at the last element, for compute-sanitizer. With one of
    `FENCES` it touches an unmapped page there.
    """

    def __init__(self, shape, dtype, device, strides=None, offset=0, guard=GUARD_BYTES):
        strides = strides or torch.empty(shape, device="meta").stride()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span = 0 if 0 in shape else last + 1
        fence, guard = (guard, 0) if guard in FENCES else (None, guard)
        nbytes = 2 * guard + (offset + span) * dtype.itemsize
        if fence:
            self.buffer = fenced_bytes(nbytes, fence).fill_(POISON)
        else:
            self.buffer = torch.full((nbytes,), POISON, dtype=torch.uint8, device=device)
        self._view = (shape, strides, guard // dtype.itemsize + offset)
        self.tensor = self.buffer.view(dtype).as_strided(*self._view)

    def assert_intact(self):
        """Nothing was written before or after the tensor, or in the gaps between its rows."""
        outside = self.buffer.clone().view(bits(self.tensor).dtype)
        outside.as_strided(*self._view).fill_(POISON if outside.element_size() == 1 else -1)
        touched = outside.view(torch.uint8) != POISON
        if touched.any():
            shape, strides, start = self._view
            offsets = (touched.nonzero()[:, 0] // outside.element_size() - start).unique()
            raise AssertionError(
                f"wrote outside a tensor of shape {tuple(shape)} and strides {tuple(strides)}, "
                f"at element offsets {runs(offsets.tolist())}"
            )


def runs(indices, limit=8):
    """Sorted integers as text, such as "0-63, 128"."""
    spans = []
    for index in indices:
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:limit])
    return text if len(spans) <= limit else f"{text}, ... {spans[-1][1]} ({len(spans)} runs)"


def describe_errors(wrong, actual, expected):
    """Where the mask `wrong` is set, along each dimension, with a few of the values."""
    where = wrong.nonzero()
    names = [f"dim {i}" for i in range(wrong.dim() - 2)] + ["rows", "columns"][-wrong.dim() :]
    lines = [
        f"{len(where)} of {wrong.numel()} elements of {tuple(wrong.shape)} are wrong, "
        f"{int((actual.float().isnan() & wrong).sum())} of them NaN (or never written)"
    ]
    lines += [f"  {name}: {runs(where[:, i].unique().tolist())}" for i, name in enumerate(names)]
    for i in sorted({0, len(where) // 2, len(where) - 1}):
        at = tuple(where[i].tolist())
        lines.append(f"  at {at}: {actual[at].item():.7g}, expected {expected[at].item():.7g}")
    return "\n".join(lines)


def assert_same_bits(actual, expected, context="bits differ"):
    kinds = [(tuple(tensor.shape), tensor.dtype) for tensor in (actual, expected)]
    assert kinds[0] == kinds[1], f"{context}: {kinds[0]}, expected {kinds[1]}"
    expected = expected.to(actual.device)
    wrong = bits(actual) != bits(expected)
    if wrong.any():
        raise AssertionError(f"{context}: {describe_errors(wrong, actual, expected)}")


def relative_error(actual, expected):
    """The relative L2 error."""
    expected = expected.double()
    return float((actual.double() - expected).norm() / expected.norm().clamp_min(1e-300))
