"""Runs a feed-forward layer: as two dense GEMMs, or as an expert layer with one expert.

The expert layer activates in its first GEMM's epilogue, which spares writing and reading that
GEMM's result. It pays with a sort, and a sum that rewrites the output. That wins only for packed
4-bit weights, whose activation is otherwise several kernels, on many tokens, and where I >= H.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile._native import cache
from octile._native.abi import Layout
from octile.activation import Activation
from octile.formats import Quantized, Weight, read_weight
from octile.ops.cast import launch as casts
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.spec import silu_mul_quantize
from octile.ops.gemm import launch as gemms
from octile.ops.gemm.linear import repeat_linear, run_linear
from octile.ops.gemm.operands import aligned_rows
from octile.ops.gemm.uncast import check_packed
from octile.ops.mlp.call import MlpCall, as_one_expert
from octile.ops.moe import launch as experts
from octile.ops.moe.call import MoeCall, check_call
from octile.options import Options

FUSED_TOKENS = 1024  # from here on, the expert layer may run it


class _Dense(NamedTuple):
    """What two dense GEMMs need of a checked call."""

    activation: Activation
    dtype: torch.dtype
    casts_activation: bool


def run(call: MlpCall) -> Tensor:
    key = _key(call)
    if (dense := cache.planned_calls.get(key)) is None:
        layer = as_one_expert(call)
        if not layer.x_data.is_cuda or _runs_as_expert(layer):
            return experts.run(layer)
        spec = check_call(layer)
        check_packed({"gate_up": spec.gate_up, "down": spec.down}, call.options)
        is_packed = spec.gate_up.is_packed and spec.down.is_packed and isinstance(call.x, Tensor)
        dense = _Dense(spec.activation, spec.out_dtype, not (spec.is_uncast or is_packed))
        if key is not None:
            cache.remember(key, dense)
    return _run_dense(call, dense)


def _runs_as_expert(layer: MoeCall) -> bool:
    """Options that force a plan name the expert layer's kernels. The two paths round differently,
    so `batch_invariant` always takes the dense one."""
    tokens, options = layer.expert_ids.numel(), layer.options
    if tokens == 0 or (options and options.forces_a_plan()):
        return True
    gate_up, down = read_weight("gate_up", layer.gate_up), read_weight("down", layer.down)
    if not (gate_up.is_packed and down.is_packed) or (options and options.batch_invariant):
        return False
    hidden, inner = down.shape[-2:]
    return tokens >= FUSED_TOKENS and inner >= hidden


def _key(call: MlpCall) -> Hashable:
    """All that the layer's checks depend on. Each launch checks its own strides and addresses."""
    x, gate_up, down, activation, *biases, options = call
    try:
        tensors: list[Any] = [*((x,) if isinstance(x, Tensor) else x), *gate_up, *down, *biases]
        forms = [
            each if each is None else (each.shape, each.dtype, each.device) for each in tensors
        ]
        key: Any = "mlp", type(gate_up), type(down), activation, options, *forms
        hash(key)
    except (AttributeError, RuntimeError, TypeError):
        return None  # the checks name the fault
    return key


def _run_dense(call: MlpCall, dense: _Dense) -> Tensor:
    x, options = call.x, call.options
    if not isinstance(x, Tensor):
        data, scale = x
        x = aligned_rows(data), scale
    inner = _product(x, call.gate_up, call.gate_up_bias, torch.bfloat16, options)
    rows = inner.view(-1, inner.shape[-1])
    hidden: Any
    if dense.casts_activation:
        hidden = tuple(casts.run(silu_mul_quantize, (rows,), None, (None, dense.activation)))
    else:
        hidden = activate(dense.activation, *rows.chunk(dense.activation.parts, 1))
    y = _product(hidden, call.down, call.down_bias, dense.dtype, options)
    return y.view(*inner.shape[:-1], -1)


def _product(
    x: Tensor | Weight,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    if not isinstance(x, Tensor):
        return gemms.run(Layout.DENSE, x, weight, bias, None, 0, None, None, dtype, False, options)
    held, layout = [*weight], type(weight).__name__ if isinstance(weight, Quantized) else None
    y = repeat_linear(x, held, layout, bias, dtype, options)
    return run_linear(x, held, layout, weight, bias, dtype, options) if y is None else y
