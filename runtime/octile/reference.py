"""Every operation in plain PyTorch, with the kernels' checks and results. CPU tensors run these."""

from octile.ops.cast.reference import dequantize as dequantize
from octile.ops.cast.reference import quantize as quantize
from octile.ops.cast.reference import quantize_both as quantize_both
from octile.ops.cast.reference import rms_norm_quantize as rms_norm_quantize
from octile.ops.cast.reference import scale_dim0 as scale_dim0
from octile.ops.cast.reference import scale_dim1 as scale_dim1
from octile.ops.cast.reference import silu_mul_quantize as silu_mul_quantize
from octile.ops.gemm.reference import gemm as gemm
from octile.ops.gemm.reference import grouped_gemm as grouped_gemm
from octile.ops.gemm.reference import k_grouped_gemm as k_grouped_gemm
from octile.ops.mlp.reference import fused_mlp as fused_mlp
from octile.ops.moe.reference import fused_moe as fused_moe
from octile.ops.pack import reference_pack
from octile.ops.router.reference import rms_norm_select_experts as rms_norm_select_experts
from octile.ops.router.reference import select_experts as select_experts

pack = reference_pack
