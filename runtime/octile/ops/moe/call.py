"""The types, shapes, devices and memory that an expert layer needs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_bool
from octile._native import abi
from octile._native.memory import check_output
from octile.activation import Activation, check_activation
from octile.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from octile.ops.gemm.memory import check_data
from octile.ops.gemm.operands import WEIGHT_BLOCKS, as_input, as_weight
from octile.options import Options, check_options
from octile.scaled import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    MX_BLOCKS,
    PER_ROW,
    PER_TENSOR,
    Block,
    Operand,
    check_devices,
    check_tensor,
    infer_block,
    value_shape,
)

X_BLOCKS = ((1, 128), PER_ROW, PER_TENSOR)
_ANY_FLOAT = (*FLOAT_DTYPES, torch.float64, *FP8_DTYPES)


class Layer(NamedTuple):
    """The arguments of `fused_moe`, as given."""

    x: Tensor | Operand
    gate_up: Operand
    down: Operand
    expert_ids: Tensor
    weights: Tensor
    activation: Activation | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_map: Tensor | None = None
    weights_on_input: bool = False
    out: Tensor | None = None
    options: Options | None = None

    @property
    def x_data(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else self.x[0]

    def inputs(self) -> dict[str, Tensor]:
        """The tensors that are read, by the names that messages give them."""
        named = {
            "x": self.x_data,
            "gate_up's data": self.gate_up[0],
            "gate_up's scale": self.gate_up[1],
            "down's data": self.down[0],
            "down's scale": self.down[1],
            "expert_ids": self.expert_ids,
            "weights": self.weights,
            "x's scale": None if isinstance(self.x, Tensor) else self.x[1],
            "gate_up_bias": self.gate_up_bias,
            "down_bias": self.down_bias,
            "expert_map": self.expert_map,
        }
        return {name: tensor for name, tensor in named.items() if tensor is not None}


class LayerSpec(NamedTuple):
    """What a checked layer computes."""

    tokens: int
    experts: int
    hidden: int
    inner: int
    top_k: int
    x_block: Block  # of its cast, which the layer makes unless it is given
    blocks: tuple[Block, Block]  # of gate_up and of down
    activation: Activation
    out_dtype: torch.dtype


def check_layer(layer: Layer) -> LayerSpec:
    """Raises unless the arguments fit together, and `out` can be written safely."""
    x_dtype, x_block = _check_x(layer.x)
    blocks = _check_weight("gate_up", layer.gate_up), _check_weight("down", layer.down)
    multiple = 32 if blocks[0] in MX_BLOCKS or blocks[1] in MX_BLOCKS else 16
    experts, hidden, inner = check_sizes(layer.x_data, layer.gate_up[0], layer.down[0], multiple)
    check_routing(layer.x_data, layer.expert_ids, layer.weights, layer.expert_map)
    _check_bias("gate_up_bias", layer.gate_up_bias, (experts, 2 * inner))
    _check_bias("down_bias", layer.down_bias, (experts, hidden))
    activation = check_activation(layer.activation)
    check_bool("weights_on_input", layer.weights_on_input)
    check_options(layer.options, of_layer=True)
    if layer.out is not None:
        check_tensor("out", layer.out, FLOAT_DTYPES)
        _check_shape("out", layer.out, tuple(layer.x_data.shape), "that of x")
    _check_memory(layer)
    *leading, top_k = layer.expert_ids.shape
    out_dtype = x_dtype if layer.out is None else layer.out.dtype
    sizes = math.prod(leading), experts, hidden, inner, top_k
    return LayerSpec(*sizes, x_block, blocks, activation, out_dtype)


def same_layout(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors of one shape are the same elements if they start at one address."""
    strides = zip(x.shape, x.stride(), y.stride(), strict=True)
    return x.dtype == y.dtype and all(size == 1 or one == other for size, one, other in strides)


def _check_x(x: Tensor | Operand) -> tuple[torch.dtype, Block]:
    """Returns the type of the result, and the block of the input's cast."""
    if isinstance(x, (tuple, list)):
        return torch.bfloat16, infer_block("x", as_input("x", x), X_BLOCKS)
    if isinstance(x, Tensor) and x.dtype in FP8_DTYPES:
        raise ArgumentTypeError(f"x is {x.dtype}, so pass it with its scales, as (data, scale)")
    check_tensor("x", x, FLOAT_DTYPES)
    return x.dtype, (1, 128)


def _check_weight(name: str, weight: Operand) -> Block:
    scaled = as_weight(name, weight)
    if scaled.data.dim() != 3:
        raise ArgumentError(
            f"{name} has shape {tuple(scaled.data.shape)}, but needs three dimensions: "
            "a matrix for each expert"
        )
    return infer_block(name, scaled, WEIGHT_BLOCKS)


def check_sizes(x: Tensor, gate_up: Tensor, down: Tensor, multiple: int) -> tuple[int, int, int]:
    experts, hidden, inner = value_shape(down)
    if value_shape(gate_up) != (experts, 2 * inner, hidden):
        raise ArgumentError(
            f"gate_up has shape {value_shape(gate_up)} and down {value_shape(down)}, "
            "but they must be [E, 2 * I, H] and [E, H, I]"
        )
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
    check_tensor("weights", weights, _ANY_FLOAT)
    _check_shape("weights", weights, tuple(ids.shape), "that of expert_ids")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
        if expert_map.dim() != 1 or expert_map.numel() == 0:
            raise ArgumentError(
                f"expert_map has shape {tuple(expert_map.shape)}, but must be a vector with an "
                "entry for each of the model's experts"
            )


def _check_bias(name: str, bias: Tensor | None, shape: tuple[int, int]) -> None:
    if bias is not None:
        check_tensor(name, bias, FLOAT_DTYPES)
        _check_shape(name, bias, shape, f"a value for each row of {name.removesuffix('_bias')}")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(tensor.shape) != shape:
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}, but must have shape {shape}: {meaning}"
        )


def _check_memory(layer: Layer) -> None:
    x, out, inputs = layer.x_data, layer.out, layer.inputs()
    check_devices("x", {**inputs, "out": out})
    if x.device.type not in ("cuda", "cpu"):
        raise ArgumentError(f"x is on {x.device}; move the tensors to a CUDA device or the CPU")
    check_data("gate_up", layer.gate_up[0])
    check_data("down", layer.down[0])
    if out is not None:
        if out.data_ptr() == x.data_ptr() and same_layout(out, x):
            del inputs["x"]
        check_output(out, inputs)
