"""Runs a GEMM of any layout.

The first call with given shapes, strides and options is checked, packed and planned. Later ones
only fill in addresses, since the host's time is most of a small GEMM's. A call is remembered under
its exact key, and under a rough one that is cheaper to make and that a guard confirms.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from octile._gemm.args import gemm_args
from octile._gemm.call import Call, GemmSpec, check_call
from octile._gemm.memory import check_memory, span_bytes
from octile._gemm.start import Start, starter
from octile._native import abi
from octile._native.abi import Layout
from octile._native.guards import Guard, guard_for
from octile.dispatch import ask_plan, planned_calls
from octile.options import Options
from octile.reference.matmul import compute
from octile.scaled import Operand

MAX_CACHED = 4096
_increment_versions = torch._C._increment_version  # the public wrapper costs as much again


@dataclass(slots=True)
class _Prepared:
    start: Start
    spec: GemmSpec
    spans: tuple[int, ...]  # in bytes: a, its scale, b, its scale, the vector, out
    guard: Guard  # of the call's tensors


def run(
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
    """Takes the fields of `Call`, and builds one only if the call is new or needs a closer look."""
    vector = bias if groups is None else groups  # no layout has both
    key = None
    prepared: _Prepared | None = None
    try:
        (a_data, a_scale), (b_data, b_scale) = a, b
        a_at, a_scale_at = a_data.data_ptr(), a_scale.data_ptr()
        b_at, b_scale_at = b_data.data_ptr(), b_scale.data_ptr()
        vector_at = 0 if vector is None else vector.data_ptr()
        out_at = 0 if out is None else out.data_ptr()
        tensors: tuple[Tensor, ...] = (
            (a_data, a_scale, b_data, b_scale)
            if out is None
            else (a_data, a_scale, b_data, b_scale, out)
        )
        if vector is not None:
            tensors += (vector,)
        # fmt: off
        rough_key = (
            layout, alignment, expected_m, out_dtype, accumulate, options,
            a_data.numel(), b_data.numel(), vector is None, out is None,
            (a_at | a_scale_at | b_at | b_scale_at | vector_at | out_at) & 15 and (
                a_at & 15, a_scale_at & 15, b_at & 15, b_scale_at & 15, vector_at & 15, out_at & 15
            ),
        )
        # fmt: on
        prepared = planned_calls.get(rough_key)
        if prepared is None or not prepared.guard(*tensors):
            key = (rough_key, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
            prepared = planned_calls.get(key)
            if prepared is not None:
                _remember(rough_key, prepared)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        key = None  # the checks below name the fault

    if prepared is not None and out is not None:
        a_span, a_scale_span, b_span, b_scale_span, vector_span, out_span = prepared.spans
        if (
            -out_span < out_at - a_at < a_span
            or -out_span < out_at - a_scale_at < a_scale_span
            or -out_span < out_at - b_at < b_span
            or -out_span < out_at - b_scale_at < b_scale_span
            or -out_span < out_at - vector_at < vector_span
            or (out.requires_grad and torch.is_grad_enabled())
        ):
            prepared = None
    if prepared is None:
        rest = (alignment, expected_m, out, out_dtype, accumulate, options)
        return _run_checked(Call(layout, a, b, bias, groups, *rest), key)

    if out is None:
        out = a_data.new_empty(prepared.spec.out_shape, dtype=prepared.spec.out_dtype)
        out_at = out.data_ptr()
    else:
        _increment_versions((out,))
    prepared.start(out, a_at, a_scale_at, b_at, b_scale_at, out_at, vector_at)
    return out


def _run_checked(call: Call, key: object) -> Tensor:
    spec = check_call(call)
    check_memory(call)
    on_gpu, options = call.a[0].is_cuda, call.options
    if not on_gpu and not (options and (options.kernel or options.schedule or options.splits)):
        return compute(call, spec)
    out = call.out
    if out is None:
        out = call.a[0].new_empty(spec.out_shape, dtype=spec.out_dtype)
    parts = _split(call._replace(out=out), spec, out)
    if not on_gpu:  # only the library knows which choices can be forced
        for _, args in parts:
            ask_plan(args)
        return compute(call, spec)
    # All are planned before any starts, so a refusal leaves `out` as it was.
    guard = guard_for(
        [t for t in (*call.a, *call.b, call.out, call.bias, call.groups) if t is not None]
    )
    launches = [(_prepare(part, spec, args, guard), args) for part, args in parts]
    _increment_versions((out,))
    for prepared, args in launches:
        operands = (args.a.data, args.a.scale, args.b.data, args.b.scale)
        addresses = (*operands, args.out.data, args.bias or args.groups)
        prepared.start(out, *(address or 0 for address in addresses))
    if key is not None and len(launches) == 1:
        _remember(key, launches[0][0])
    return out


def _remember(key: object, prepared: _Prepared) -> None:
    if len(planned_calls) >= MAX_CACHED:
        planned_calls.clear()
    planned_calls[key] = prepared


def _split(call: Call, spec: GemmSpec, out: Tensor) -> list[tuple[Call, abi.GemmArgs]]:
    """The call as one launch, or as one per index of leading dimensions that don't merge."""
    if args := gemm_args(call, spec, out):
        return [(call, args)]
    return [
        launch
        for data, scale, part in zip(*call.a, out, strict=True)
        for launch in _split(call._replace(a=(data, scale), out=part), spec, part)
    ]


def _prepare(call: Call, spec: GemmSpec, args: abi.GemmArgs, guard: Guard) -> _Prepared:
    device = call.a[0].get_device()
    with torch.cuda.device(device):
        args.workspace_bytes = ask_plan(args).workspace_bytes
    tensors = (*call.a, *call.b, call.bias if call.groups is None else call.groups, call.out)
    spans = tuple(0 if tensor is None else span_bytes(tensor) for tensor in tensors)
    return _Prepared(starter(args, device), spec, spans, guard)
