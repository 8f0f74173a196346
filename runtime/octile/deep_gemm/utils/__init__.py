"""The helpers that callers import from `deep_gemm.utils` and its two modules."""
# ruff: noqa: F401

from octile.deep_gemm import _original
from octile.deep_gemm.utils import layout, math
from octile.deep_gemm.utils.layout import (
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_tensor,
    get_recommended_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    get_tma_aligned_size,
    set_mk_alignment_for_contiguous_layout,
)
from octile.deep_gemm.utils.math import (
    align,
    ceil_div,
    per_block_cast_to_fp8,
    per_token_cast_to_fp8,
)

__all__ = [name for name in dir() if not name.startswith("_")]
__getattr__ = _original.getter(__name__)
