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
from octile.deep_gemm.utils import *  # noqa: F403
from octile.deep_gemm.utils.layout import transform_sf_into_required_layout

# On Hopper, DeepGEMM's FP4 spellings take FP8 operands only.
fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__all__ = [name for name in dir() if not name.startswith("_")]
__getattr__ = _original.getter(__name__)
