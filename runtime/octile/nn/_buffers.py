"""Float32 buffers into which a backward pass adds a weight's gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octile._native.memory import check_not_lazy, is_unit_stride, overlaps_itself
from octile.errors import ArgumentError, UnsupportedError
from octile.ops.tracing import check_local, is_exporting, is_transformed
from octile.scaled import check_devices, check_shaped

# Where a weight's gradient goes: to a new tensor of this type, into this buffer, or nowhere.
Target = torch.dtype | Tensor | None


def call_with_buffers(
    function: Callable[..., Tensor], buffers: dict[str, tuple[Tensor | None, Tensor]], *rest: Any
) -> Tensor:
    """Calls `function(*rest, *buffers)`. `buffers` has each one, by its name, with its weight.

    The call stays out of compiled graphs, which would not let other steps write a saved tensor.
    """
    if is_exporting() or is_transformed():
        raise UnsupportedError(
            f"{' and '.join(buffers)} can't be written under torch.export, torch.func or "
            "forward-mode AD; leave that out, and read the weight's own gradient"
        )
    if torch.compiler.is_dynamo_compiling():
        y: Tensor = torch.compiler.disable(call_with_buffers)(function, buffers, *rest)
        return y
    for name, (buffer, weight) in buffers.items():
        if buffer is not None:
            _check(name, buffer, weight)
    return function(*rest, *[buffer for buffer, _ in buffers.values()])


def target_of(ctx: Any, index: int, dtype: torch.dtype, buffer: Tensor | None) -> Target:
    """For a function's argument at `index`, before which it has only tensors."""
    if not ctx.needs_input_grad[index]:
        return None
    if buffer is None:
        return dtype
    try:  # a pass that asks only for other gradients must leave the buffer alone
        return buffer if torch._C._will_engine_execute_node(ctx.next_functions[index][0]) else None
    except RuntimeError:  # torch.autograd.grad asks for this weight's gradient, so it gets it
        return dtype


def _check(name: str, buffer: Tensor, weight: Tensor) -> None:
    check_shaped(name, buffer, (torch.float32,), weight.shape, "that of its weight")
    check_local(name, buffer)
    check_devices("weight", {"weight": weight, name: buffer})
    check_not_lazy(name, buffer)
    if buffer.requires_grad:
        raise ArgumentError(f"{name} requires grad, but is only added into; pass {name}.detach()")
    if not is_unit_stride(buffer) or overlaps_itself(buffer):
        raise ArgumentError(
            f"{name} has strides {buffer.stride()}, but its rows must be contiguous and apart; "
            "pass a contiguous tensor"
        )
