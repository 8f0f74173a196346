"""Operators that run an RMS norm together with the layer after it.

Each adds `x` to `residual` in place, if there is one, and normalizes the sum. They are whole
operators so that the compiler puts nothing between their dependent launches.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.utils.torch_utils import direct_register_custom_op

import octile
import octile.nn  # defines the layers' operators
from octile.nn._operands import typed
from octile.vllm._router import Choice

_LIBRARY = torch.library.Library("octile", "FRAGMENT")
_FP8 = torch.float8_e4m3fn  # such a weight always takes a cast input, and a 4-bit one needs none
_NORM = "Tensor x, Tensor(a!)? residual, Tensor norm_weight, float eps"


def _normalize(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Unlike the compiler's kernel, this lets the next GEMM load its weight meanwhile."""
    no_router = weight.new_empty(0, len(weight))
    return octile.rms_norm_select_experts(x, weight, no_router, 0, eps=eps, residual=residual)[0]


def _norm_linear(x: Tensor, residual: Any, norm_weight: Tensor, eps: float, *rest: Any) -> Tensor:
    weight, layout, bias, dtype, *options = rest
    if weight[0].dtype != _FP8:
        normed = _normalize(x, residual, norm_weight, eps)
        y: Tensor = torch.ops.octile.frozen_linear(normed, *rest)
        return y
    cast = octile.rms_norm_quantize(x, norm_weight, eps, residual=residual)
    b = typed(weight, layout)
    return octile.gemm(cast, b, bias=bias, out_dtype=dtype, options=_after_a_cast(*options))


@functools.cache
def _after_a_cast(*flat: Any) -> octile.Options:
    """The GEMM may read its weight while the norm still runs."""
    return dataclasses.replace(octile.Options(*flat), constant_b=True)


def _norm_mlp(
    x: Tensor, residual: Any, norm_weight: Tensor, eps: float, *rest: Any, **named: Any
) -> Tensor:
    inputs: Any
    if rest[0].dtype == _FP8:
        inputs = octile.rms_norm_quantize(x, norm_weight, eps, residual=residual)
    else:
        inputs = _normalize(x, residual, norm_weight, eps), None
    y: Tensor = torch.ops.octile.fused_mlp(*inputs, *rest, **named)
    return y


def _norm_experts(
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor,
    eps: float,
    gate: Tensor | None,
    gate_bias: Tensor | None,
    has_shared: bool,
    input_ids: Tensor | None,
    layer_name: moe_runner._layer_name_type,
) -> tuple[Tensor, Tensor]:
    """The shared experts' result, which is empty unless it is wanted apart, and the rest."""
    runner = moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(layer_name))
    selection = runner.selection(len(x), has_shared, gate, gate_bias)
    normed, *choice = octile.rms_norm_select_experts(
        x, norm_weight, eps=eps, residual=residual, **selection
    )
    y = runner._forward_impl(normed, Choice(*choice), normed if has_shared else None, input_ids)
    return y if has_shared else (x.new_empty(0), y)


direct_register_custom_op(  # it writes the schema's type for vLLM's name of a layer
    "norm_experts",
    _norm_experts,
    ["residual"],
    lambda x, *rest: (x.new_empty(x.shape if rest[5] else 0), x.new_empty(x.shape)),
    _LIBRARY,
    "CompositeExplicitAutograd",
)


def _define(name: str, layer: Any, inputs: str, kernel: Any, fake: Any) -> None:
    """An operator with the schema of `layer`, but the norm's arguments in place of its inputs."""
    _, rest = str(layer.default._schema).split(f"({inputs}, ")
    _LIBRARY.define(f"{name}({_NORM}, {rest}", tags=layer.default.tags)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octile::{name}", fake, lib=_LIBRARY)


_define(
    "norm_linear",
    torch.ops.octile.frozen_linear,
    "Tensor x",
    _norm_linear,
    lambda x, *rest: x.new_empty((x.shape[0], rest[3][0].shape[0]), dtype=rest[6]),
)
_define(
    "norm_mlp",
    torch.ops.octile.fused_mlp,
    "Tensor x, Tensor? x_scale",
    _norm_mlp,
    lambda x, *rest, **named: x.new_empty(x.shape),
)
