"""The types, shapes, devices and memory that an expert layer needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_bool
from octile._native import abi
from octile._native.memory import check_output
from octile.activation import Activation, check_activation
from octile.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from octile.formats import Quantized, Weight, read_input, read_weight
from octile.ops.gemm.operands import by_field, check_memory, for_messages
from octile.ops.gemm.uncast import check_takes_fp8, is_uncast
from octile.options import Options, check_options
from octile.scaled import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    PER_ROW,
    PER_TENSOR,
    Operand,
    check_shaped,
    check_tensor,
)

_X_BLOCKS = ((1, 128), PER_ROW, PER_TENSOR)
_ANY_FLOAT = (*FLOAT_DTYPES, torch.float64, *FP8_DTYPES)


class MoeCall(NamedTuple):
    """The arguments of `fused_moe`, as given."""

    x: Tensor | Operand
    gate_up: Weight
    down: Weight
    expert_ids: Tensor
    weights: Tensor
    activation: Activation | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_map: Tensor | None = None
    weights_on_input: bool = False
    out: Tensor | None = None
    options: Options | None = None
    accumulate: bool = False

    @property
    def x_data(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else next(iter(self.x))


class MoeSpec(NamedTuple):
    """What a checked layer computes."""

    tokens: int
    experts: int
    hidden: int
    inner: int
    top_k: int
    gate_up: Quantized
    down: Quantized
    activation: Activation
    out_dtype: torch.dtype
    is_uncast: bool


def check_call(call: MoeCall) -> MoeSpec:
    """Raises unless the arguments fit together, and `out` can be written safely."""
    x_dtype = check_x(call.x)
    gate_up, down = _read_experts("gate_up", call.gate_up), _read_experts("down", call.down)
    multiple = max(gate_up.layer_k_multiple, down.layer_k_multiple)
    activation = check_activation(call.activation)
    experts, hidden, inner = check_sizes(
        call.x_data, gate_up.shape, down.shape, multiple, activation
    )
    check_routing(call.x_data, call.expert_ids, call.weights, call.expert_map)
    biases = ("gate_up", call.gate_up_bias, gate_up.shape[1]), ("down", call.down_bias, hidden)
    for name, bias, rows in biases:
        if bias is not None:
            meaning = f"a value for each row of {name}"
            check_shaped(f"{name}_bias", bias, FLOAT_DTYPES, (experts, rows), meaning)
    check_bool("weights_on_input", call.weights_on_input)
    check_bool("accumulate", call.accumulate)
    if call.accumulate and call.out is None:
        raise ArgumentError(
            "accumulate=True adds into out, but out is None; pass the tensor to add to"
        )
    check_options(call.options, of_layer=True)
    uncast = _check_uncast(call, {"gate_up": gate_up, "down": down})
    if call.out is not None:
        check_shaped("out", call.out, FLOAT_DTYPES, call.x_data.shape, "that of x")
    *leading, top_k = call.expert_ids.shape
    out_dtype = x_dtype if call.out is None else call.out.dtype
    sizes = math.prod(leading), experts, hidden, inner, top_k
    spec = MoeSpec(*sizes, gate_up, down, activation, out_dtype, uncast)
    _check_memory(call, spec)
    return spec


def inputs(call: MoeCall, spec: MoeSpec) -> dict[str, Tensor]:
    """The tensors that are read, by their fields in the library's struct."""
    x_data, x_scale = (call.x, None) if isinstance(call.x, Tensor) else call.x
    fields = {
        "x.data": x_data,
        **by_field("gate_up", spec.gate_up),
        **by_field("down", spec.down),
        "expert_ids": call.expert_ids,
        "weights": call.weights,
        "x.scale": x_scale,
        "gate_up_bias": call.gate_up_bias,
        "down_bias": call.down_bias,
        "expert_map": call.expert_map,
    }
    return {field: tensor for field, tensor in fields.items() if tensor is not None}


def read_x(x: Weight) -> Quantized:
    """An input that is cast already."""
    return read_input("x", x, lambda block: block in _X_BLOCKS)


def same_layout(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors of one shape would alias exactly if they started at one address."""
    strides = zip(x.shape, x.stride(), y.stride(), strict=True)
    return x.dtype == y.dtype and all(size == 1 or one == other for size, one, other in strides)


def check_x(x: Tensor | Operand) -> torch.dtype:
    """Returns the type of the result."""
    if isinstance(x, (tuple, list, Quantized)):
        read_x(x)
        return torch.bfloat16
    if isinstance(x, Tensor) and x.dtype in FP8_DTYPES:
        raise ArgumentTypeError(f"x is {x.dtype}, so pass it with its scales, as (data, scale)")
    check_tensor("x", x, FLOAT_DTYPES)
    return x.dtype


def _check_uncast(call: MoeCall, weights: dict[str, Quantized]) -> bool:
    """Whether the reference multiplies uncast."""
    if not isinstance(call.x, Tensor):
        check_takes_fp8(weights, call.options, "x is cast", "pass x in bfloat16 or float16")
        return False
    for name, weight in weights.items():
        if weight.bits != 4:
            check_takes_fp8(weights, call.options, f"{name} is FP8", "give both weights 4 bits")
    return is_uncast(call.x.dtype, [*weights.values()], call.options)


def _read_experts(name: str, weight: Weight) -> Quantized:
    experts = read_weight(name, weight)
    check_stacked(name, experts.data)
    return experts


def check_stacked(name: str, data: Tensor) -> None:
    if data.dim() != 3:
        raise ArgumentError(
            f"{name} has shape {tuple(data.shape)}, but needs three dimensions: "
            "a matrix for each expert"
        )


def check_weight_shapes(
    gate_up: Sequence[int], down: Sequence[int], dims: int, activation: Activation | None
) -> None:
    """The weights have 3 `dims` in an expert layer, and 2 in a dense one."""
    parts = check_activation(activation).parts
    if len(down) != dims or tuple(gate_up) != (*down[:-2], parts * down[-1], down[-2]):
        first, rows = "[E, " if dims == 3 else "[", "2 * I" if parts == 2 else "I"
        raise ArgumentError(
            f"gate_up has shape {tuple(gate_up)} and down {tuple(down)}, but they must be "
            f"{first}{rows}, H] and {first}H, I] for an activation with gated={parts == 2}"
        )


def check_sizes(
    x: Tensor,
    gate_up: Sequence[int],
    down: Sequence[int],
    multiple: int,
    activation: Activation | None = None,
) -> tuple[int, int, int]:
    """E, H and I, from the shapes of the two weights' values."""
    experts, hidden, inner = down
    check_weight_shapes(gate_up, down, 3, activation)
    if x.shape[-1:] != (hidden,):
        raise ArgumentError(
            f"x has shape {tuple(x.shape)}, but must end in the experts' H = {hidden}"
        )
    for name, size in (("H", hidden), ("I", inner)):
        if size == 0 or size % multiple:
            raise ArgumentError(
                f"gate_up and down have {name} = {size}, which must be a positive multiple of "
                f"{multiple}; pad them with zeros before quantizing"
            )
    if experts > abi.MOST_EXPERTS:
        raise UnsupportedError(
            f"gate_up has {experts} experts, but a layer takes at most {abi.MOST_EXPERTS}; "
            "run them in parts, each with an expert_map, and add the results"
        )
    return experts, hidden, inner


def check_routing(
    x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None
) -> None:
    check_tensor("expert_ids", ids, INDEX_DTYPES)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise ArgumentError(
            f"expert_ids has shape {tuple(ids.shape)} and x {tuple(x.shape)}, but they must be "
            "[..., top_k] and [..., H] with the same tokens"
        )
    check_shaped("weights", weights, _ANY_FLOAT, ids.shape, "that of expert_ids")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
        if expert_map.dim() != 1 or expert_map.numel() == 0:
            raise ArgumentError(
                f"expert_map has shape {tuple(expert_map.shape)}, but must be a vector with an "
                "entry for each of the model's experts"
            )


def _check_memory(call: MoeCall, spec: MoeSpec) -> None:
    read = inputs(call, spec)
    x, out = read.pop("x.data"), call.out
    named = {"x": x} | for_messages(read)
    check_memory("x", named, {"gate_up": spec.gate_up, "down": spec.down}, out)
    if out is not None:
        if out.data_ptr() == x.data_ptr() and same_layout(out, x):
            del named["x"]
        check_output(out, named)
