"""Defines the `torch.ops.octile` operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from octile.ops.batching import call_for_each
from octile.scaled import Operand, Scaled, as_scaled

_LIBRARY = torch.library.Library("octile", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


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
    rule = functools.partial(call_for_each, _operator(name))
    torch.library.register_vmap(f"octile::{name}", rule, lib=_LIBRARY)


def define_differentiable(schema: str, function: Callable[..., Any]) -> None:
    """Defines an operator that just calls `function`, for `torch.export`.

    Export keeps such an operator whole, where it would drop an `autograd.Function`'s backward.
    """
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def define_in_place(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines an operator that writes into its first argument."""
    name = schema.partition("(")[0]

    def record_write(keys: Any, out: Any, *arguments: Any) -> Any:
        """Below a mode or a subclass, autograd would not hear of the kernel's own record."""
        torch.autograd.graph.increment_version(out)
        below = keys & torch._C._after_ADInplaceOrView_keyset
        return _operator(name).redispatch(below, out, *arguments)

    define(schema, kernel, fake)
    _LIBRARY.impl(name, record_write, "ADInplaceOrView", with_keyset=True)


def define_out(schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an operator that writes into its first argument and returns nothing."""

    def discard_result(*arguments: Any) -> None:
        kernel(*arguments)

    define_in_place(schema, discard_result, lambda *arguments: None)


def _operator(name: str) -> Any:
    return getattr(torch.ops.octile, name).default
