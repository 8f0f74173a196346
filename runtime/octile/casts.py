"""Casts to and from block-scaled FP8. CUDA tensors run a kernel, CPU tensors the reference."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile import _traced
from octile._cast import spec as cast_spec
from octile._cast.launch import CastLauncher
from octile._cast.spec import CastSpec
from octile.reference import casts as reference
from octile.scaled import Block, Operand, Scaled

_MOST_LAUNCHERS = 4096
_launchers: dict[Hashable, CastLauncher] = {}


def quantize(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    column_major: bool | None = None,
    out: Operand | None = None,
) -> Scaled:
    """Casts `x [..., R, C]` to FP8, with one scale per block.

    Blocks (1, 128), (128, 1) and (128, 128) have float32 scales, with `scaling` "amax" (the
    default) or "pow2". The MX blocks (1, 32) and (32, 1) have E8M0 scales, with "rceil" (the
    default), "floor", "ceil" or "even". The data is column-major for (128, 1) and (32, 1) and
    row-major for the rest, unless `column_major` or the strides of `out` say otherwise.
    """
    if _traced.is_tracing():
        return _traced.quantize(x, block, dtype, scaling, column_major, out)
    if not _on_gpu(x):
        return reference.quantize(
            x, block, dtype=dtype, scaling=scaling, column_major=column_major, out=out
        )
    settings = (block, dtype, scaling, column_major)
    return Scaled(*_run(cast_spec.quantize, (x, out), settings))


def quantize_both(
    x: Tensor,
    block: Block = (1, 128),
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scaling: str | None = None,
    out: tuple[Operand, Operand] | None = None,
) -> tuple[Scaled, Scaled]:
    """Reads `x` once, for its row-major cast by `block` and column-major cast by the transpose."""
    if _traced.is_tracing():
        return _traced.quantize_both(x, block, dtype, scaling, out)
    if not _on_gpu(x):
        return reference.quantize_both(x, block, dtype=dtype, scaling=scaling, out=out)
    tensors = _run(cast_spec.quantize_both, (x, out), (block, dtype, scaling))
    return Scaled(tensors[0], tensors[1]), Scaled(tensors[2], tensors[3])


def silu_mul_quantize(
    x: Tensor,
    *,
    scaling: str | None = None,
    counts: Tensor | None = None,
    out: Operand | None = None,
) -> Scaled:
    """Casts `silu(gate) * up` to e4m3 in (1, 128) blocks, for `x [..., 2H]` with the gate first.

    With int32 `counts [G]`, `x` is `[G, M, 2H]`, and only the first `counts[g]` rows of group g
    are read and written.
    """
    if _traced.is_tracing():
        return _traced.silu_mul_quantize(x, scaling, counts, out)
    if not _on_gpu(x):
        return reference.silu_mul_quantize(x, scaling=scaling, counts=counts, out=out)
    return Scaled(*_run(cast_spec.silu_mul_quantize, (x, out, counts), (scaling,), counts))


def dequantize(q: Operand, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """`data * scale` in float32, rounded to `dtype`. The result is column-major if the data is."""
    if _traced.is_tracing():
        return _traced.dequantize(q, dtype)
    if not (isinstance(q, (tuple, list)) and q and _on_gpu(q[0])):
        return reference.dequantize(q, dtype)
    key = (_signature(q), dtype)
    source = _find(key) or cast_spec.dequantize(q, dtype)
    tensors = (*source.allocate(), *q)
    if isinstance(source, CastSpec):
        source = _keep(key, CastLauncher(source, tensors))
    source(tensors)
    return tensors[0]


def scale_dim0(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` columns in a row by its largest magnitude.

    Returns the row-major result in x's dtype, and the maxima row by row, as `[..., count, 1]`.
    """
    if _traced.is_tracing():
        return _traced.scale_dim0(x, block_size)
    if not _on_gpu(x):
        return reference.scale_dim0(x, block_size)
    data, maxima = _run(cast_spec.normalize, (x,), (block_size, 0))
    return data, maxima


def scale_dim1(x: Tensor, block_size: int = 32) -> tuple[Tensor, Tensor]:
    """Divides each run of `block_size` rows in a column by its largest magnitude.

    Returns the column-major result in x's dtype, and the maxima column by column, as
    `[..., count, 1]`.
    """
    if _traced.is_tracing():
        return _traced.scale_dim1(x, block_size)
    if not _on_gpu(x):
        return reference.scale_dim1(x, block_size)
    data, maxima = _run(cast_spec.normalize, (x,), (block_size, 1))
    return data, maxima


def _on_gpu(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_cuda


def _run(
    check: Callable[..., CastSpec],
    operands: tuple[Any, ...],
    settings: tuple[object, ...],
    counts: Tensor | None = None,
) -> Sequence[Tensor]:
    """Casts `operands[0]` into `operands[1]`, if there is one, or else into new tensors."""
    key = (check, settings, _signature(operands))
    source = _find(key) or check(*operands, *settings)
    out = operands[1] if len(operands) > 1 else None
    if out is None:
        results = source.allocate()
    else:
        results = out if isinstance(out[0], Tensor) else [*out[0], *out[1]]
    tensors = (operands[0], *results)
    if isinstance(source, CastSpec):
        source = _keep(key, CastLauncher(source, tensors))
    source(tensors, counts)
    return results


def _signature(operands: Sequence[object]) -> tuple[object, ...]:
    """All that the checks and the launch depend on, but for addresses."""
    parts: list[object] = []
    for operand in operands:
        if operand is None:
            parts.append(None)
        elif isinstance(operand, Tensor) and operand.layout is torch.strided:
            parts.append((operand.shape, operand.stride(), operand.dtype, operand.device))
        else:
            parts.append(_signature(operand) if isinstance(operand, (tuple, list)) else object)
    return tuple(parts)


def _find(key: Hashable) -> CastLauncher | None:
    try:
        return _launchers.get(key)
    except TypeError:  # a setting is unhashable, such as a list for a block
        return None


def _keep(key: Hashable, launcher: CastLauncher) -> CastLauncher:
    if len(_launchers) >= _MOST_LAUNCHERS:
        _launchers.clear()
    with contextlib.suppress(TypeError):
        _launchers[key] = launcher
    return launcher
