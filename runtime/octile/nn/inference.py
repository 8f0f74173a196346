"""A linear layer that holds its weight in FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Parameter

import octile
from octile._checks import check_int
from octile._traced.registry import define, define_differentiable, is_exporting, is_tracing
from octile.errors import ArgumentError
from octile.nn._operands import K_MULTIPLE, as_matrix, cast, result_dtype
from octile.scaled import FLOAT_DTYPES, check_dtype, scale_shape

_BLOCK = (128, 128)
# The cast just before the GEMM waits for all earlier work, and does not write the weight.
_OPTIONS = octile.Options(constant_b=True)


class Linear(torch.nn.Module):
    """`torch.nn.Linear` with a frozen FP8 weight, stored as block-scaled checkpoints store it.

    A new layer's weight is zero: load a checkpoint into it, or use `from_linear`. Gradients pass
    through the layer to its input.

    Attributes:
        weight: `[out_features, in_features]` in e4m3.
        weight_scale_inv: One float32 for each 128x128 block. Despite its name it multiplies.
        bias: `[out_features]` in `dtype`, or None.
    """

    _version = 1  # of the state's layout; PyTorch writes it into every state_dict

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_int("in_features", in_features, 0)
        check_int("out_features", out_features, 0)
        if in_features % K_MULTIPLE:
            raise ArgumentError(
                f"in_features is {in_features}, but must be a multiple of {K_MULTIPLE}; "
                "keep this layer a torch.nn.Linear"
            )
        if dtype is not None:
            check_dtype("dtype", dtype, FLOAT_DTYPES)
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        shape = (out_features, in_features)
        self.weight = _frozen(torch.zeros(shape, dtype=torch.float8_e4m3fn, device=device))
        self.weight_scale_inv = _frozen(
            torch.ones(scale_shape(shape, _BLOCK), dtype=torch.float32, device=device)
        )
        self.bias: Parameter | None
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", _frozen(zeros) if bias else None)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear) -> Linear:
        """Quantizes a layer on its own device. One on the meta device gives an empty layer."""
        if not isinstance(layer, torch.nn.Linear):
            raise octile.ArgumentTypeError(
                f"layer must be a torch.nn.Linear, not {type(layer).__name__}"
            )
        weight, bias = layer.weight.detach(), layer.bias
        result = cls(weight.shape[1], weight.shape[0], False, weight.device)
        if not weight.is_meta:
            octile.quantize(weight, _BLOCK, out=(result.weight, result.weight_scale_inv))
        if bias is not None:
            result.bias = _frozen(bias.detach().clone(memory_format=torch.contiguous_format))
        return result.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        x = as_matrix(input, weight)
        multiply = (
            torch.ops.octile.differentiable_frozen_linear if is_exporting() else _differentiable
        )
        y: Tensor = multiply(x, weight, self.weight_scale_inv, self.bias, result_dtype(input))
        return y.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weight=e4m3"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `to`, `half` and their like move the weight and its scales, but not convert them."""

        def keep_dtype(tensor: Tensor) -> Tensor:
            if tensor is not self.weight and tensor is not self.weight_scale_inv:
                return fn(tensor)
            # Those methods leave integers as they are; only `type` converts every tensor.
            bits = tensor.detach().view(torch.int32 if tensor.element_size() == 4 else torch.uint8)
            moved = fn(bits)
            if moved is bits:  # a new view of an inference tensor would be unusable
                return tensor
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Loads nothing if any tensor is unfit. PyTorch would cast any weight, unscaled."""
        faults = self._faults(state, prefix, metadata.get("version", self._version))
        if faults:
            error_messages = rest[-1]
            error_messages.extend(faults)
            return
        # Under `assign=True` these become the parameters. Qwen3 stores its scales in bfloat16, and
        # a tensor in a mapped file may start at any address.
        for name, dtype in (("weight", torch.float8_e4m3fn), ("weight_scale_inv", torch.float32)):
            if prefix + name in state:
                tensor = state[prefix + name].to(dtype).contiguous()
                state[prefix + name] = tensor.clone() if tensor.data_ptr() % 16 else tensor
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _faults(self, state: dict[str, Any], prefix: str, version: int) -> list[str]:
        if version > self._version:
            return [f"{prefix}weight has layout version {version}; upgrade Octile to load it"]
        dtypes = {
            "weight": (torch.float8_e4m3fn,),
            "weight_scale_inv": (*FLOAT_DTYPES, torch.float8_e8m0fnu),
            "bias": FLOAT_DTYPES,
        }
        faults = []
        if prefix + "weight_scale" in state and prefix + "weight_scale_inv" not in state:
            faults.append(
                f"{prefix}weight_scale is not the layer's weight_scale_inv; "
                "rename it if it multiplies and has one value for each 128x128 block"
            )
        for name, parameter in self.named_parameters(recurse=False):
            saved = state.get(prefix + name)
            if not isinstance(saved, Tensor):
                continue
            if saved.dtype not in dtypes[name]:
                faults.append(
                    f"{prefix}{name} is {saved.dtype}, but the layer holds {parameter.dtype}; "
                    "load an unquantized checkpoint before octile.nn.convert, or skip this layer"
                )
            elif saved.shape != parameter.shape:
                faults.append(
                    f"{prefix}{name} has shape {tuple(saved.shape)}, but this layer, with its "
                    f"128x128 blocks, needs {tuple(parameter.shape)}"
                )
        return faults


def _frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor, requires_grad=False)


def _multiply(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if is_tracing():  # one operator, so that a compiler puts nothing between the two launches
        y: Tensor = torch.ops.octile.frozen_linear(x, weight, scale, bias, dtype)
        return y
    a = octile.quantize(x)
    return octile.gemm(a, (weight, scale), bias=bias, out_dtype=dtype, options=_OPTIONS)


def _differentiable(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y: Tensor = _FrozenLinear.apply(x, weight, scale, bias, dtype)
        return y
    return _multiply(x, weight, scale, bias, dtype)


class _FrozenLinear(torch.autograd.Function):
    """Passes gradients on to what lies before the layer, such as adapters."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.dtypes = (x.dtype, None if bias is None else bias.dtype)
        return _multiply(x, weight, scale, bias, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, scale), (x_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        dx = dbias = None
        if ctx.needs_input_grad[0]:
            data, dy_scale = cast(dy, 1, True, False)
            # Padding first: traced, a padded transpose would pass for contiguous.
            padding = (0, 0, 0, data.shape[1] - weight.shape[0])
            padded = torch.nn.functional.pad(weight.view(torch.uint8), padding)
            b = (padded.T.contiguous().view(weight.dtype), scale.T)
            dx = octile.gemm((data, dy_scale), b, out_dtype=x_dtype)
        if ctx.needs_input_grad[3]:
            dbias = dy.sum(0, dtype=torch.float32).to(bias_dtype)
        return dx, None, None, dbias, None


_SCHEMA = "(Tensor x, Tensor weight, Tensor scale, Tensor? bias, ScalarType dtype) -> Tensor"
define(
    f"frozen_linear{_SCHEMA}",
    _multiply,
    lambda x, weight, scale, bias, dtype: x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype),
)
define_differentiable(f"differentiable_frozen_linear{_SCHEMA}", _differentiable)
