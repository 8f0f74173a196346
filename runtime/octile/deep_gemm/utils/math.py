"""DeepGEMM's two casts, each as one kernel with `octile.quantize`'s numerics, and its rounding."""

import torch
from torch import Tensor

import octile
from octile.deep_gemm import _original
from octile.errors import ArgumentError, UnsupportedError
from octile.scaled import FLOAT_DTYPES, Block, Scaled, check_tensor, round_up, scale_shape


def ceil_div(x: int, y: int) -> int:
    return align(x, y) // y


def align(x: int, y: int) -> int:
    """`x` rounded up to a multiple of `y`."""
    return round_up(x, y)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Scaled:
    """Casts a matrix with 1x128 blocks. `use_ue8m0` rounds the scales up to powers of two."""
    if use_packed_ue8m0:
        raise UnsupportedError("use_packed_ue8m0 is for Blackwell; Hopper takes float32 scales")
    return _cast(x, (1, gran_k), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = 128) -> Scaled:
    """Casts a matrix with 128x128 blocks. `use_ue8m0` rounds the scales up to powers of two."""
    return _cast(x, (gran_k, gran_k), use_ue8m0)


def _cast(x: Tensor, block: Block, use_ue8m0: bool) -> Scaled:
    if block[1] != 128:
        raise UnsupportedError(f"gran_k is {block[1]}, but Hopper's GEMMs take blocks of 128")
    check_tensor("x", x, FLOAT_DTYPES)
    if x.dim() != 2:
        raise ArgumentError(f"x has shape {tuple(x.shape)}, but must be a matrix")
    # Both results are contiguous, as DeepGEMM's are: its callers take views of them.
    data = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(scale_shape(x.shape, block), dtype=torch.float32)
    return octile.quantize(x, block, scaling="pow2" if use_ue8m0 else "amax", out=(data, scale))


__getattr__ = _original.getter(__name__)
