"""What the public functions do under `torch.compile` and `torch.export`.

A traced call becomes one `torch.ops.octile` operator, whose kernel makes the same call with real
tensors. Dispatch thus happens at run time, and no graph depends on a size.
"""

from octile._traced.casts import (
    dequantize,
    quantize,
    quantize_both,
    scale_dim0,
    scale_dim1,
    silu_mul_quantize,
)
from octile._traced.gemms import gemm, grouped_gemm, k_grouped_gemm
from octile._traced.registry import is_tracing

__all__ = [
    "dequantize",
    "gemm",
    "grouped_gemm",
    "is_tracing",
    "k_grouped_gemm",
    "quantize",
    "quantize_both",
    "scale_dim0",
    "scale_dim1",
    "silu_mul_quantize",
]
