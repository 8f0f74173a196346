"""Runs a cast: by a kernel for CUDA tensors, and else by the reference."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, increment_versions, repeat
from octile._native.memory import check_not_lazy
from octile.activation import pack_activation
from octile.formats import PAIR_FORMATS, Quantized, Weight, read
from octile.ops.cast import reference
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.spec import CastSpec, Op, maxima_by_block
from octile.ops.cast.weights import can_dequantize_packed, prepare_dequantize_packed
from octile.scaled import WHOLE, scale_shape

_OUTPUT_FIELDS = ("data", "scale", "second_data", "second_scale")

# A leading dimension: its size, and its stride in each tensor.
Dimension = tuple[int, list[int]]


def run(
    check: Callable[..., CastSpec], inputs: tuple[Any, ...], out: object, settings: tuple[Any, ...]
) -> Sequence[Tensor]:
    """The flat results of a cast. `check` takes x, `out`, the settings, and the other inputs."""
    x = inputs[0]
    if not (isinstance(x, Tensor) and x.is_cuda):
        return reference.compute(check(x, out, *settings, *inputs[1:]))
    tensors = inputs if out is None else inputs + _flat(out)
    key = (check, x.numel(), settings, len(inputs), len(tensors))
    return repeat(key, tensors) or prepare(check(x, out, *settings, *inputs[1:])).first(key)


def run_norm(
    out: object, residual: Tensor | None, x: Tensor, weight: Tensor, eps: float, scaling: str | None
) -> tuple[Tensor, ...]:
    """The launch counts the residual as an input, since the caller owns it even without `out`."""
    inputs = (x, weight) if residual is None else (x, weight, residual)
    results = run(cast_spec.rms_norm_quantize, inputs, out, (eps, scaling))
    if residual is not None:
        increment_versions((residual,))
    return tuple(results)


def run_dequantize(q: Weight, dtype: torch.dtype) -> Tensor:
    tensors = (*q,) if isinstance(q, (tuple, list, Quantized)) else ()
    if not (tensors and isinstance(tensors[0], Tensor) and tensors[0].is_cuda):
        return reference.dequantize(q, dtype)
    key: Any = ("dequantize", tensors[0].numel(), type(q), dtype)
    if results := repeat(key, tensors):
        return results[0]
    if launch := prepare_dequantize(q, dtype):
        return launch.first(key)[0]
    if (weight := read("q", q)).is_packed and type(weight) in PAIR_FORMATS:
        return run_dequantize(weight.unpack(), dtype)
    return reference.dequantize(q, dtype)


def prepare_dequantize(q: Weight, dtype: torch.dtype) -> Launch | None:
    """None if no kernel reads `q` as it lies."""
    spec = cast_spec.dequantize(q, dtype)
    if not spec.format.is_packed:
        return prepare(spec) if spec.format in PAIR_FORMATS else None
    packed = read("q", q)
    return prepare_dequantize_packed(packed, dtype) if can_dequantize_packed(packed) else None


def _flat(out: object) -> tuple[Any, ...]:
    """The tensors of a pair or of two. For all else `repeat` declines, and the checks name it."""
    if not (isinstance(out, (tuple, list)) and len(out) == 2):
        return (None,)
    first, second = out
    return (first, second) if isinstance(first, Tensor) else _flat(first) + _flat(second)


def prepare(spec: CastSpec) -> Launch:
    if "residual" in spec.inputs:
        check_not_lazy("residual", spec.inputs["residual"])
    outputs = named_outputs(spec)
    args, shifts = cast_args(spec, outputs)
    return Launch(
        abi.library().octile_cast if spec.eps is None else abi.library().octile_rms_norm_quantize,
        args,
        {name if name == "counts" else f"{name}.data": each for name, each in spec.inputs.items()},
        {f"{name}.data": each for name, each in outputs.items()},
        allocates=not spec.out,
        checks_overlap=True,
        shifts=shifts,
    )


def named_outputs(spec: CastSpec) -> dict[str, Tensor]:
    """By their fields in the library's struct."""
    fields = ("x",) if spec.op == Op.DEQUANTIZE else _OUTPUT_FIELDS
    return dict(zip(fields, spec.outputs(), strict=False))


def cast_args(
    spec: CastSpec, outputs: dict[str, Tensor]
) -> tuple[abi.CastArgs | abi.RmsNormArgs, list[list[int]]]:
    """The struct without its pointers, and the `shifts` of its launches if it takes several."""
    matrices = {name: each for name, each in (spec.inputs | outputs).items() if name != "counts"}
    block, shape = spec.block, matrices["data" if spec.op == Op.SILU_MUL_QUANTIZE else "x"].shape
    if spec.op == Op.NORMALIZE:
        matrices["scale"] = maxima_by_block(matrices["scale"], shape, block)
    elif block[0] == WHOLE:
        # The library reads the scale of a column or a matrix as blocks' scales, with strides of 0.
        grid = spec.format(**spec.inputs).with_block(block).with_scale_grid().scale
        block = (128, 128 if block[1] == WHOLE else 1)
        matrices["scale"] = grid.expand(scale_shape(shape, block))
    if spec.eps is None:
        args = abi.CastArgs(op=spec.op, activation=pack_activation(spec.activation))
        args.block_rows, args.block_cols = block
    else:
        args = abi.RmsNormArgs(eps=spec.eps)
        matrices["weight"] = matrices["weight"].expand(shape)
    *loops, outer, batch = leading_dimensions([*matrices.values()])
    args.rows, args.cols, args.batch, args.outer = *shape[-2:], batch[0], outer[0]
    args.scaling = abi.SCALING_CODES[spec.scaling]
    for i, (name, tensor) in enumerate(matrices.items()):
        strides = (*tensor.stride()[-2:], batch[1][i], outer[1][i])
        setattr(args, name, abi.CastTensor(None, *strides, abi.dtype_code(tensor.dtype)))
    if not matrices["data"].numel():
        args.batch, loops = 0, []
    return args, [*_shifts(loops, [*matrices.values()])] if loops else []


def leading_dimensions(tensors: Sequence[Tensor]) -> list[Dimension]:
    """Two or more, merged where every tensor allows it. The library takes the last two."""
    merged: list[Dimension] = []
    for axis, size in enumerate(tensors[0].shape[:-2]):
        strides = [tensor.stride(axis) for tensor in tensors]
        if merged and merged[-1][1] == [size * stride for stride in strides]:
            merged[-1] = (merged[-1][0] * size, strides)
        elif size != 1:
            merged.append((size, strides))
    return [(1, [0] * len(tensors))] * (2 - len(merged)) + merged


def _shifts(loops: Sequence[Dimension], tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """For each index of the dimensions that the struct has no room for, each tensor's offset."""
    for index in itertools.product(*(range(size) for size, _ in loops)):
        pairs = list(zip(index, loops, strict=True))
        yield [
            sum(at * strides[i] for at, (_, strides) in pairs) * tensor.element_size()
            for i, tensor in enumerate(tensors)
        ]
