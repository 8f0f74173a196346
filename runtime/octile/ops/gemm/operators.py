"""The GEMM of every layout as two operators: `gemm` returns its result and `gemm_out` writes it."""

import functools
from typing import Any

import torch
from torch import Tensor

from octile._native.abi import Layout
from octile.formats import Weight
from octile.ops.gemm.launch import run
from octile.ops.options import OPTION_COUNT, OPTIONS, flat_options, options_from
from octile.ops.registry import WEIGHT_REST, as_pair, define, define_out, flatten, unflatten
from octile.options import Options
from octile.scaled import Operand

_ARGUMENTS = (
    "str layout, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, Tensor? groups, "
    "int alignment, SymInt? expected_m, ScalarType? out_dtype, bool accumulate, "
    f"{OPTIONS}, {WEIGHT_REST.format('b')}"
)


def record(
    layout: Layout,
    a: Operand,
    b: Weight,
    bias: Tensor | None,
    groups: Tensor | None,
    alignment: int,
    expected_m: int | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
    options: Options | None,
) -> Tensor:
    """Records `run` in the graph."""
    b_data, b_scale, b_format, b_rest = flatten("b", b)
    arguments = (
        layout.name,
        *as_pair("a", a),
        *(b_data, b_scale, bias, groups, alignment, expected_m, out_dtype, accumulate),
        *flat_options(options),
        *((b_format, b_rest) if b_format else ()),
    )
    if out is None:
        result: Tensor = torch.ops.octile.gemm(*arguments)
        return result
    torch.ops.octile.gemm_out(out, *arguments)
    return out


def _kernel(out: Tensor | None, layout: str, *arguments: Any) -> Tensor:
    a, a_scale, b, b_scale, bias, groups, alignment, expected_m, *rest = arguments
    out_dtype, accumulate, *rest = rest
    options, weight = (
        options_from(*rest[:OPTION_COUNT]),
        unflatten(b, b_scale, *rest[OPTION_COUNT:]),
    )
    settings = (alignment, expected_m, out, out_dtype, accumulate, options)
    return run(Layout[layout], (a, a_scale), weight, bias, groups, *settings)


def _fake(layout: str, a: Tensor, *arguments: Any) -> Tensor:
    _, b, _, _, groups, _, _, out_dtype, *_ = arguments
    shape = (*a.shape[:-1], b.shape[-2])
    if Layout[layout] == Layout.K_GROUPED:
        shape = (groups.numel(), *shape)
    return a.new_empty(shape, dtype=out_dtype or torch.bfloat16)


define(f"gemm({_ARGUMENTS}) -> Tensor", functools.partial(_kernel, None), _fake)
define_out(f"gemm_out(Tensor(a!) out, {_ARGUMENTS}) -> ()", _kernel)
