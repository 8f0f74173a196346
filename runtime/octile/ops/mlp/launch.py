"""Runs a feed-forward layer as two dense GEMMs. The first one activates, where that is faster."""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile._native import cache
from octile._native.abi import Layout
from octile.activation import Activation
from octile.dispatch import kernels
from octile.formats import Quantized, Weight
from octile.ops.cast import launch as casts
from octile.ops.cast.api import quantize
from octile.ops.cast.spec import silu_mul_quantize
from octile.ops.gemm import launch as gemms
from octile.ops.gemm.linear import repeat_linear, run_linear
from octile.ops.gemm.operands import aligned_rows
from octile.ops.gemm.uncast import as_16_bits, check_packed
from octile.ops.mlp import activated
from octile.ops.mlp.call import MlpCall, as_one_expert
from octile.ops.moe import launch as experts
from octile.ops.moe.call import MoeSpec, check_call, read_x
from octile.options import Options
from octile.scaled import PER_ROW, ceil_div, round_up

_FP8_TILE = 128  # the tokens and the columns of I in the one FP8 tile that activates
_FEWEST_TILES, _BUSY_SHARE = 100, 0.9


class _Activating(enum.Enum):
    """Where the activation runs."""

    IN_A_CAST = enum.auto()
    IN_THE_FP8_GEMM = enum.auto()
    IN_THE_4_BIT_GEMM = enum.auto()


class _Dense(NamedTuple):
    """What two dense GEMMs need of a checked call."""

    activation: Activation
    dtype: torch.dtype
    activating: _Activating


def run(call: MlpCall) -> Tensor:
    key = _key(call)
    if (dense := cache.planned_calls.get(key)) is None:
        layer = as_one_expert(call)
        # Options that force a plan name the expert layer's kernels.
        is_forced = call.options and call.options.forces_a_plan()
        if not (layer.x_data.is_cuda and layer.x_data.numel()) or is_forced:
            return experts.run(layer)
        spec = check_call(layer)
        check_packed({"gate_up": spec.gate_up, "down": spec.down}, call.options)
        dense = _Dense(spec.activation, spec.out_dtype, _choose(call, spec))
        if key is not None:
            cache.remember(key, dense)
    return _run_dense(call, dense)


def _choose(call: MlpCall, spec: MoeSpec) -> _Activating:
    x, gate_up = call.x, spec.gate_up
    is_packed = gate_up.is_packed and spec.down.is_packed
    if is_packed and isinstance(x, Tensor) and (spec.is_uncast or x.element_size() == 2):
        return _Activating.IN_THE_4_BIT_GEMM
    if not isinstance(x, Tensor):
        a = read_x(x)
        if (a.data.dtype, a.scale.dtype, a.block) != (torch.float8_e4m3fn, torch.float32, (1, 128)):
            return _Activating.IN_A_CAST
    can_fuse = (
        gate_up.block in ((128, 128), PER_ROW)
        and gate_up.scale.dtype == torch.float32
        and spec.activation.gated
        and spec.inner % 64 == 0
        and not (call.options and call.options.batch_invariant)
    )
    return _Activating.IN_THE_FP8_GEMM if can_fuse and _fills_card(spec) else _Activating.IN_A_CAST


def _fills_card(spec: MoeSpec) -> bool:
    """The plain GEMM has tiles for every size, so it wins where these would leave SMs idle."""
    tiles = ceil_div(spec.tokens, _FP8_TILE) * ceil_div(spec.inner, _FP8_TILE)
    # A library that was built for some shapes may lack the instance.
    if tiles < _FEWEST_TILES or not any(each.name.endswith("_gated") for each in kernels()):
        return False
    sms = torch.cuda.get_device_properties(spec.down.data.device).multi_processor_count
    return spec.tokens * spec.inner >= _BUSY_SHARE * round_up(tiles, sms) * _FP8_TILE**2


def _key(call: MlpCall) -> Hashable:
    """All that the layer's checks depend on. Each launch checks its own strides and addresses."""
    x, gate_up, down, activation, *biases, options, inner_dtype = call
    try:
        tensors: list[Any] = [*((x,) if isinstance(x, Tensor) else x), *gate_up, *down, *biases]
        forms = [
            each if each is None else (each.shape, each.dtype, each.device) for each in tensors
        ]
        key: Any = "mlp", type(gate_up), type(down), activation, options, inner_dtype, *forms
        hash(key)
    except (AttributeError, RuntimeError, TypeError):
        return None  # the checks name the fault
    return key


def _run_dense(call: MlpCall, dense: _Dense) -> Tensor:
    x: Any = call.x
    hidden: Any
    weight, bias, options = call.gate_up, call.gate_up_bias, call.options
    bias = None if bias is None else bias.contiguous()
    if isinstance(x, Tensor):
        shape = x.shape
    else:
        data, scale = x
        x, shape = (aligned_rows(data), scale), data.shape
    if dense.activating is _Activating.IN_THE_4_BIT_GEMM:
        x, dtype = aligned_rows(as_16_bits(x, x.dtype)), call.inner_dtype or torch.bfloat16
        hidden = activated.on_4_bits(x, weight, bias, dense.activation, dtype, options)
    elif dense.activating is _Activating.IN_THE_FP8_GEMM:
        if isinstance(x, Tensor):
            x = quantize(x.reshape(-1, shape[-1]))
        x, bias = [each.flatten(0, -2) for each in x], None if bias is None else bias.float()
        hidden = tuple(activated.on_fp8(x, weight, bias, dense.activation, options))
    else:
        inner = _product(x, weight, bias, torch.bfloat16, options)
        rows = inner.view(-1, inner.shape[-1])
        hidden = tuple(casts.run(silu_mul_quantize, (rows,), None, (None, dense.activation)))
    bias = None if call.down_bias is None else call.down_bias.contiguous()
    return _product(hidden, call.down, bias, dense.dtype, options).view(shape)


def _product(
    x: Tensor | Weight,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    if not isinstance(x, Tensor):
        return gemms.run(Layout.DENSE, x, weight, bias, None, 0, None, None, dtype, False, options)
    held, layout = [*weight], type(weight).__name__ if isinstance(weight, Quantized) else None
    y = repeat_linear(x, held, layout, bias, dtype, options)
    return run_linear(x, held, layout, weight, bias, dtype, options) if y is None else y
