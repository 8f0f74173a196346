"""DeepGEMM's Hopper inference calls, under its names and argument order, on Octile's kernels."""
# ruff: noqa: F401

from octile.deep_gemm import _original, utils
from octile.deep_gemm._gemms import (
    fp8_gemm_nt,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from octile.deep_gemm._install import install
from octile.deep_gemm._settings import get_num_sms, get_pdl, set_num_sms, set_pdl
from octile.deep_gemm.utils.layout import (
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_recommended_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    get_tma_aligned_size,
    set_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout,
)
from octile.deep_gemm.utils.math import (
    align,
    ceil_div,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
)

# On Hopper, DeepGEMM's FP4 spellings take FP8 operands only.
fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__all__ = [name for name in dir() if not name.startswith("_")]
__getattr__ = _original.getter(__name__)
