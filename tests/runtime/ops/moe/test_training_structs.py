"""What the library's calls for training refuse. They check before they look for a card."""

import ctypes

import pytest

import octile
from octile._native import abi
from octile.dispatch import contiguous_operand

# No call gets as far as reading these addresses.
A, B, C, D, E, F, G, H, J = (i << 32 for i in range(1, 10))


def gate_up():
    args = abi.GateUpArgs(256, 100, 2, 128, 64, ends=E, row_tokens=F, product=G, data=H, scale=J)
    args.x, args.gate_up = contiguous_operand(100, 128, 1), contiguous_operand(128, 128, 128)
    args.x.data, args.x.scale, args.gate_up.data, args.gate_up.scale = A, B, C, D
    return args


VALID = {
    "gate_up": gate_up,
    "add_group_bias": lambda: abi.GroupBiasArgs(5, 16, 2, A, B, C),
    "transpose": lambda: abi.TransposeArgs(5, 16, 1, A, 16, 0, B),
    "dequantize_packed": lambda: abi.DequantizePackedArgs(5, 32, 1, out=A),
    "gather_quantize": lambda: abi.GatherArgs(128, 16, 4, 2, A, B, 16),
    "activation_gradient": lambda: abi.ActivationGradientArgs(128, 80, 8, A, B, C, D),
}


@pytest.mark.parametrize(
    "call, field, value, message",
    [
        ("gate_up", "inner", 80, "multiples of 128, 16 and 64"),
        ("gate_up", "row_tokens", None, "row_tokens is NULL"),
        ("gate_up", "data", G + 16, "overlaps"),
        ("gate_up", "product", A, "product overlaps x"),
        ("add_group_bias", "cols", 24, "cols is 24"),
        ("add_group_bias", "bias", B + 4, "bias is not aligned"),
        ("add_group_bias", "y", B, "y overlaps bias"),
        ("transpose", "row_stride", 24, "row_stride is 24"),
        ("transpose", "out", A + 16, "out overlaps data"),
        ("dequantize_packed", "out_dtype", 3, "out_dtype is 3"),
        ("dequantize_packed", "rows", 5, "weight is not packed"),
        ("gather_quantize", "column_sums", B, "column_sums overlaps x"),
        ("activation_gradient", "inner", 72, "inner is 72"),
        ("activation_gradient", "column_sums", C, "column_sums overlaps gradient"),
    ],
)
def test_a_bad_field_is_named(call, field, value, message):
    args = VALID[call]()
    setattr(args, field, value)
    with pytest.raises(octile.ArgumentError, match=message):
        abi.check(getattr(abi.library(), f"octile_{call}")(ctypes.byref(args)))
