"""The RMS norm and its cast for CUDA tensors, with the signature of `octile.reference`."""

import ctypes
from collections.abc import Mapping

import torch
from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile._native.memory import is_lazy
from octile.errors import ArgumentError
from octile.ops.cast import spec as cast_spec
from octile.ops.cast.args import Dimension, leading_dimensions, shifts
from octile.ops.cast.launch import pair_of
from octile.scaled import Operand, Scaled


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None,
    scaling: str | None,
    out: Operand | None,
) -> Scaled:
    # The residual counts as an input, since the caller owns it even without `out`.
    inputs = (x, weight) if residual is None else (x, weight, residual)
    key = ("rms_norm_quantize", x.numel(), eps, scaling, residual is None, out is None)
    results = repeat(key, inputs if out is None else (*inputs, *pair_of(out)))
    if results is None:
        spec = cast_spec.rms_norm_quantize(x, out, weight, eps, residual, scaling)
        if residual is not None and is_lazy(residual):
            raise ArgumentError(
                "residual is a negated view or a ZeroTensor, whose memory doesn't hold its values; "
                "pass an ordinary tensor"
            )
        results = out or spec.allocate()
        read = dict(zip(("x", "weight", "residual"), inputs, strict=False))
        written = dict(zip(("data", "scale"), results, strict=True))
        args, loops = norm_args(read | written, eps, spec.scaling)
        Launch(
            abi.library().octile_rms_norm_quantize,
            args,
            {f"{name}.data": tensor for name, tensor in read.items()},
            {f"{name}.data": tensor for name, tensor in written.items()},
            allocates=out is None,
            checks_overlap=True,
            shifts=shifts(loops, list(enumerate([*inputs, *results]))),
        ).first(key, [*inputs, *results])
    if residual is not None:
        torch.autograd.graph.increment_version(residual)
    return Scaled(*results)


def norm_args(
    tensors: Mapping[str, Tensor], eps: float, scaling: str | None
) -> tuple[abi.RmsNormArgs, list[Dimension]]:
    """The struct without its pointers, and the leading dimensions that it has no room for."""
    x = tensors["x"]
    matrices = {**tensors, "weight": tensors["weight"].expand(x.shape)}
    *others, outer, batch = leading_dimensions(list(matrices.values()))
    args = abi.RmsNormArgs(ctypes.sizeof(abi.RmsNormArgs), *x.shape[-2:], batch[0], outer[0])
    args.scaling, args.eps = abi.SCALING_CODES[scaling], eps
    for i, (name, tensor) in enumerate(matrices.items()):
        strides = (*tensor.stride()[-2:], batch[1][i], outer[1][i])
        setattr(args, name, abi.CastTensor(None, *strides, abi.dtype_code(tensor.dtype)))
    if not x.numel():
        args.batch, others = 0, []
    return args, others
