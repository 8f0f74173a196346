"""Runs linear layers, at every number of rows.

FP8 and MX layers get a kernel through vLLM's lists. INT4 and NVFP4 layers can't: some methods ask
no list under VLLM_BATCH_INVARIANT, and others drop joined projections' global scales before their
kernel sees them. So their methods gain a mixin.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as vllm_kernels
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.utils import replace_parameter

import octile
from octile.vllm import CAST_SWITCH, _weights, read_switch
from octile.vllm._common import (
    DTYPES,
    add_mixin,
    options_for,
    unsupported_device_reason,
    unsupported_input_reason,
)
from octile.vllm._formats import BLOCK_FP8, MXFP4, MXFP8, NVFP4, Format, format_of, fp8_format

LINEARS = (LinearBase, ParallelLMHead)
_INNER = ("linear_method", "fp8_linear", "linear_kernel", "kernel")


def runners(layer: Any) -> list[Any]:
    """The layer's method and each object that it hands the work on to, down to the kernel."""
    found = [layer.quant_method]
    if hasattr(layer, "scheme") and not isinstance(layer.quant_method, OnlineLinearBase):
        found.append(layer.scheme)
    for name in _INNER:
        if (inner := getattr(found[-1], name, None)) is not None:
            found.append(inner)
    return found


def take_over_linears(model: torch.nn.Module) -> None:
    """Call it once the model is built, since a model marks the layers whose weights it reads."""
    for layer in model.modules():
        for method in runners(layer) if isinstance(layer, LINEARS) else ():
            format = format_of(method)
            if isinstance(format, Format) and not _unsupported_4_bit_reason(layer, format):
                add_mixin(method, PackedLinear)
                method.configure(format)


def unsupported_reason(layer: Any) -> str | None:
    """Why a quantized linear layer stays with vLLM."""
    found = runners(layer)
    kernel, config = found[-1], getattr(found[-1], "config", None)
    for method in found:
        if format := format_of(method):
            if isinstance(method, PackedLinear):
                return None
            reason = format if isinstance(format, str) else _unsupported_4_bit_reason(layer, format)
            return reason or "they were not yet part of the model when vLLM built it"
    if isinstance(config, vllm_kernels.FP8ScaledMMLinearLayerConfig):
        is_weight_only = hasattr(found[-2], "linear_kernel")
        ours = OctileWeightOnlyFp8Kernel if is_weight_only else OctileFp8Kernel
        _, reason = ours.can_implement(config)
    elif isinstance(kernel, (vllm_kernels.MxFp4LinearKernel, vllm_kernels.Mxfp8LinearKernel)):
        reason = unsupported_device_reason()
    else:
        return f"the plugin does not take {type(getattr(layer, 'scheme', found[0])).__name__}"
    if not (reason or isinstance(kernel, (OctileFp8Kernel, PackedLinear))):
        reason = f"--linear-backend or VLLM_DISABLED_KERNELS selects {type(kernel).__name__}"
    return _read_by_the_model_reason(layer) or reason


def _unsupported_4_bit_reason(layer: Any, format: Format) -> str | None:
    # The names by which vLLM's settings choose a backend for one kind of weight.
    kinds = ("nvfp4_w4a4", "nvfp4_w4a16") if format == NVFP4 else ("mixed_precision",)
    for kind in kinds:
        if (backend := vllm_kernels._get_linear_backend(quantization=kind)) != "auto":
            return f"--linear-backend asks for {backend}"
    columns = getattr(layer, "embedding_dim", None) or layer.input_size
    columns = getattr(layer, "input_size_per_partition", columns)
    if columns % format.k_multiple:
        return f"their input size is not a multiple of {format.k_multiple}"
    return _read_by_the_model_reason(layer) or unsupported_input_reason(format, layer.params_dtype)


def _read_by_the_model_reason(layer: Any) -> str | None:
    if getattr(layer, "is_bmm", False) or getattr(layer, "_retain_weight_for_gather", False):
        return "the model multiplies their weights itself"
    return None


class _Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        reason = unsupported_device_reason()
        return reason is None, reason


class OctileFp8Kernel(_Kernel, Fp8BlockScaledMMLinearKernel):
    """Keeps the checkpoint's weights, in the shapes and types that vLLM's kernels leave."""

    apply_input_quant = False  # Octile casts the input itself, which lets the GEMM start early

    def __init__(self, config: Any, layer_param_names: object = None) -> None:
        super().__init__(config)
        format = fp8_format(*config.weight_quant_key.scale.group_shape)
        assert isinstance(format, Format)
        self.format, self._is_in_blocks = format, format == BLOCK_FP8
        self._options, self._linear = options_for(format), octile.quantized_linear

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        format = fp8_format(*config.weight_quant_key.scale.group_shape)
        if isinstance(format, str):
            return False, format
        if config.weight_shape[1] % format.k_multiple:
            return False, f"their input size is not a multiple of {format.k_multiple}"
        if config.out_dtype not in DTYPES:
            return False, f"their output is {config.out_dtype}"
        reason = unsupported_input_reason(format, config.input_dtype)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # A model marks its layers after vLLM has chosen their kernels, so Octile decides again.
        if self._is_in_blocks and _read_by_the_model_reason(layer):
            self._stock_kernel.process_weights_after_loading(layer)
            return
        params = self._get_layer_params(layer)
        scale = params.block_scale.data
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        replace_parameter(layer, params.block_scale_attr, scale.float())

    @functools.cached_property
    def _stock_kernel(self) -> Any:
        """The kernel that vLLM chooses without the plugin."""
        others = {
            platform: [kernel for kernel in kernels if kernel is not OctileFp8Kernel]
            for platform, kernels in vllm_kernels._POSSIBLE_FP8_BLOCK_KERNELS.items()
        }
        chosen = vllm_kernels.choose_scaled_mm_linear_kernel(
            self.config, others, quantization="fp8_block_w8a8"
        )
        return vllm_kernels.init_fp8_linear_kernel(**vars(self.config), force_kernel=chosen)

    def apply_weights(
        self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        y = self._linear(x, self.weight_of(layer), bias, options=self._options)
        return y.to(self.config.out_dtype)

    def weight_of(self, layer: torch.nn.Module) -> tuple[Tensor, Tensor]:
        params = self._get_layer_params(layer)
        if self._is_in_blocks:
            return params.weight, params.block_scale
        return params.weight.t(), params.block_scale.view(-1, 1)  # vLLM holds those as [K, N]

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        a = octile.quantize(A) if A.dtype in DTYPES else (A, As)
        return octile.gemm(a, (B, Bs), out_dtype=self.config.out_dtype, options=self._options)


class OctileWeightOnlyFp8Kernel(OctileFp8Kernel):
    """For checkpoints that quantize no inputs. Octile has to cast those, so the user must ask."""

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        can, reason = super().can_implement(config)
        if can and not read_switch(CAST_SWITCH):
            return False, f"their inputs stay in 16 bits beside FP8 weights, unless {CAST_SWITCH}=1"
        return can, reason


class PackedLinear:
    """Packs a layer's weight and runs it, as one of vLLM's methods, schemes or kernels."""

    supports_pre_processed_weights = False

    def configure(self, format: Format) -> None:
        self.format, self._options = format, options_for(format)
        self._linear = octile.quantized_linear
        self._held: _weights.Held | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if _weights.is_packed(layer):
            return
        loaded = _weights.read(layer, "", self.format, getattr(layer, "logical_widths", ()))
        self._held = _weights.pack(layer, "", loaded)
        if self.format == NVFP4:  # as vLLM's methods
            layer.weight = getattr(layer, self._held.names[0])

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        assert self._held is not None
        return self._linear(x, self._held.as_stored(layer), bias, options=self._options)

    apply = apply_weights

    def weight_of(self, layer: torch.nn.Module) -> Any:
        """For `fused_mlp`, which takes FP4 as bytes only from a compiler."""
        assert self._held is not None
        is_compiling = torch.compiler.is_compiling()
        return self._held.as_stored(layer) if is_compiling else self._held.typed(layer)


class _MxKernel(_Kernel, PackedLinear):
    def __init__(self, config: Any) -> None:
        self.config = config
        self.configure(self.format)

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return True


class OctileMxfp4Kernel(_MxKernel, vllm_kernels.MxFp4LinearKernel):
    format = MXFP4


class OctileMxfp8Kernel(_MxKernel, vllm_kernels.Mxfp8LinearKernel):
    format = MXFP8
