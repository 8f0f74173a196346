"""A kernel that does nothing but read a tensor."""

import torch
import triton
import triton.language as tl

_BLOCK_WORDS = 4096


@triton.jit
def _block_maxima(words: tl.tensor, maxima: tl.tensor, count: int, block: tl.constexpr) -> None:
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(words + offsets, mask=offsets < count, other=0)
    tl.store(maxima + tl.program_id(0), tl.max(values, axis=0))


def read(words: torch.Tensor) -> torch.Tensor:
    """Reads fewer than 2^31 words. It keeps each block's maximum, so that no load is dropped."""
    maxima = words.new_empty(triton.cdiv(len(words), _BLOCK_WORDS))
    _block_maxima[(len(maxima),)](words, maxima, len(words), _BLOCK_WORDS, num_warps=8)
    return maxima
