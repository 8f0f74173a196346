"""A linear layer that holds its weight in FP8 or FP4."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

import octile
from octile._checks import check_int
from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats import Packed
from octile.nn import _checkpoint
from octile.nn._checkpoint import BLOCK, INPUT_SCALE_NAMES, SCALE_NAMES, WEIGHT_NAMES
from octile.nn._formats import Format, format_named
from octile.nn._held import Layout, Residue, give_back, hold
from octile.nn._module import QuantizedModule, frozen, moved
from octile.nn._operands import as_matrix, result_dtype
from octile.nn.linear._product import eager_linear, features_of, frozen_linear
from octile.nn.linear._tensor_parallel import (
    local_scale,
    parallel_linear,
    replicated_scale,
    unpacked,
)
from octile.ops.registry import as_pair
from octile.ops.tracing import is_distributed
from octile.scaled import FLOAT_DTYPES, Operand, as_scaled, check_dtype, scale_shape

_NEWEST_VERSION = 2


class Linear(QuantizedModule, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, quantized weight.

    A new layer's weight is zero: load a checkpoint into it, or use `from_linear`. It takes on the
    checkpoint's format and tensor names, and `state_dict` gives back what it loaded. Gradients
    pass through the layer to its input. It is a subclass because PEFT and `parallelize_module`
    accept nothing else.

    Args:
        format: "block" (128x128), "per_row", "per_tensor", "mxfp8" or "mxfp4".

    Attributes:
        weight: `[out_features, in_features]` in e4m3, in the "block" format.
        weight_scale_inv: There, one float32 for each block. Despite its name it multiplies.
        bias: `[out_features]` in `dtype`, or None.
    """

    _version = 1  # of the state's layout; PyTorch writes it into every state_dict
    _layout = Layout()
    _quantized_names = (*WEIGHT_NAMES, *SCALE_NAMES, *INPUT_SCALE_NAMES, *Residue._fields)
    _float_dtype = torch.bfloat16  # of a layer that was pickled without one

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "block",
    ) -> None:
        check_int("in_features", in_features, 0)
        check_int("out_features", out_features, 0)
        chosen = format_named(format)
        if in_features % chosen.k_multiple:
            raise ArgumentError(
                f"in_features is {in_features}, but must be a multiple of {chosen.k_multiple}; "
                "keep this layer a torch.nn.Linear"
            )
        if dtype is not None:
            check_dtype("dtype", dtype, FLOAT_DTYPES)
        torch.nn.Module.__init__(self)  # torch.nn.Linear's would allocate a weight
        self._float_dtype = dtype or torch.get_default_dtype()
        self.in_features, self.out_features = in_features, out_features
        # Not packed, so that a loader can also fill the parameters in place.
        state = chosen.zeros((out_features, in_features), device)
        self._take_on(state, state, None)
        for name, tensor in state.items():
            setattr(self, name, frozen(tensor))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", frozen(zeros) if bias else None)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, *, format: str = "block") -> Linear:
        """Quantizes a layer on its own device. One on the meta device gives an empty layer."""
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentTypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        if isinstance(layer, Linear) or is_distributed(layer.weight):
            raise ArgumentTypeError(
                "layer is quantized or sharded already; pass the torch.nn.Linear that it came from"
            )
        weight, bias = layer.weight.detach(), layer.bias
        result = cls(weight.shape[1], weight.shape[0], False, weight.device, format=format)
        result._float_dtype = weight.dtype
        if not weight.is_meta and weight.numel():
            result.load_state_dict(format_named(format).quantize(weight), assign=True)
        if bias is not None:
            result.bias = frozen(bias.detach().clone(memory_format=torch.contiguous_format))
        return result.train(layer.training)

    def quantized_weight(self) -> Packed:
        """The weight as the layer multiplies it, for `octile.gemm` or `octile.dequantize`."""
        return Packed(*_checkpoint.as_operand(*self._held()))

    def forward(self, input: Tensor) -> Tensor:
        weight, scale = self._held()
        try:
            bias = self._parameters["bias"]  # the attribute would cost a microsecond
        except KeyError:
            bias = self.bias
        return _layer(input, weight, scale, bias)

    def reset_parameters(self) -> None:
        """Does nothing: a frozen weight is loaded, not drawn."""

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type of the model around the layer. PEFT makes its adapters in it."""
        return self._float_dtype

    def dequantize(self) -> Tensor:
        """The weight's values, in float32."""
        return octile.dequantize(self.quantized_weight(), torch.float32)

    @property
    def W_q(self) -> Tensor:
        """The quantized weight. PEFT calls `dequantize` only on layers that have this name."""
        return self._held()[0]

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Tensor parallelism hands over shards here, but can't know how scales go with them."""
        weight_name, scale_name = self._layout[:2]
        if is_distributed(param) and name in ("weight", weight_name, scale_name):
            assert param is not None
            self._drop_residue()
            if name == scale_name:
                param = frozen(replicated_scale(self._held()[0], param))
            else:
                name, scale = weight_name, self._held()[1]
                if scale.dim() > 2:
                    param, scale = map(frozen, unpacked(param, scale))
                    self._parameters[scale_name] = scale
                # Only the style that shards by out_features goes on to the scales.
                if not is_distributed(scale) and _splits_in_features(param):
                    self._parameters[scale_name] = frozen(replicated_scale(param, scale))
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Any:
        """Code for `torch.nn.Linear` expects a `weight`, whatever the checkpoint calls it."""
        if name == "weight" and name not in self._parameters:
            name = self._layout.weight_name
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        element = "e4m3" if self._layout.weight_dtype == torch.float8_e4m3fn else "e2m1"
        return f"{sizes}, bias={self.bias is not None}, weight={element}"

    def _held(self) -> tuple[Tensor, Tensor]:
        layout, parameters = self._layout, self._parameters
        weight, scale = parameters.get(layout.weight_name), parameters.get(layout.scale_name)
        if weight is None or scale is None:  # some wrappers turn parameters into attributes
            return getattr(self, layout.weight_name), getattr(self, layout.scale_name)
        return weight, scale

    def _is_sharded(self) -> bool:
        return is_distributed(self._held()[0])

    def _drop_residue(self) -> None:
        for name in Residue._fields:
            self._buffers.pop(name, None)

    @contextlib.contextmanager
    def _widened(self) -> Iterator[None]:
        """Meanwhile `weight` is in float32. If it changes, it is quantized in the same format."""
        values, held = self.dequantize(), dict(self._parameters)
        self._parameters["weight"] = wide = frozen(values.clone())
        vars(self)["dequantize"] = wide.detach
        try:
            yield
            changed = self.weight.detach()
        finally:
            del vars(self)["dequantize"]
            self._parameters.clear()
            self._parameters.update(held)
        if not changed.is_meta and not torch.equal(changed, values):
            state = Format.of(self._published()).quantize(changed)
            self.load_state_dict(state, strict=False)

    def _published(self) -> dict[str, Tensor]:
        layout, (weight, scale) = self._layout, self._held()
        parts = [getattr(self, name) for name in Residue._fields if name in self._buffers]
        residue = Residue(*parts) if parts else None
        tensors = give_back(weight.detach(), scale.detach(), residue, layout)
        return dict(zip((layout.weight_name, layout.scale_name), tensors, strict=True))

    def _take_on(
        self, published: Mapping[str, Tensor], held: Mapping[str, Tensor], residue: Residue | None
    ) -> None:
        """Notes how a weight and its scale are stored, and makes room for `held`."""
        (weight_name, weight), (scale_name, scale) = published.items()
        shape = None if scale.dim() == 2 else tuple(scale.shape)
        self._layout = Layout(weight_name, scale_name, weight.dtype, scale.dtype, shape)
        is_first_version = (
            self._layout._replace(scale_dtype=torch.float32) == Layout()
            and scale.dtype != torch.uint8
            and scale.shape == scale_shape(weight.shape, BLOCK)
        )
        self._version = 1 if is_first_version else _NEWEST_VERSION
        old = dict(self._parameters)
        self._parameters.clear()
        for name, tensor in held.items():  # a parameter that still fits keeps its address
            kept = old.get(name)
            fits = kept is not None and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype)
            self._parameters[name] = kept if fits else frozen(torch.empty_like(tensor))
        ours = (*WEIGHT_NAMES, *SCALE_NAMES, *held)
        self._parameters.update({name: old[name] for name in old if name not in ours})
        self._drop_residue()
        for name, tensor in residue._asdict().items() if residue else ():
            self.register_buffer(name, tensor, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        probe = torch.empty(0, dtype=self._float_dtype, device=self._held()[0].device)
        self._float_dtype = fn(probe).dtype
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if keep_vars or self._is_sharded():
            return
        if self._version > 1 or self._layout != Layout():
            state.update({prefix + name: tensor for name, tensor in self._published().items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Loads nothing if any tensor is unfit. PyTorch would cast any weight, unscaled."""
        names = (*WEIGHT_NAMES, *SCALE_NAMES, *INPUT_SCALE_NAMES, "bias")
        given = {
            name: state[prefix + name].detach()
            for name in names
            if isinstance(state.get(prefix + name), Tensor)
        }
        if self._is_sharded():
            faults = _checkpoint.faults_of_shards(given, self._parameters)
        else:
            faults = _checkpoint.faults(given, self.out_features, self.in_features)
        if (version := metadata.get("version", 1)) > _NEWEST_VERSION:
            faults = [f"weight has layout version {version}; upgrade Octile to load it"]
        if faults:
            error_messages = rest[-1]
            error_messages.extend(prefix + fault for fault in faults)
            return
        if self._is_sharded():  # the format is settled, so PyTorch only has to copy
            if given.keys() & {*WEIGHT_NAMES, *SCALE_NAMES}:
                self._drop_residue()
            return super()._load_from_state_dict(state, prefix, metadata, *rest)
        assign = metadata.get("assign_to_params_buffers", False)
        if given.keys() & {*WEIGHT_NAMES, *SCALE_NAMES}:
            for name, tensor in self._prepare(given, assign).items():
                if name in given:
                    state[prefix + name] = tensor
                elif assign:  # from another shard, but packed together with this one's tensor
                    setattr(self, name, frozen(tensor))
                else:
                    with torch.no_grad():
                        getattr(self, name).copy_(tensor)
        # Inputs are cast with scales of their own, so a static one is only kept for saving.
        for name in given.keys() & INPUT_SCALE_NAMES:
            setattr(
                self, name, frozen(torch.empty_like(given[name], device=self._held()[0].device))
            )
            self._version = _NEWEST_VERSION
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _prepare(self, given: Mapping[str, Tensor], assign: bool) -> dict[str, Tensor]:
        """Takes on the format of the given weight or scale. Returns both as they will be held."""
        found = [
            next((n for n in names if n in given), None) for names in (WEIGHT_NAMES, SCALE_NAMES)
        ]
        present = {} if all(found) else self._published()
        published = {
            name or own: given[name] if name else present[own]
            for name, own in zip(found, self._layout[:2], strict=True)
        }
        if not assign:
            device = self._held()[0].device
            published = {name: moved(tensor, device) for name, tensor in published.items()}
        *tensors, residue = hold(*published.values())
        held = dict(zip(published, tensors, strict=True))
        self._take_on(published, held, residue)
        return held


def quantized_linear(x: Tensor, weight: Operand, bias: Tensor | None = None) -> Tensor:
    """What `octile.nn.Linear` computes, for a weight that the caller holds.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32. It is cast to e4m3 in 1x128 blocks.
        weight: `(data, scale)` for `[N, K]`, in any weight format, or packed.
    """
    data, scale = as_pair("weight", weight)
    if not (isinstance(data, Tensor) and isinstance(scale, Tensor) and data.element_size() == 1):
        as_scaled("weight", weight)  # raises
    if data.dim() != 2:
        raise ArgumentError(f"weight has shape {tuple(data.shape)}, but must be [N, K]")
    if data.dtype == torch.float8_e5m2:
        raise ArgumentTypeError(f"weight's data is {data.dtype}, but must be e4m3 or FP4")
    return _layer(x, data, scale, bias)


def _layer(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    if (y := eager_linear(x, weight, scale, bias)) is not None:
        return y
    forward = _parallel_forward if is_distributed(weight) or is_distributed(x) else _forward
    return forward(x, weight, scale, bias, features_of(weight))


def _forward(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, in_features: int
) -> Tensor:
    y = frozen_linear(as_matrix(x, weight, in_features), weight, scale, bias, result_dtype(x))
    return y.view(*x.shape[:-1], weight.shape[0])


def _parallel_forward(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, in_features: int
) -> Tensor:
    def multiply(x: Tensor, shard: Tensor, bias: Tensor | None) -> Tensor:
        return _forward(x, shard, local_scale(weight, scale), bias, x.shape[-1])

    return parallel_linear(multiply, x, weight, bias, in_features)


def _splits_in_features(weight: Any) -> bool:
    return any(placement.is_shard(1) for placement in weight.placements)
