"""Operators that run an RMS norm together with the layer after it.

Each adds `x` to `residual` in place, if there is one, and normalizes the sum. They are whole
operators so that the compiler puts nothing between their dependent launches.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

import octile
from octile.nn._operands import typed
from octile.ops import registry
from octile.ops.mlp.api import WEIGHTS_AND_SETTINGS

_NORM = "Tensor x, Tensor(a!)? residual, Tensor norm_weight, float eps"


def _norm_linear(x: Tensor, residual: Any, norm_weight: Tensor, eps: float, *rest: Any) -> Tensor:
    weight, layout, bias, dtype, *options = rest
    cast = octile.rms_norm_quantize(x, norm_weight, eps, residual=residual)
    b = typed(weight, layout)
    return octile.gemm(cast, b, bias=bias, out_dtype=dtype, options=_after_a_cast(*options))


@functools.cache
def _after_a_cast(*flat: Any) -> octile.Options:
    """The GEMM may read its weight while the norm still runs."""
    return dataclasses.replace(octile.Options(*flat), constant_b=True)


def _norm_mlp(x: Tensor, residual: Any, norm_weight: Tensor, eps: float, *rest: Any) -> Tensor:
    cast = octile.rms_norm_quantize(x, norm_weight, eps, residual=residual)
    y: Tensor = torch.ops.octile.fused_mlp(*cast, *rest)
    return y


# After the norm's arguments come those of `frozen_linear`, or of `fused_mlp`.
registry.define(
    f"norm_linear({_NORM}, Tensor[] weight, str? layout, Tensor? bias, ScalarType dtype, "
    f"{registry.ALL_OPTIONS}) -> Tensor",
    _norm_linear,
    lambda x, *rest: x.new_empty((x.shape[0], rest[3][0].shape[0]), dtype=rest[6]),
)
registry.define(
    f"norm_mlp({_NORM}, {WEIGHTS_AND_SETTINGS}) -> Tensor",
    _norm_mlp,
    lambda x, *rest: x.new_empty(x.shape),
)
