"""Runs block-FP8 linear layers, at every number of rows."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as vllm_kernels
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.utils import replace_parameter

import octile
from octile.vllm._common import (
    DTYPES,
    options,
    unsupported_device_reason,
    unsupported_scales_reason,
)


def unsupported_reason(config: Any, layer: torch.nn.Module | None = None) -> str | None:
    """Why an FP8 linear layer stays with vLLM. Pass `layer` once its model is built."""
    if reason := unsupported_scales_reason(*config.weight_quant_key.scale.group_shape):
        return reason
    if config.activation_quant_key.scale.static:
        return "their inputs have static scales"
    if config.weight_shape[1] % 16:
        return "their input size is not a multiple of 16"
    if not {config.input_dtype, config.out_dtype} <= {*DTYPES}:
        return f"they take {config.input_dtype} and give {config.out_dtype}"
    if getattr(layer, "is_bmm", False):
        return "the model multiplies their weights itself"
    return unsupported_device_reason()


class OctileLinearKernel(Fp8BlockScaledMMLinearKernel):
    """Keeps the checkpoint's weights, in the shapes and types that vLLM's kernels leave."""

    apply_input_quant = False  # Octile casts the input itself, which lets the GEMM start early

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._options, self._linear = options(), octile.quantized_linear
        octile.kernels()  # a library that cannot load fails now, and not inside a CUDA graph

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `can_implement` checks the device too

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        reason = unsupported_reason(config)
        return reason is None, reason

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        # A model marks its layers after vLLM has chosen their kernels, so Octile decides again.
        if unsupported_reason(self.config, layer):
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
            platform: [kernel for kernel in kernels if kernel is not OctileLinearKernel]
            for platform, kernels in vllm_kernels._POSSIBLE_FP8_BLOCK_KERNELS.items()
        }
        chosen = vllm_kernels.choose_scaled_mm_linear_kernel(
            self.config, others, quantization="fp8_block_w8a8"
        )
        return vllm_kernels.init_fp8_linear_kernel(**vars(self.config), force_kernel=chosen)

    def apply_weights(
        self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        params = self._get_layer_params(layer)
        weight, dtype = (params.weight, params.block_scale), self.config.out_dtype
        if self._options is None:
            return self._linear(x, weight, bias).to(dtype)
        a = octile.quantize(x)
        return octile.gemm(a, weight, bias=bias, out_dtype=dtype, options=self._options)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        a = octile.quantize(A) if A.dtype in DTYPES else (A, As)
        return octile.gemm(a, (B, Bs), out_dtype=self.config.out_dtype, options=self._options)
