"""A feed-forward layer's first GEMM, with the activation in its epilogue. The caller checks."""

from collections.abc import Sequence
from ctypes import byref
from typing import Any

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.activation import Activation, pack_activation
from octile.dispatch import contiguous_operand
from octile.formats import Weight, read_weight
from octile.ops.gemm.linear import linear_args
from octile.ops.gemm.operands import by_field, describe_operand
from octile.ops.moe.call import read_x
from octile.options import Options, pack_options
from octile.scaled import Operand, ceil_div, round_up


def on_4_bits(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    activation: Activation,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    """For a packed weight, and an `x` of 16 bits with aligned rows."""
    tensors = [x, *weight] if bias is None else [x, *weight, bias]
    key: Any = (
        "activated",
        x.numel(),
        type(weight),
        len(tensors),
        bias is None,
        activation,
        dtype,
        options,
    )
    if results := repeat(key, tensors):
        return results[0]
    b, library = read_weight("gate_up", weight), abi.library()
    args, packed = linear_args(x, b, bias, dtype, options), pack_activation(activation)
    args.out.row_stride = inner = args.n // activation.parts

    def workspace_bytes(stream: int) -> int:
        plan, planned = abi.Plan(), abi.on_stream(args, stream)
        abi.check(library.octile_activated_linear_plan(byref(planned), byref(packed), byref(plan)))
        return int(plan.workspace_bytes)

    pointer = byref(packed)
    return Launch(
        lambda filled: library.octile_activated_linear(filled, pointer),
        args,
        {"a.data": x} | by_field("b", b) | ({} if bias is None else {"bias": bias}),
        {"out.data": x.new_empty((*x.shape[:-1], inner), dtype=dtype)},
        allocates=True,
        workspace_bytes=workspace_bytes,
    ).first(key)[0]


def on_fp8(
    x: Operand, weight: Weight, bias: Tensor | None, activation: Activation, options: Options | None
) -> Sequence[Tensor]:
    """The activation's cast. `x` is a matrix, and all scales and the bias are float32."""
    tensors = [*x, *weight] if bias is None else [*x, *weight, bias]
    key: Any = "dense gate_up", tensors[0].numel(), type(weight), bias is None, activation, options
    if results := repeat(key, tensors):
        return results
    a, b = read_x(x), read_weight("gate_up", weight)
    (tokens, hidden), inner = a.shape, b.shape[0] // 2
    args = abi.GateUpArgs(tokens, tokens, 1, hidden, inner)
    args.x = contiguous_operand(tokens, hidden, 1)
    args.gate_up = contiguous_operand(2 * inner, hidden, b.block[0])
    describe_operand(args.x, a, by_row=True)
    describe_operand(args.gate_up, b)
    args.activation, args.options = pack_activation(activation), pack_options(options)
    inputs = by_field("x", a) | by_field("gate_up", b) | ({} if bias is None else {"bias": bias})
    scale_layout = (tokens, ceil_div(inner, 128)), (1, round_up(tokens, 4))
    outputs = {
        "data": a.data.new_empty(tokens, inner),
        "scale": a.scale.new_empty_strided(*scale_layout),
    }
    return Launch(abi.library().octile_gate_up, args, inputs, outputs, allocates=True).first(key)
