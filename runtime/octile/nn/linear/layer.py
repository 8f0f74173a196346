"""A linear layer that holds its weight in a quantized format."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from octile._checks import check_int
from octile.errors import ArgumentError, ArgumentTypeError
from octile.formats import FORMATS, Packed, Quantized, Weight, format_named, read_weight
from octile.nn._module import QuantizedModule, frozen
from octile.nn._operands import as_matrix, check_input, features_of, result_dtype
from octile.nn.linear._product import eager_linear, frozen_linear
from octile.nn.linear._tensor_parallel import parallel_linear
from octile.nn.weight import state
from octile.nn.weight.published import GPTQ_NAMES, INT4_SUFFIXES, NVFP4_SUFFIXES
from octile.nn.weight.tensor import QuantizedWeight, check_values, note_capture, operand_of
from octile.ops.cast.api import quantize_weight
from octile.ops.gemm.uncast import check_packed
from octile.ops.registry import all_options, flatten
from octile.ops.tracing import PLAIN_TYPES, check_local, is_distributed, is_tracing
from octile.options import Options, check_options
from octile.scaled import FLOAT_DTYPES, FP4, check_dtype, check_shaped, scale_shape

INPUT_SCALE_NAMES = ("input_scale", "activation_scale", "input_global_scale")
STORED_NAMES = state.names_by_tensor(
    *(["weight" + suffix for suffix in each.checkpoint_suffixes] for each in FORMATS.values()),
    *(["weight" + end for end in ends] for ends in (INT4_SUFFIXES, NVFP4_SUFFIXES)),
    GPTQ_NAMES,
    ["weight", "scale"],
)
_PAIR_DTYPES = (torch.float8_e4m3fn, FP4, torch.uint8, torch.int8)


class Linear(QuantizedModule, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, quantized weight.

    A new layer's weight is zero: load a checkpoint into it, or use `from_linear`. It takes on the
    checkpoint's format and tensor names, and `state_dict` gives back what it loaded. Gradients
    pass through the layer to its input. It is a subclass because PEFT and `parallelize_module`
    accept nothing else.

    Args:
        format: "block" (128x128), "per_row", "per_tensor", "mxfp8", "mxfp4", "int4" or "nvfp4".
        options: Those of each call, such as `cast_input`. The attribute may be set later too.

    Attributes:
        weight: A `QuantizedWeight`, which acts as the `[out_features, in_features]` values.
        bias: `[out_features]` in `dtype`, or None.
    """

    _stored_names: ClassVar = {"weight": STORED_NAMES}
    _biases: ClassVar = {"weight": "bias"}
    _kept_names = INPUT_SCALE_NAMES  # inputs are cast with scales of their own
    _unquantized_version = 3

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "block",
        options: Options | None = None,
    ) -> None:
        check_int("in_features", in_features, 0)
        check_int("out_features", out_features, 0)
        chosen = format_named(format)
        if in_features % chosen.layer_k_multiple:
            raise ArgumentError(
                f"in_features is {in_features}, but must be a multiple of "
                f"{chosen.layer_k_multiple}; keep this layer a torch.nn.Linear"
            )
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_dtype("dtype", dtype, FLOAT_DTYPES)
        torch.nn.Module.__init__(self)  # torch.nn.Linear's would allocate a weight
        self.in_features, self.out_features = in_features, out_features
        self.options = options
        self._hold("weight", state.blank(chosen, (out_features, in_features), device), dtype)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", frozen(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls, layer: torch.nn.Linear, *, format: str = "block", options: Options | None = None
    ) -> Linear:
        """Quantizes a layer on its own device. One on the meta device gives an empty layer."""
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentTypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        if isinstance(layer, Linear) or is_distributed(layer.weight):
            raise ArgumentTypeError(
                "layer is quantized or sharded already; pass the torch.nn.Linear that it came from"
            )
        weight, bias = layer.weight.detach(), layer.bias
        is_empty = weight.is_meta or not weight.numel()
        device = weight.device if is_empty else "meta"
        result = cls(
            weight.shape[1],
            weight.shape[0],
            False,
            device,
            weight.dtype,
            format=format,
            options=options,
        )
        if not is_empty:
            quantized = quantize_weight(weight, format_named(format))
            result.weight = frozen(QuantizedWeight.of(quantized, weight.dtype))
        if bias is not None:
            result.bias = frozen(bias.detach().clone(memory_format=torch.contiguous_format))
        return result.train(layer.training)

    @classmethod
    def from_weight(
        cls,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        options: Options | None = None,
    ) -> Linear:
        """A layer on the device of a weight that is quantized already, such as an `octile.Int4`.

        Args:
            dtype: The type that `weight` shows. By default the bias's, or PyTorch's default one.
        """
        checked = read_weight("weight", weight)
        if len(checked.shape) != 2:
            raise ArgumentError(f"weight has shape {checked.shape}, but must be [N, K]")
        rows, columns = checked.shape
        if bias is not None:
            check_shaped(
                "bias", bias, FLOAT_DTYPES, (rows,), "one value for each row of the weight"
            )
        dtype = dtype or (None if bias is None else bias.dtype)
        result = cls(columns, rows, False, "meta", dtype, options=options)
        result.weight = frozen(QuantizedWeight.of(checked, result.weight.dtype))
        if bias is not None:
            result.bias = frozen(bias.detach().contiguous())
        return result

    def quantized_weight(self) -> Packed | Quantized:
        """The weight as the layer multiplies it, for `quantized_linear` or `dequantize`."""
        return self._operand("weight")

    def dequantize(self) -> Tensor:
        """The weight's values, in a new float32 tensor."""
        weight = self.weight.detach()
        values = weight.dequantize(torch.float32) if isinstance(weight, QuantizedWeight) else weight
        return values.to(torch.float32, copy=not self._held("weight"))

    def forward(self, input: Tensor) -> Tensor:
        try:
            own: Any = self._parameters  # each attribute would cost a microsecond
            weight, bias = own["weight"], own["bias"]
        except KeyError:  # parametrizations and some wrappers turn parameters into attributes
            weight, bias = self.weight, self.bias
        if type(weight) is QuantizedWeight and not is_tracing():
            note_capture(weight)
            contents: Any = weight.contents
            if weight.extent == contents.ready_shape is not None and not weight.requires_grad:
                held = contents.held
                if (
                    y := eager_linear(input, held.tensors, held.layout, bias, self.options)
                ) is not None:
                    return y
        return _layer(input, weight, bias, self.options)

    def reset_parameters(self) -> None:
        """Does nothing: a frozen weight is loaded, not drawn."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self._format_name('weight')}"

    @property
    def _version(self) -> int:  # type: ignore[override]
        """Of the state's layout. The first has 128x128 blocks under DeepSeek-V3's names."""
        if not (held := self._held("weight")):
            return self._unquantized_version
        if self._has_newest_format():
            return self._unquantized_version + 1
        dtype, shape = held.forms[1]
        is_first = (
            [*self._names_of("weight", held)] == ["weight", "weight_scale_inv"]
            and held.forms[0][0] == torch.float8_e4m3fn
            and dtype != torch.uint8
            and shape == scale_shape(self.weight.shape, (128, 128))
        )
        return 1 if is_first and self._buffers.keys().isdisjoint(INPUT_SCALE_NAMES) else 2


def quantized_linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, *, options: Options | None = None
) -> Tensor:
    """What `octile.nn.Linear` computes, for a weight that the caller holds.

    Args:
        x: `[..., K]` in bfloat16, float16 or float32. For an FP8 weight it is cast to e4m3 in 1x128
            blocks, and for a 4-bit one as `Options.cast_input` says.
        weight: `[N, K]`, in any weight format, or packed. The GPU needs INT4 and NVFP4 packed.
        options: Overrides of the dispatcher's choices.
    """
    if isinstance(weight, Quantized) and not weight.is_packed and not is_tracing():
        checked = read_weight("weight", weight)  # packing, which comes next, checks nothing
        check_options(options)
        if len(checked.shape) != 2:
            raise ArgumentError(f"weight has shape {checked.shape}, but must be [N, K]")
    data, scale, layout, rest = flatten("weight", weight)
    is_tensors = isinstance(data, Tensor) and isinstance(scale, Tensor)
    if not is_tensors or (layout is None and data.dtype not in _PAIR_DTYPES):
        read_weight("weight", weight)  # raises
    if data.dim() != 2:
        raise ArgumentError(f"weight has shape {tuple(data.shape)}, but must be [N, K]")
    if isinstance(weight, Quantized) and not weight.is_packed and data.is_cuda:
        check_packed({"weight": weight}, options)  # or each call would pack it
    tensors = [data, scale, *(rest or ())]
    if not is_tracing() and all(type(each) in PLAIN_TYPES for each in tensors):
        y = eager_linear(x, tensors, layout, bias, options)
        if y is not None:
            return y
    if not all(isinstance(each, Tensor) for each in tensors):
        read_weight("weight", weight)  # raises
    check_local("weight", data)
    return _recorded(x, tensors, layout, bias, *all_options(options))


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options | None) -> Tensor:
    """All that `forward` doesn't launch directly."""
    if is_distributed(weight) or is_distributed(x):
        multiply = functools.partial(_layer, options=options)
        return parallel_linear(multiply, x, weight, bias, weight.shape[1])
    if operand := operand_of(weight):
        return _recorded(x, *operand, bias, *all_options(options))
    # After a merge, under a parametrization, or where the weight itself needs a gradient.
    check_values(weight)
    check_input(x, weight, weight.shape[1])
    dtype = result_dtype(x)
    bias = None if bias is None else bias.to(dtype)
    return torch.nn.functional.linear(x.to(dtype), weight.to(dtype), bias)


def _recorded(
    x: Tensor, weight: list[Tensor], layout: str | None, bias: Tensor | None, *options: Any
) -> Tensor:
    """The call for autograd, tracers and tensor subclasses."""
    matrix = as_matrix(x, weight[0], features_of(weight[0], layout))
    y = frozen_linear(matrix, weight, layout, bias, result_dtype(x), *options)
    return y.view(*x.shape[:-1], y.shape[-1])
