"""The casts of CUDA tensors, with the signatures of `octile.reference`."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.activation import Activation
from octile.formats import PAIR_FORMATS, Weight, read
from octile.groups import as_int32
from octile.ops.cast import reference
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.args import TENSOR_FIELDS, cast_args, shifts
from octile.ops.cast.spec import CastSpec, Op
from octile.scaled import Block, Operand, Scaled


def quantize(
    x: Tensor,
    block: Block,
    *,
    dtype: torch.dtype,
    scaling: str | None,
    column_major: bool | None,
    out: Operand | None,
) -> Scaled:
    key = ("quantize", x.numel(), block, dtype, scaling, column_major, out is None)
    results = repeat(key, (x,) if out is None else (x, *pair_of(out))) or launch(
        cast_spec.quantize(x, out, block, dtype, scaling, column_major), (x,), out, key
    )
    return Scaled(*results)


def quantize_both(
    x: Tensor,
    block: Block,
    *,
    dtype: torch.dtype,
    scaling: str | None,
    out: tuple[Operand, Operand] | None,
) -> tuple[Scaled, Scaled]:
    key = ("quantize_both", x.numel(), block, dtype, scaling, out is None)
    given = None if out is None else [tensor for pair in pair_of(out) for tensor in pair_of(pair)]
    tensors = repeat(key, (x, *(given or ()))) or launch(
        cast_spec.quantize_both(x, out, block, dtype, scaling), (x,), given, key
    )
    return Scaled(tensors[0], tensors[1]), Scaled(tensors[2], tensors[3])


def silu_mul_quantize(
    x: Tensor,
    *,
    activation: Activation | None,
    scaling: str | None,
    counts: Tensor | None,
    out: Operand | None,
) -> Scaled:
    inputs = (x,) if counts is None else (x, as_int32(counts))
    key = ("silu_mul_quantize", x.numel(), activation, scaling, counts is None, out is None)
    tensors = inputs if out is None else (*inputs, *pair_of(out))
    results = repeat(key, tensors) or launch(
        cast_spec.silu_mul_quantize(x, out, counts, scaling, activation), inputs, out, key
    )
    return Scaled(*results)


def dequantize(q: Weight, dtype: torch.dtype) -> Tensor:
    tensors = (*q,)
    key: Any = ("dequantize", tensors[0].numel(), type(q), dtype)
    if results := repeat(key, tensors):
        return results[0]
    spec = cast_spec.dequantize(q, dtype)
    if spec.format not in PAIR_FORMATS:  # the kernel reads only these
        return reference.dequantize(q, dtype)
    if spec.format.is_packed:
        return dequantize(read("q", q).unpack(), dtype)
    return launch(spec, tensors, None, key)[0]


def scale_dim0(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    return _normalize(x, block_size, 0)


def scale_dim1(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    return _normalize(x, block_size, 1)


def _normalize(x: Tensor, block_size: int, dim: int) -> tuple[Tensor, Tensor]:
    key = ("normalize", x.numel(), block_size, dim)
    data, maxima = repeat(key, (x,)) or launch(
        cast_spec.normalize(x, block_size, dim), (x,), None, key
    )
    return data, maxima


def pair_of(pair: Any) -> Sequence[Any]:
    """The pair; or else placeholders that `repeat` declines, so that the checks name the fault."""
    return pair if isinstance(pair, (tuple, list)) and len(pair) == 2 else (None, None)


def launch(
    spec: CastSpec, inputs: Sequence[Tensor], out: Sequence[Tensor] | None, key: Hashable
) -> Sequence[Tensor]:
    """Runs a checked cast into `out` or into new tensors, and remembers it under `key`."""
    results = out or spec.allocate()
    if spec.op == Op.DEQUANTIZE:
        matrices, fields = [*results, *inputs], ["data.data", "scale.data", "x.data"]
    else:
        matrices = [inputs[0], *results]
        fields = ["x.data", "counts"][: len(inputs)]
        fields += [f"{name}.data" for name in TENSOR_FIELDS[1 : len(matrices)]]
    args, loops = cast_args(spec, matrices)
    if not matrices[1].numel():
        args.batch, loops = 0, []
    tensors = [*inputs, *results]
    named = list(zip(fields, tensors, strict=True))
    places = [TENSOR_FIELDS.index(field.removesuffix(".data")) for field in fields if loops]
    Launch(
        abi.library().octile_cast,
        args,
        dict(named[: len(inputs)]),
        dict(named[len(inputs) :]),
        allocates=out is None,
        checks_overlap=True,
        shifts=shifts(loops, [(i, matrices[i]) for i in places]),
    ).first(key, tensors)
    return results
