"""A feed-forward layer's arguments. It is checked as an expert layer with one expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile.activation import Activation
from octile.errors import ArgumentError
from octile.formats import Quantized, Weight, read_weight
from octile.ops.moe.call import MoeCall, check_weight_shapes, check_x
from octile.options import Options
from octile.scaled import FLOAT_DTYPES, Operand, check_dtype, check_shaped


class MlpCall(NamedTuple):
    """The arguments of `fused_mlp`, as given."""

    x: Tensor | Operand
    gate_up: Weight
    down: Weight
    activation: Activation | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    options: Options | None
    inner_dtype: torch.dtype | None = None


def check_inner_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None:
        check_dtype("inner_dtype", dtype, (torch.bfloat16, torch.float16))


def as_one_expert(call: MlpCall) -> MoeCall:
    """Checks the shapes first, so that no error message speaks of a dimension of experts."""
    check_x(call.x)
    check_inner_dtype(call.inner_dtype)
    gate_up, down = read_weight("gate_up", call.gate_up), read_weight("down", call.down)
    check_weight_shapes(gate_up.shape, down.shape, 2, call.activation)
    biases = []
    for name, bias, weight in (
        ("gate_up", call.gate_up_bias, gate_up),
        ("down", call.down_bias, down),
    ):
        if bias is not None:
            meaning = f"a value for each row of {name}"
            check_shaped(f"{name}_bias", bias, FLOAT_DTYPES, weight.shape[:1], meaning)
        biases.append(None if bias is None else bias[None])
    x = call.x if isinstance(call.x, Tensor) else next(iter(call.x))
    if x.shape[-1:] != down.shape[:1]:
        raise ArgumentError(f"x has shape {tuple(x.shape)}, but must end in H = {down.shape[0]}")
    ids = x.new_zeros((*x.shape[:-1], 1), dtype=torch.int32)
    ones = torch.ones_like(ids, dtype=torch.float32)
    layer = MoeCall(call.x, _stacked(gate_up), _stacked(down), ids, ones, call.activation)
    return layer._replace(gate_up_bias=biases[0], down_bias=biases[1], options=call.options)


def _stacked(weight: Quantized) -> Quantized:
    return weight.with_scale_grid().map(lambda tensor: tensor[None])
