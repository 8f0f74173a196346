"""The cast of an input and its product with a frozen weight, as one call of the library."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.formats import Weight
from octile.ops.gemm.call import Call, check_call
from octile.ops.gemm.launch import gemm_args
from octile.ops.gemm.operands import LEADING_AND_ROWS, by_field, has_even_rows, set_strides
from octile.options import Options
from octile.scaled import scale_shape

# The cast just before the GEMM waits for all earlier work, and does not write the weight.
OPTIONS = Options(constant_b=True)
_plan = functools.partial(abi.ask, "octile_linear_plan", answer=abi.Plan)


def repeat_linear(
    x: Tensor, held: Sequence[Tensor], bias: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """The result, if a call on tensors laid out like these has been launched before.

    `held` is the weight's tensors as the caller holds them, in their own types or as bytes.
    """
    results = repeat(
        _key(x, held[0], bias, dtype), (x, *held) if bias is None else (x, *held, bias)
    )
    return results[0] if results else None


def launch_linear(
    x: Tensor, held: Sequence[Tensor], b: Weight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """For a checked `x [..., K]` with elements. `b` is a view of `held` in its real types."""
    if not has_even_rows(x):
        x = x.contiguous()
    if (y := repeat_linear(x, held, bias, dtype)) is not None:
        return y
    # The checks see a placeholder for x's cast. The real one will be in the workspace.
    shape = (x.numel() // x.shape[-1], x.shape[-1])
    data = x.new_empty(shape, dtype=torch.float8_e4m3fn)
    a = data, x.new_empty(scale_shape(shape, (1, 128)), dtype=torch.float32)
    call = Call(abi.Layout.DENSE, a, b, bias, out_dtype=dtype, options=OPTIONS)
    spec = check_call(call)
    out = x.new_empty((*x.shape[:-1], spec.out_shape[-1]), dtype=dtype)
    args = gemm_args(call, spec, out.view(spec.out_shape))
    assert args is not None
    args.a = abi.Operand(x.data_ptr(), row_stride=shape[1], dtype=abi.dtype_code(x.dtype))
    set_strides(args.a, x, row_stride=LEADING_AND_ROWS)
    inputs = {"a.data": x} | dict(zip(by_field("b", spec.b), held, strict=True))
    inputs |= {} if bias is None else {"bias": bias}
    return Launch(
        abi.library().octile_linear,
        args,
        inputs,
        {"out.data": out},
        allocates=True,
        workspace_bytes=lambda stream: _plan(abi.on_stream(args, stream))["workspace_bytes"],
    ).first(_key(x, held[0], bias, dtype))[0]


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Hashable:
    return "linear", x.numel(), weight.numel(), bias is None, dtype
