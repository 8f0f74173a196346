"""What the casts' tests share."""

import torch

from support.tensors import assert_same_bits, bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
PER_ROW = (1, -1)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BLOCKS = ((1, 128), (128, 1), (128, 128), (1, 32), (32, 1))
MX_BLOCKS = BLOCKS[-2:]


def scalings(block):
    return ("rceil", "floor", "ceil", "even") if 32 in block else ("amax", "pow2")


def every_value(dtype, device):
    """All 65,536 values of a 16-bit type, in the order of their bits."""
    return torch.arange(2**16, dtype=torch.int32, device=device).short().view(dtype)


def under_maxima(values, maxima):
    """Rows of 32 for each of `maxima`: itself, and then those of `values` that are no larger."""
    values = torch.nn.functional.pad(values, (0, -len(values) % 31)).view(-1, 31)
    rows = [torch.nn.functional.pad(values, (1, 0), value=maximum) for maximum in maxima]
    return torch.cat([row.where(row.abs() <= row[:, :1], 0) for row in rows])


def assert_same_cast(actual, expected):
    assert_same_bits(actual.scale, expected.scale)
    assert actual.data.dtype == expected.data.dtype
    if actual.data.dtype == FP4:  # PyTorch cannot convert it, to show what differs
        assert_same_bits(bits(actual.data), bits(expected.data))
    else:
        assert_same_bits(actual.data, expected.data)


def assert_same_values(actual, expected):
    """The same bits, but any NaN stands for any other, since processors differ there."""

    def canonical(tensor):
        return bits(tensor).masked_fill(tensor.isnan(), -1).view(tensor.dtype)

    assert_same_bits(canonical(actual), canonical(expected))
