"""The kernels that peers and yardsticks need beside their own. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

from octile import Scaled
from octile.tune.problems import BLOCK

_BLOCKS_PER_PROGRAM = 16
_BLOCK_WORDS = 4096


def cast_choices(source: torch.Tensor, rows: torch.Tensor, out: Scaled, gated: bool) -> None:
    """Writes the `rows [tokens, top_k]` of `out`, whose scales are column-major.

    Each gets its token's row of `source`, or if `gated` the activation of its own row there.
    This is the cast around DeepGEMM's grouped GEMMs: it casts each token once, and skips padding.
    """
    copies = 1 if gated else rows.shape[1]
    row_blocks = out.scale.shape[-1]
    blocks = rows.numel() // copies * row_blocks
    _cast_choices[(triton.cdiv(blocks, _BLOCKS_PER_PROGRAM),)](
        source,
        rows,
        out.data,
        out.scale,
        blocks,
        out.data.shape[-2],
        ROW_BLOCKS=row_blocks,
        COPIES=copies,
        GATED=gated,
        BLOCKS=_BLOCKS_PER_PROGRAM,
        BLOCK=BLOCK,
    )


@triton.jit(do_not_specialize=["blocks", "group_rows"])
def _cast_choices(  # type: ignore[no-untyped-def]
    source,
    rows,
    data,
    scale,
    blocks,
    group_rows,
    ROW_BLOCKS: tl.constexpr,
    COPIES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    width: tl.constexpr = ROW_BLOCKS * BLOCK
    index = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    live = index < blocks
    item, block = index // ROW_BLOCKS, index % ROW_BLOCKS  # a token, or if gated a choice
    columns = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    # Loaded before any store, so that their latencies overlap.
    targets = ()  # type: tuple
    for copy in tl.static_range(COPIES):
        targets += (tl.load(rows + item * COPIES + copy, live),)
    if GATED:
        gates = source + targets[0][:, None] * (2 * width) + columns
        gate = tl.load(gates, live[:, None]).to(tl.float32)
        values = gate * tl.sigmoid(gate) * tl.load(gates + width, live[:, None]).to(tl.float32)
    else:
        values = tl.load(source + item[:, None] * width + columns, live[:, None]).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448.0
    cast = (values * (1.0 / step)[:, None]).to(data.dtype.element_ty)
    for copy in tl.static_range(COPIES):
        row = targets[copy]
        tl.store(data + row[:, None] * width + columns, cast, live[:, None])
        within = row.to(tl.int32) % group_rows
        tl.store(scale + (row - within) * ROW_BLOCKS + block * group_rows + within, step, live)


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
