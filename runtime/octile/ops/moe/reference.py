"""The expert layer step by step, with the kernels' roundings. `options` change nothing here."""

import torch
from torch import Tensor

from octile.activation import Activation
from octile.formats import Weight
from octile.groups import Offsets
from octile.ops.cast.reference import quantize, silu_mul_quantize
from octile.ops.gemm.reference import grouped_gemm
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
    options: Options | None = None,
) -> Tensor:
    """See `octile.fused_moe`."""
    settings = activation, gate_up_bias, down_bias, expert_map, weights_on_input, out, options
    call = MoeCall(x, gate_up, down, expert_ids, weights, *settings)
    return compute(call, check_call(call))


@torch.no_grad()
def compute(call: MoeCall, spec: MoeSpec) -> Tensor:
    """The result of a checked layer."""
    x, out = call.x_data, call.out
    if out is None:
        out = x.new_empty(x.shape, dtype=spec.out_dtype)
    if 0 in (spec.tokens, spec.top_k, spec.experts):
        return out.zero_()
    ids = call.expert_ids.reshape(spec.tokens, spec.top_k)
    weights = call.weights.reshape(ids.shape).float()
    if (expert_map := call.expert_map) is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids * known].masked_fill(~known, -1)
    ends, tokens, rows = route(ids, RouteSpec(spec.experts, "offsets", 1, None))
    kept = rows >= 0

    def product(a: Operand, weight: Weight, bias: Tensor | None) -> Tensor:
        y = grouped_gemm(a, weight, Offsets(ends), out_dtype=torch.bfloat16).float()
        if bias is not None:
            y[rows[kept]] += bias[ids[kept]]
        return y

    cast = quantize(x.reshape(-1, spec.hidden)) if isinstance(call.x, Tensor) else call.x
    operand = read_x(cast)
    data, scale = operand.data.flatten(0, -2), operand.kernel_scale()[0].float().flatten(0, -2)
    data, scale = data.view(torch.uint8)[tokens].view(data.dtype).contiguous(), scale[tokens]
    if call.weights_on_input:
        most = torch.finfo(scale.dtype).max  # a block of zeros may have any finite scale
        scale[rows[kept]] = (scale[rows[kept]] * weights[kept][:, None]).clamp(-most, most)
        weights = torch.ones_like(weights)
    inner = product((data, scale), spec.gate_up, call.gate_up_bias)
    y = product(silu_mul_quantize(inner, activation=spec.activation), spec.down, call.down_bias)
    return out.copy_(combine(y, rows, weights).view(x.shape))
