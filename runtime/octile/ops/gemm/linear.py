"""An input's product with a frozen weight, and any cast before it, as one call of the library."""

import functools
import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.dispatch import contiguous_args
from octile.formats import Quantized, Weight, read, read_weight
from octile.ops.cast.reference import quantize
from octile.ops.gemm.call import check_vector
from octile.ops.gemm.operands import (
    LEADING_AND_ROWS,
    aligned_rows,
    by_field,
    check_k,
    check_memory,
    describe_operand,
    for_messages,
    has_even_rows,
    set_strides,
)
from octile.ops.gemm.uncast import as_16_bits, check_packed, is_uncast
from octile.options import Options, check_options, pack_options
from octile.scaled import FLOAT_DTYPES

_plan = functools.partial(abi.ask, "octile_linear_plan", answer=abi.Plan)


def repeat_linear(
    x: Tensor,
    held: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor | None:
    """The result, if a call on tensors laid out like these has been launched before.

    `held` is the weight's tensors as the caller holds them, in their own types or as bytes.
    `layout` is the name of their class, or None for a pair.
    """
    key = _key(x, held, layout, bias, dtype, options)
    results = repeat(key, (x, *held) if bias is None else (x, *held, bias))
    return results[0] if results else None


def run_linear(
    x: Tensor,
    held: Sequence[Tensor],
    layout: str | None,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    """For a checked `x [..., K]`. `weight` is a view of `held` in its real types."""
    b = _check(x, weight, bias, options)
    uncast = is_uncast(x.dtype, [b], options)
    if uncast:
        x = as_16_bits(x, dtype)
    is_empty = not (x.numel() and b.data.numel())
    if is_empty or not x.is_cuda:
        if options and options.forces_a_plan() and not is_empty:  # only the library can check that
            _plan(linear_args(_addressable(x, b), b, bias, dtype, options))
        return _compute(x, b, bias, dtype, uncast)
    check_packed({"weight": b}, options)
    x = _addressable(x, b)
    if (y := repeat_linear(x, held, layout, bias, dtype, options)) is not None:
        return y
    args = linear_args(x, b, bias, dtype, options)
    inputs = {"a.data": x} | dict(zip(by_field("b", b), held, strict=True))
    inputs |= {} if bias is None else {"bias": bias}
    return Launch(
        abi.library().octile_linear,
        args,
        inputs,
        {"out.data": x.new_empty((*x.shape[:-1], args.n), dtype=dtype)},
        allocates=True,
        workspace_bytes=lambda stream: _plan(abi.on_stream(args, stream))["workspace_bytes"],
    ).first(_key(x, held, layout, bias, dtype, options))[0]


def _check(x: Tensor, weight: Weight, bias: Tensor | None, options: Options | None) -> Quantized:
    b = read_weight("weight", weight)
    check_k("weight has", b)
    check_options(options)
    named = {"x": x} | for_messages(by_field("weight", b))
    if bias is not None:
        check_vector("bias", bias, FLOAT_DTYPES, b.shape[0], "row of the weight")
        named["bias"] = bias
    check_memory("x", named, {"weight": b}, None)
    return b


def _addressable(x: Tensor, b: Quantized) -> Tensor:
    """The cast reads rows at any address. The kernels of a packed weight need them aligned."""
    if b.is_packed:
        return aligned_rows(x)
    return x if has_even_rows(x) else x.contiguous()


def linear_args(
    x: Tensor, b: Quantized, bias: Tensor | None, dtype: torch.dtype, options: Options | None
) -> abi.GemmArgs:
    n, k = b.shape
    args = contiguous_args(x.numel() // k, n, k, 1, (1, b.block[0]))
    args.b.batch_stride = args.b.scale_batch_stride = args.out.batch_stride = 0
    args.a = abi.Operand(x.data_ptr(), row_stride=k, dtype=abi.dtype_code(x.dtype))
    set_strides(args.a, x, row_stride=LEADING_AND_ROWS)
    args.b_format = describe_operand(args.b, b)
    args.out.dtype = abi.dtype_code(dtype)
    if bias is not None:
        args.bias, args.bias_dtype = bias.data_ptr(), abi.dtype_code(bias.dtype)
    args.options = pack_options(options)
    return args


@torch.no_grad()
def _compute(
    x: Tensor, b: Quantized, bias: Tensor | None, dtype: torch.dtype, uncast: bool
) -> Tensor:
    """The reference, in float64."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if not (x.numel() and b.data.numel()):
        y = x.new_zeros((len(rows), b.shape[0]), dtype=torch.float64)
    else:
        a = rows.double() if uncast else read("x", quantize(rows)).values(torch.float64)
        y = a @ b.values(torch.float64).T
    if bias is not None:
        y += bias
    return y.view(*x.shape[:-1], b.shape[0]).to(dtype)  # no view, so that callers may write to it


def _key(
    x: Tensor,
    held: Sequence[Tensor],
    layout: str | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Hashable:
    return "linear", x.numel(), held[0].numel(), len(held), layout, bias is None, dtype, options
