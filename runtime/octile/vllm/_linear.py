"""Block-FP8 linear layers, at every number of rows."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)

import octile
from octile.vllm._common import DTYPES, device_obstacle, log_choice, options


class OctileLinearKernel(Fp8BlockScaledMMLinearKernel):
    apply_input_quant = False  # Octile's own cast lets the GEMM start early

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._options, self._linear = options(), octile.quantized_linear

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `can_implement` gives the reason, and logs it

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        obstacle = device_obstacle() or _obstacle(config)
        log_choice(f"{'some ' * bool(obstacle)}block-FP8 linear layers", obstacle)
        return obstacle is None, obstacle

    def apply_weights(
        self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        params = self._get_layer_params(layer)
        return self._multiply(x, params.weight, params.block_scale, bias)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        if A.dtype in DTYPES:
            return self._multiply(A, B, Bs, None)
        return octile.gemm((A, As), (B, Bs), out_dtype=self.config.out_dtype, options=self._options)

    def _multiply(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.config.out_dtype
        if self._options is None:
            return self._linear(x, (weight, scale), bias).to(dtype)
        a = octile.quantize(x)
        return octile.gemm(a, (weight, scale), bias=bias, out_dtype=dtype, options=self._options)


def _obstacle(config: Any) -> str | None:
    inputs, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    if inputs.static:
        return "their inputs have static scales"
    if tuple(weights.group_shape) != (128, 128):
        return f"their blocks are {tuple(weights.group_shape)}, not (128, 128)"
    if config.weight_shape[1] % 16:
        return "their input size is not a multiple of 16"
    if not {config.input_dtype, config.out_dtype} <= {*DTYPES}:
        return f"they take {config.input_dtype} and give {config.out_dtype}"
    return None
