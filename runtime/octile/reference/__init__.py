"""Every operation in plain PyTorch, with the kernels' checks and results. CPU tensors run these."""

from octile.reference.casts import dequantize as dequantize
from octile.reference.casts import quantize as quantize
from octile.reference.casts import quantize_both as quantize_both
from octile.reference.casts import scale_dim0 as scale_dim0
from octile.reference.casts import scale_dim1 as scale_dim1
from octile.reference.casts import silu_mul_quantize as silu_mul_quantize
from octile.reference.matmul import gemm as gemm
from octile.reference.matmul import grouped_gemm as grouped_gemm
from octile.reference.matmul import k_grouped_gemm as k_grouped_gemm
from octile.reference.moe import fused_moe as fused_moe
from octile.reference.norm import rms_norm_quantize as rms_norm_quantize
from octile.reference.packing import pack as pack
