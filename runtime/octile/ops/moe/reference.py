"""The expert layer step by step, with the kernels' roundings. `options` change nothing here."""

import torch
from torch import Tensor

from octile.activation import Activation
from octile.groups import Offsets
from octile.ops.cast.reference import quantize, silu_mul_quantize
from octile.ops.gemm.operands import with_row_scales
from octile.ops.gemm.reference import grouped_gemm
from octile.ops.moe.call import Layer, LayerSpec, check_layer
from octile.ops.route.launch import RouteSpec
from octile.ops.route.reference import combine, route
from octile.options import Options
from octile.scaled import Operand


def fused_moe(
    x: Tensor | Operand,
    gate_up: Operand,
    down: Operand,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """See `octile.fused_moe`."""
    settings = activation, gate_up_bias, down_bias, expert_map, weights_on_input, out, options
    layer = Layer(x, gate_up, down, expert_ids, weights, *settings)
    return compute(layer, check_layer(layer))


@torch.no_grad()
def compute(layer: Layer, spec: LayerSpec) -> Tensor:
    """The result of a checked layer."""
    x, out = layer.x_data, layer.out
    if out is None:
        out = x.new_empty(x.shape, dtype=spec.out_dtype)
    if 0 in (spec.tokens, spec.top_k, spec.experts):
        return out.zero_()
    ids = layer.expert_ids.reshape(spec.tokens, spec.top_k)
    weights = layer.weights.reshape(ids.shape).float()
    if (expert_map := layer.expert_map) is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids * known].masked_fill(~known, -1)
    ends, tokens, rows = route(ids, RouteSpec(spec.experts, "offsets", 1, None))
    kept = rows >= 0

    def product(a: Operand, weight: Operand, bias: Tensor | None) -> Tensor:
        y = grouped_gemm(a, weight, Offsets(ends), out_dtype=torch.bfloat16).float()
        if bias is not None:
            y[rows[kept]] += bias[ids[kept]]
        return y

    cast = quantize(x.reshape(-1, spec.hidden)) if isinstance(layer.x, Tensor) else layer.x
    data, scale = with_row_scales(cast, spec.x_block)
    data, scale = data.flatten(0, -2), scale.float().flatten(0, -2)
    data, scale = data.view(torch.uint8)[tokens].view(data.dtype).contiguous(), scale[tokens]
    if layer.weights_on_input:
        scale[rows[kept]] *= weights[kept][:, None]
        weights = torch.ones_like(weights)
    inner = product((data, scale), layer.gate_up, layer.gate_up_bias)
    y = product(silu_mul_quantize(inner, activation=spec.activation), layer.down, layer.down_bias)
    return out.copy_(combine(y, rows, weights).view(x.shape))
