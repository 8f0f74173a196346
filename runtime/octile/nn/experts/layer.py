"""An expert layer that holds its weights in a quantized format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from octile._checks import check_bool, check_int
from octile.activation import Activation, check_activation
from octile.errors import ArgumentError
from octile.formats import (
    FORMATS,
    Nvfp4,
    Packed,
    Quantized,
    Weight,
    format_named,
    from_stored,
    read_weight,
)
from octile.nn._module import QuantizedModule, frozen
from octile.nn._operands import K_MULTIPLE
from octile.nn.experts import _bias_order
from octile.nn.experts._bias_order import BIAS
from octile.nn.experts._product import Frozen, Settings, frozen_experts
from octile.nn.experts._unquantized import unquantized_experts
from octile.nn.weight import sharding, state
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.held import Held
from octile.nn.weight.linked import Linked
from octile.nn.weight.low_rank import LowRankSum
from octile.nn.weight.tensor import QuantizedWeight, check_values, held_by, operand_of
from octile.ops.cast.api import quantize_weight
from octile.ops.moe.call import check_routing, check_sizes, check_stacked
from octile.ops.tracing import check_local, is_tracing
from octile.options import Options
from octile.scaled import FLOAT_DTYPES, check_dtype, check_tensor

PROJECTIONS = ("gate_up_proj", "down_proj")
_PARAMETERS = (*PROJECTIONS, *(f"{name}_bias" for name in PROJECTIONS))
_OCTILES_ORDER = Arrangement()


def _stored_names(name: str, format: type[Quantized]) -> list[str]:
    """The data and the scale have transformers' names in every format."""
    return [name + suffix for suffix in ("", "_scale_inv", *format.checkpoint_suffixes[2:])]


class Experts(QuantizedModule):
    """A mixture-of-experts layer with frozen, quantized weights, over `octile.fused_moe`.

    A new layer's weights are zero: load a state into it, or use `from_weights`. It takes on the
    state's formats, and `state_dict` gives back what it loaded. Gradients reach the input and the
    routing weights. Its tensors and its call are named as transformers names those of its experts.

    Args:
        activation: SiLU by default. If it is not gated, read I for each `2 * I` below.
        format: "block" (128x128), "per_row", "per_tensor", "mxfp8", "mxfp4", "int4" or "nvfp4".
        options: Those of each call, such as `cast_input`. The attribute may be set later too.

    Attributes:
        gate_up_proj, down_proj: `QuantizedWeight`s, which act as the values: `[E, 2 * I, H]` with
            the gate's rows first, and `[E, H, I]`. Where the layer replaces a model's own experts,
            they keep that class's `arrangement`, so that its adapters mean the same.
        gate_up_proj_bias, down_proj_bias: `[E, 2 * I]` and `[E, H]` in `dtype`, or None. They keep
            that order too. In a state, one beside a quantized weight has the gate's rows first.
    """

    _stored_names: ClassVar = {
        name: state.names_by_tensor(*(_stored_names(name, each) for each in FORMATS.values()))
        for name in PROJECTIONS
    }
    _biases: ClassVar = {name: f"{name}_bias" for name in PROJECTIONS}
    _unquantized_version = 2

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
        options: Options | None = None,
    ) -> None:
        chosen = format_named(format)
        check_int("num_experts", num_experts, 1)
        for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
            check_int(name, size, 1)
            if size % chosen.layer_k_multiple:
                raise ArgumentError(
                    f"{name} is {size}, but must be a multiple of {chosen.layer_k_multiple}; "
                    "pad the weights with zeros"
                )
        check_bool("bias", bias)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_dtype("dtype", dtype, FLOAT_DTYPES)
        super().__init__()
        self.num_experts, self.activation = num_experts, check_activation(activation)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.options = options
        inner_rows = self.activation.parts * intermediate_size
        sizes = (inner_rows, hidden_size), (hidden_size, intermediate_size)
        for name, (rows, columns) in zip(PROJECTIONS, sizes, strict=True):
            self._hold(name, state.blank(chosen, (num_experts, rows, columns), device), dtype)
            zeros = torch.zeros(num_experts, rows, dtype=dtype, device=device)
            self.register_parameter(f"{name}_bias", frozen(zeros) if bias else None)

    @classmethod
    def from_weights(
        cls,
        gate_up: Tensor | Weight,
        down: Tensor | Weight,
        *,
        activation: Activation | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        format: str = "block",
        dtype: torch.dtype | None = None,
        arrangement: Arrangement = _OCTILES_ORDER,
        options: Options | None = None,
    ) -> Experts:
        """A layer on the weights' device. Tensors are quantized in `format`; others are kept.

        Args:
            dtype: The type that the parameters show. By default, that of the first given tensor.
            arrangement: The order that the parameters show. The arguments are in Octile's.
        """
        weights = [_held(*each, format) for each in (("gate_up", gate_up), ("down", down))]
        hidden = torch.empty(weights[1].shape[1], device="meta")
        sizes = check_sizes(hidden, weights[0].shape, weights[1].shape, K_MULTIPLE, activation)
        given = [t for t in (gate_up, down, gate_up_bias, down_bias) if isinstance(t, Tensor)]
        floats = [each.dtype for each in given if each.dtype in FLOAT_DTYPES]
        layer = cls(*sizes, False, "meta", dtype or next(iter(floats), None), activation=activation)
        layer.arrangement, layer.options = arrangement, options
        for name, weight, bias in zip(PROJECTIONS, weights, (gate_up_bias, down_bias), strict=True):
            layer._hold(name, weight, getattr(layer, name).dtype)
            if bias is not None:
                check_tensor(argument := name.replace("proj", "bias"), bias, FLOAT_DTYPES)
                if bias.shape != weight.shape[:2]:
                    raise ArgumentError(
                        f"{argument} is {state.spell(bias)}, but must be {weight.shape[:2]} floats"
                    )
                own = arrangement.own_rows(name, bias.detach())
                setattr(layer, f"{name}_bias", frozen(own.contiguous()))
        return layer

    def quantized_weights(self) -> tuple[Packed | Quantized, Packed | Quantized]:
        """gate_up and down as the layer multiplies them, for `fused_moe` or `dequantize`."""
        return self._operand("gate_up_proj"), self._operand("down_proj")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For `[..., H]`, and the `[..., top_k]` choices and their weights."""
        own = self._parameters  # each attribute would cost a microsecond
        tensors: Any = [own[name] if name in own else getattr(self, name) for name in _PARAMETERS]
        if isinstance(tensors[2], Linked):  # `functional_call` gave the state's, which is sorted
            tensors[2] = tensors[2].unguarded()
        elif self.arrangement.interleaved and tensors[2] is not None:
            tensors[2] = self.arrangement.sorted_rows(BIAS, tensors[2])
        inputs, (gate_up, down, *biases) = (hidden_states, top_k_index, top_k_weights), tensors
        first, second = operand_of(gate_up), operand_of(down)
        if first and second:
            weights = Frozen(*first, *second, *biases)
            return frozen_experts(*inputs, weights, Settings(self.activation, self.options))
        is_lazy = any(type(each) is LowRankSum or held_by(each) for each in (gate_up, down))
        if is_lazy and torch.is_grad_enabled():  # the backward pass computes the values again
            y: Tensor = checkpoint(self._plain_forward, *inputs, *tensors, use_reentrant=False)
            return y
        return self._plain_forward(*inputs, *tensors)

    @property
    def is_transposed(self) -> bool:
        """transformers' name for this, which PEFT reads."""
        return self.arrangement.transposed

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, format={self._format_name('down_proj')}"
        )

    @property
    def _version(self) -> int:  # type: ignore[override]
        """Of the state's layout."""
        if self._has_newest_format():
            return self._unquantized_version + 1
        return self._unquantized_version if self._unquantized() else 1

    def _default_names(self, name: str, format: type[Quantized]) -> Sequence[str]:
        return _stored_names(name, format)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        # Releases before 0.2.0 had this attribute, and held the bias with the gate's rows first.
        if "_arrangement" in attributes and (bias := self._interleaved_bias()) is not None:
            _bias_order.interleave(bias)

    def _interleaved_bias(self) -> Any:
        return self._parameters.get(BIAS) if self.arrangement.interleaved else None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        bias = self._interleaved_bias()
        if bias is not None and not keep_vars and self._held(PROJECTIONS[0]):
            rows = self.arrangement.sorted_rows(BIAS, sharding.local(bias).detach())
            linked = Linked.of(rows, lambda: _bias_order.interleave(self._interleaved_bias(), rows))
            destination[prefix + BIAS] = sharding.with_local(bias, linked)

    def _order_biases(self, given: dict[str, Any], prefix: str, steps: dict[str, Any]) -> None:
        own = self._interleaved_bias()
        if own is not None and isinstance(given.get(prefix + BIAS), Tensor):
            given[prefix + BIAS] = _bias_order.as_interleaved(given, prefix, own, steps)

    def _plain_forward(self, x: Tensor, ids: Tensor, shares: Tensor, *tensors: Any) -> Tensor:
        """After a merge, under a parametrization, or where a weight itself needs a gradient."""
        projections = []
        for name, weight, bias in zip(PROJECTIONS, tensors[:2], tensors[2:], strict=True):
            check_local(name, weight)
            check_values(weight)
            values = self.arrangement.sorted_rows(name, self.arrangement.turned(_values(weight)))
            projections.append((values, bias))
        check_tensor("x", x, FLOAT_DTYPES)
        check_sizes(
            x, projections[0][0].shape, projections[1][0].shape, K_MULTIPLE, self.activation
        )
        check_routing(x, ids, shares)
        return unquantized_experts(x, ids, shares, projections, self.activation)


def _values(weight: Tensor) -> Tensor:
    """As a plain tensor, so that they are computed once and not for each expert."""
    if type(weight) is not QuantizedWeight:
        return weight.clone() if type(weight) is LowRankSum else weight
    return weight * 1 if weight.requires_grad or is_tracing() else weight.dequantize()


def _held(name: str, weight: Tensor | Weight, format: str) -> Held:
    is_pair = isinstance(weight, (tuple, list)) and len(weight) == 2
    is_quantized = isinstance(weight, Quantized) or (
        is_pair and all(isinstance(each, Tensor) for each in weight)
    )
    if not is_quantized:
        check_tensor(name, weight, FLOAT_DTYPES)
    data = weight if isinstance(weight, Tensor) else next(iter(weight))
    check_local(name, data)
    check_stacked(name, data)
    if not is_quantized and data.is_meta:
        return state.blank(format_named(format), data.shape, "meta")
    if not is_quantized:
        read = quantize_weight(data.detach(), format_named(format))
    else:
        read = from_stored(name, *weight) if is_pair else read_weight(name, weight)
    if is_pair and not read.is_packed:  # the state will give them back in these very types
        return Held.of(type(read), [*weight])
    read = read.unpack()
    if isinstance(read, Nvfp4) and read.global_scale.dim() == 2 and len(read.global_scale) > 1:
        read = read.with_scale_grid()  # a state's first dimension counts experts, and not rows
    return Held.of(type(read), read.as_bytes())
