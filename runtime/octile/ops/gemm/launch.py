"""Runs a GEMM of any layout."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from octile._native import abi
from octile._native.abi import Layout
from octile._native.launch import Launch, repeat
from octile.dispatch import ask_plan
from octile.groups import as_int32
from octile.ops.gemm.args import gemm_args
from octile.ops.gemm.call import Call, GemmSpec, check_call
from octile.ops.gemm.memory import check_memory
from octile.options import Options
from octile.scaled import Operand, Scaled, scale_grid

Reference = Callable[[Call, GemmSpec], Tensor]


def run(
    reference: Reference,
    layout: Layout,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    groups: Tensor | None,
    alignment: int,
    expected_m: int | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
    options: Options | None,
) -> Tensor:
    """Takes the fields of `Call`, and builds one only if the call is new or needs a closer look.

    `reference` computes the result for CPU tensors.
    """
    vector = bias  # no layout has both it and groups
    if groups is not None:
        vector = groups = as_int32(groups)
    try:
        (a_data, a_scale), (b_data, b_scale) = a, b
        # fmt: off
        key = (
            layout, alignment, expected_m, out_dtype, accumulate, options,
            a_data.numel(), b_data.numel(), vector is None, out is None,
        )
        # fmt: on
    except (AttributeError, TypeError, ValueError):
        key = None  # the checks name the fault
    else:
        tensors: tuple[Tensor, ...] = (a_data, a_scale, b_data, b_scale)
        if vector is not None:
            tensors += (vector,)
        if out is not None:
            tensors += (out,)
        if results := repeat(key, tensors):
            return results[0]
    rest = (alignment, expected_m, out, out_dtype, accumulate, options)
    return _run_checked(reference, Call(layout, a, b, bias, groups, *rest), key)


def _run_checked(reference: Reference, call: Call, key: Hashable) -> Tensor:
    spec = check_call(call)
    check_memory(call)
    on_gpu, options = call.a[0].is_cuda, call.options
    if not on_gpu and not (options and options.forces_a_plan()):
        return reference(call, spec)
    out = call.out
    if out is None:
        out = call.a[0].new_empty(spec.out_shape, dtype=spec.out_dtype)
    parts = _split(call, spec, out)
    if not on_gpu:  # only the library knows which choices can be forced
        _workspace_bytes(parts, stream=0)
        return reference(call, spec)
    fields = ("a.data", "a.scale", "b.data", "b.scale", "bias", "groups")
    given = zip(fields, (*call.a, *call.b, call.bias, call.groups), strict=True)
    inputs = {field: tensor for field, tensor in given if tensor is not None}
    Launch(
        abi.library().octile_gemm,
        parts[0],
        inputs,
        {"out.data": out},
        allocates=call.out is None,
        workspace_bytes=functools.partial(_workspace_bytes, parts),
        shifts=[_shift(parts[0], args, len(inputs)) for args in parts] if len(parts) > 1 else (),
    ).first(key, [*inputs.values(), out])
    return out


def _split(call: Call, spec: GemmSpec, out: Tensor) -> list[abi.GemmArgs]:
    """The call as one launch, or as one per index of leading dimensions that don't merge."""
    if args := gemm_args(call, spec, out):
        return [args]
    data, scale = call.a
    parts = zip(data, scale_grid(Scaled(data, scale), spec.blocks[0]), out, strict=True)
    return [
        args
        for data, scale, part in parts
        for args in _split(call._replace(a=(data, scale)), spec, part)
    ]


def _workspace_bytes(parts: list[abi.GemmArgs], stream: int) -> int:
    """All are planned before any starts, so a refusal leaves `out` as it was."""
    return max(ask_plan(abi.on_stream(args, stream)).workspace_bytes for args in parts)


def _shift(first: abi.GemmArgs, part: abi.GemmArgs, inputs: int) -> list[int]:
    """The parts of a split call differ only in the addresses of `a`, its scale and the output."""
    a = [part.a.data - first.a.data, part.a.scale - first.a.scale]
    return [*a, *[0] * (inputs - 2), part.out.data - first.out.data]
