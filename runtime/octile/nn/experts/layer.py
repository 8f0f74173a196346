"""An expert layer that holds its weights in FP8 or FP4."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octile._checks import check_bool, check_int
from octile.activation import Activation, check_activation
from octile.errors import ArgumentError, OctileError
from octile.formats import Packed
from octile.nn._checkpoint import as_operand, block_of, faults_of_shards, spell
from octile.nn._formats import format_named
from octile.nn._held import Layout, Residue, give_back, hold
from octile.nn._module import QuantizedModule, frozen, moved
from octile.nn.experts._product import frozen_experts
from octile.nn.linear._product import features_of
from octile.ops.moe.call import check_sizes
from octile.ops.tracing import check_local, is_distributed
from octile.scaled import FLOAT_DTYPES, FP4, Operand, check_dtype, check_tensor, value_shape

_PROJECTIONS = ("gate_up_proj", "down_proj")
_HELD = (
    *(f"{name}{part}" for name in _PROJECTIONS for part in ("", "_scale_inv")),
    *(f"{name}_bias" for name in _PROJECTIONS),
)


class Experts(QuantizedModule):
    """A mixture-of-experts layer with frozen, quantized weights, over `octile.fused_moe`.

    A new layer's weights are zero: load a state into it, or use `from_weights`. It takes on the
    state's formats, and `state_dict` gives back what it loaded. Gradients reach the input and the
    routing weights. Its tensors and its call are named as transformers names those of its experts.

    Args:
        format: "block" (128x128), "per_row", "per_tensor", "mxfp8" or "mxfp4".

    Attributes:
        gate_up_proj, down_proj: `[E, 2 * I, H]`, the gate's rows first, and `[E, H, I]`.
        gate_up_proj_scale_inv, down_proj_scale_inv: Despite their names, they multiply.
        gate_up_proj_bias, down_proj_bias: `[E, 2 * I]` and `[E, H]` in `dtype`, or None.
    """

    _version = 1  # of the state's layout; PyTorch writes it into every state_dict
    _quantized_names = (
        *_HELD[:4],
        *(f"{name}_{part}" for name in _PROJECTIONS for part in Residue._fields),
    )

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        format: str = "block",
    ) -> None:
        chosen = format_named(format)
        check_int("num_experts", num_experts, 1)
        for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
            check_int(name, size, 1)
            if size % chosen.k_multiple:
                raise ArgumentError(
                    f"{name} is {size}, but must be a multiple of {chosen.k_multiple}; "
                    "pad the weights with zeros"
                )
        check_bool("bias", bias)
        if dtype is not None:
            check_dtype("dtype", dtype, FLOAT_DTYPES)
        super().__init__()
        self.num_experts, self.activation = num_experts, check_activation(activation)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self._layouts: dict[str, Layout] = {}
        for name in _PROJECTIONS:
            shape = self._size(name)
            weight, scale = chosen.zeros(shape, device).values()
            self._take_on(name, (weight, scale), (weight, scale, None), assign=True)
            zeros = frozen(torch.zeros(shape[:2], dtype=dtype, device=device)) if bias else None
            self.register_parameter(f"{name}_bias", zeros)

    @classmethod
    def from_weights(
        cls,
        gate_up: Tensor | Operand,
        down: Tensor | Operand,
        *,
        activation: Activation | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        format: str = "block",
    ) -> Experts:
        """A layer on the weights' device. Tensors are quantized in `format`, and pairs are kept."""
        pairs = [_quantized(*each, format) for each in (("gate_up", gate_up), ("down", down))]
        operands = [as_operand(*pair).data for pair in pairs]
        hidden = torch.empty(operands[1].shape[1], device="meta")
        sizes = check_sizes(hidden, value_shape(operands[0]), value_shape(operands[1]), 16)
        layer = cls(*sizes, device="meta", activation=activation)
        state = dict(zip(_HELD, (*pairs[0], *pairs[1]), strict=False))
        for name, bias in zip(_HELD[4:], (gate_up_bias, down_bias), strict=True):
            if bias is not None:
                check_tensor(name.replace("_proj", ""), bias, FLOAT_DTYPES)
                state[name] = bias.detach().contiguous()
                setattr(layer, name, frozen(torch.empty_like(bias, device="meta")))
        if faults := layer._faults(state):
            raise ArgumentError("; ".join(fault.replace("_proj", "") for fault in faults))
        layer.load_state_dict(state, assign=True)
        return layer

    def quantized_weights(self) -> tuple[Packed, Packed]:
        """gate_up and down as the layer multiplies them, for `fused_moe` or `dequantize`."""
        gate_up, down = (Packed(*as_operand(*self._pair(name))) for name in _PROJECTIONS)
        return gate_up, down

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For `[..., H]`, and the `[..., top_k]` choices and their weights."""
        own = self._parameters  # each attribute would cost a microsecond
        held: Any = tuple([own[name] if name in own else getattr(self, name) for name in _HELD])
        if is_distributed(held[0]):
            check_local("gate_up_proj", held[0])
        return frozen_experts(hidden_states, top_k_index, top_k_weights, held, self.activation)

    def extra_repr(self) -> str:
        element = "e4m3" if self.down_proj.dtype == torch.float8_e4m3fn else "e2m1"
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, weight={element}"
        )

    def _size(self, name: str) -> tuple[int, int, int]:
        experts, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        return (experts, hidden, inner) if name == "down_proj" else (experts, 2 * inner, hidden)

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return getattr(self, name), getattr(self, f"{name}_scale_inv")

    def _published(self, name: str) -> tuple[Tensor, Tensor]:
        parts = [self._buffers.get(f"{name}_{part}") for part in Residue._fields]
        residue = None if parts[0] is None else Residue._make(parts)
        weight, scale = self._pair(name)
        return give_back(weight.detach(), scale.detach(), residue, self._layouts[name])

    def _take_on(
        self,
        name: str,
        published: Operand,
        held: tuple[Tensor, Tensor, Residue | None],
        assign: bool,
    ) -> None:
        """Notes how a weight and its scale are stored, and holds them."""
        names, (weight, scale), (*tensors, residue) = (name, f"{name}_scale_inv"), published, held
        self._layouts[name] = Layout(*names, weight.dtype, scale.dtype, tuple(scale.shape))
        for own_name, tensor in zip(names, tensors, strict=True):
            own = self._parameters.get(own_name)
            assert isinstance(tensor, Tensor)
            if assign or own is None or (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
                self._parameters[own_name] = frozen(tensor if assign else tensor.clone())
            else:  # it keeps its address, which a CUDA graph may hold
                own.detach().copy_(tensor)
        for index, part in enumerate(Residue._fields):
            self._buffers.pop(f"{name}_{part}", None)
            if residue:
                self.register_buffer(f"{name}_{part}", residue[index], persistent=False)

    def _faults(self, state: Mapping[str, Tensor]) -> list[str]:
        """Why these of its tensors can't be loaded. Each message starts with a tensor's name."""
        found = []
        for name in _PROJECTIONS:
            size, bias = self._size(name), state.get(f"{name}_bias")
            if bias is not None and (bias.dtype not in FLOAT_DTYPES or bias.shape != size[:2]):
                found.append(f"{name}_bias is {spell(bias)}, but must be {size[:2]} floats")
            weight, scale = state.get(name), state.get(f"{name}_scale_inv")
            if (weight is None) != (scale is None):
                found.append(f"{name} and its scales must come together; load them in one state")
            elif weight is not None and scale is not None:
                found += filter(None, [_fault(name, weight, scale, size)])
        return found

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in () if keep_vars or is_distributed(self.down_proj) else _PROJECTIONS:
            state[prefix + name], state[f"{prefix}{name}_scale_inv"] = self._published(name)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Loads nothing if any tensor is unfit. PyTorch would cast any weight, unscaled."""
        given = {
            name: state[prefix + name].detach()
            for name in _HELD
            if isinstance(state.get(prefix + name), Tensor)
        }
        is_sharded = is_distributed(self.down_proj)
        faults = faults_of_shards(given, self._parameters) if is_sharded else self._faults(given)
        if (version := metadata.get("version", 1)) > self._version:
            faults = [f"gate_up_proj has layout version {version}; upgrade Octile to load it"]
        if faults:
            error_messages = rest[-1]
            error_messages.extend(prefix + fault for fault in faults)
            return
        assign = metadata.get("assign_to_params_buffers", False)
        for name in () if is_sharded else given.keys() & _PROJECTIONS:
            weight, scale = given[name], given[f"{name}_scale_inv"]
            if not assign:
                weight, scale = (
                    moved(each, self._pair(name)[0].device) for each in (weight, scale)
                )
            self._take_on(name, (weight, scale), hold(weight, scale), assign)
            state[prefix + name], state[f"{prefix}{name}_scale_inv"] = self._pair(name)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _quantized(name: str, weight: Tensor | Operand, format: str) -> Operand:
    is_pair = isinstance(weight, (tuple, list)) and len(weight) == 2
    if not (is_pair and all(isinstance(each, Tensor) for each in weight)):
        check_tensor(name, weight, FLOAT_DTYPES)
    data = weight if isinstance(weight, Tensor) else weight[0]
    check_local(name, data)
    if data.dim() != 3:
        raise ArgumentError(
            f"{name} has shape {tuple(data.shape)}, but needs three dimensions: "
            "a matrix for each expert"
        )
    if not isinstance(weight, Tensor):
        return weight.unpack() if isinstance(weight, Packed) else weight
    chosen = format_named(format)
    state = chosen.zeros(data.shape, "meta") if data.is_meta else chosen.quantize(data.detach())
    data, scale = state.values()
    return data, scale


def _fault(name: str, weight: Tensor, scale: Tensor, size: tuple[int, int, int]) -> str | None:
    if weight.dtype not in (torch.float8_e4m3fn, FP4, torch.uint8, torch.int8):
        return (
            f"{name} is {weight.dtype}, but the layer holds e4m3 or FP4; "
            "load an unquantized checkpoint before octile.nn.convert, or skip this layer"
        )
    if weight.dim() != 3 or (*weight.shape[:2], features_of(weight)) != size:
        return f"{name} is {spell(weight)}, but this layer needs {size} values"
    if scale.dim() > 3:
        return f"{name}_scale_inv is {spell(scale)}; load the checkpoint that it was packed from"
    try:
        block_of(*(torch.empty(t.shape, dtype=t.dtype, device="meta") for t in (weight, scale)))
    except OctileError as error:
        return f"{name}_scale_inv is {spell(scale)}, which fits no format: {error}"
    return None
