"""The casts around DeepGEMM's grouped GEMMs. Each token is cast once, and padding is skipped."""

import torch
import triton
import triton.language as tl

from benchmarks.workloads.layer import BLOCK
from octile import Scaled

_BLOCKS_PER_PROGRAM = 16


def cast_choices(source: torch.Tensor, rows: torch.Tensor, out: Scaled, gated: bool) -> None:
    """Writes the `rows [tokens, top_k]` of `out`, whose scales are column-major.

    Each gets its token's row of `source`, or if `gated` the activation of its own row there.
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
