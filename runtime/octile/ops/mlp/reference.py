"""The feed-forward layer, with the expert layer's roundings."""

import torch
from torch import Tensor

from octile.activation import Activation
from octile.formats import Weight
from octile.ops.mlp.call import MlpCall, as_one_expert
from octile.ops.moe.call import check_call
from octile.ops.moe.reference import compute
from octile.options import Options
from octile.scaled import Operand


def fused_mlp(
    x: Tensor | Operand,
    gate_up: Weight,
    down: Weight,
    *,
    activation: Activation | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    inner_dtype: torch.dtype | None = None,
    options: Options | None = None,
) -> Tensor:
    """See `octile.fused_mlp`."""
    layer = as_one_expert(
        MlpCall(x, gate_up, down, activation, gate_up_bias, down_bias, options, inner_dtype)
    )
    return compute(layer, check_call(layer))
