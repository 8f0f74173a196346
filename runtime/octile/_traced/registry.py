"""Defines the `torch.ops.octile` operators, and tells when a call must go through them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from octile.scaled import Operand, Scaled, as_scaled

_LIBRARY = torch.library.Library("octile", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_dispatch_mode = torch._C._get_dispatch_mode
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def is_tracing() -> bool:
    """Whether this thread is recording a graph, so that its tensors have no memory.

    `torch.compiler.is_compiling` would not do: it is also true on every other thread.
    """
    return _is_dynamo_compiling() or _dispatch_mode(_FAKE_MODE) is not None


def is_watched(*tensors: torch.Tensor) -> bool:
    """Whether a mode, a transform or a subclass follows each operator, and would miss a launch."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or any(type(tensor) not in _PLAIN_TYPES for tensor in tensors)
    )


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting` is also true under `torch.compile`."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def as_pair(name: str, operand: Operand) -> Scaled:
    """Leaves the tensors' checks to the kernel: Dynamo bans some of them in a backward pass."""
    if isinstance(operand, (tuple, list)) and len(operand) == 2:
        return Scaled(operand[0], operand[1])
    return as_scaled(name, operand)  # raises


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> None:
    """Defines an operator. It records no gradient without `backward`: what saves, and what runs."""
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        save, run = backward
        torch.library.register_autograd(f"octile::{name}", run, setup_context=save, lib=_LIBRARY)
    torch.library.register_fake(f"octile::{name}", fake, lib=_LIBRARY)


def define_differentiable(schema: str, function: Callable[..., Any]) -> None:
    """Defines an operator that just calls `function`, for `torch.export`.

    Export keeps such an operator whole, where it would drop an `autograd.Function`'s backward.
    """
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def define_out(schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an operator that writes into its arguments and returns nothing."""

    def discard_result(*arguments: Any) -> None:
        kernel(*arguments)

    define(schema, discard_result, lambda *arguments: None)
