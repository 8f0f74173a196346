"""The expert layer step by step, with the kernels' roundings. Of `options`, `cast_input` counts."""

import itertools
from operator import itemgetter

import torch
from torch import Tensor

from octile.activation import Activation
from octile.formats import Quantized, Weight
from octile.groups import Offsets
from octile.ops.cast.activation_reference import activate
from octile.ops.cast.reference import quantize, silu_mul_quantize
from octile.ops.gemm.reference import grouped_gemm
from octile.ops.gemm.uncast import as_16_bits
from octile.ops.moe.call import MoeCall, MoeSpec, check_call, read_x
from octile.ops.route.reference import RouteSpec, combine, route
from octile.options import Options
from octile.scaled import Operand


def fused_moe(
    x: Tensor | Operand,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
    accumulate: bool = False,
    options: Options | None = None,
) -> Tensor:
    """See `octile.fused_moe`."""
    settings = activation, gate_up_bias, down_bias, expert_map, weights_on_input, out, options
    call = MoeCall(x, gate_up, down, expert_ids, weights, *settings, accumulate)
    return compute(call, check_call(call))


@torch.no_grad()
def compute(call: MoeCall, spec: MoeSpec) -> Tensor:
    """The result of a checked layer."""
    x, out = call.x_data, call.out
    if out is None:
        out = x.new_empty(x.shape, dtype=spec.out_dtype)
    if 0 in (spec.tokens, spec.top_k, spec.experts):
        return out if call.accumulate else out.zero_()
    ids = local_ids(call.expert_ids.reshape(spec.tokens, spec.top_k), call.expert_map)
    weights = call.weights.reshape(ids.shape).float()
    ends, tokens, rows = route(ids, RouteSpec(spec.experts, "offsets", 1, None))
    kept = rows >= 0
    factors = weights.new_ones(len(tokens), 1)  # of each sorted row's input
    if call.weights_on_input:
        factors[rows[kept], 0], weights = weights[kept], torch.ones_like(weights)

    def product(a: Tensor | Operand, weight: Quantized, bias: Tensor | None) -> Tensor:
        if isinstance(a, Tensor):
            y = _uncast_product(a, weight, ends).float()
        else:
            y = grouped_gemm(a, weight, Offsets(ends), out_dtype=torch.bfloat16).float()
        if bias is not None:
            y[rows[kept]] += bias[ids[kept]]
        return y

    hidden: Tensor | Operand
    if spec.is_uncast:
        sorted_x = as_16_bits(x, x.dtype).reshape(-1, spec.hidden)[tokens].double() * factors
        inner = product(sorted_x, spec.gate_up, call.gate_up_bias)
        hidden = activate(spec.activation, *inner.chunk(spec.activation.parts, 1)).bfloat16()
    else:
        cast = quantize(x.reshape(-1, spec.hidden)) if isinstance(call.x, Tensor) else call.x
        inner = product(
            _sorted_cast(read_x(cast), tokens, factors), spec.gate_up, call.gate_up_bias
        )
        hidden = silu_mul_quantize(inner, activation=spec.activation)
    y = product(hidden, spec.down, call.down_bias)
    total = combine(y, rows, weights).view(x.shape)
    return out.copy_(total + out if call.accumulate else total)


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Each choice's index in the weights. It is out of range if the choice is dropped."""
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < expert_map.shape[0])
    return expert_map[ids * known].masked_fill(~known, -1)


def _sorted_cast(x: Quantized, tokens: Tensor, factors: Tensor) -> Operand:
    data, scale = x.data.flatten(0, -2), x.kernel_scale()[0].float().flatten(0, -2)
    most = torch.finfo(scale.dtype).max  # a block of zeros may have any finite scale
    scale = scale[tokens]
    scale = torch.where(factors == 1, scale, (scale * factors).clamp(-most, most))
    return data.view(torch.uint8)[tokens].view(data.dtype).contiguous(), scale


def _uncast_product(a: Tensor, experts: Quantized, ends: Tensor) -> Tensor:
    """Each expert's rows of `a` times its weight, in float64 and then rounded."""
    y = a.new_zeros((len(a), experts.shape[-2]), dtype=torch.bfloat16)
    experts = experts.with_scale_grid()
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if end > start:
            weight = experts.map(itemgetter(expert)).values(torch.float64)
            y[start:end] = a[start:end].double() @ weight.T
    return y
