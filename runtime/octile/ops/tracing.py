"""Tells when a call may go straight to its kernel, and when PyTorch has to see an operator.

Every eager call asks, so the usual answer takes only a few of PyTorch's cheapest C calls.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from octile.errors import ArgumentTypeError, UnsupportedError
from octile.formats import Packed, Quantized
from octile.scaled import Scaled

PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # not a set, which Dynamo 2.8 cannot search
_PAIR_TYPES = frozenset((tuple, list, Scaled, Packed))
_LIBRARIES = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_is_grad_enabled = torch.is_grad_enabled


def is_tracing() -> bool:
    """Whether a tracer, a mode or a transform follows this thread, and would miss a launch.

    `torch.compiler.is_compiling` would not do: it is also true on every other thread.
    """
    return (
        _is_dynamo_compiling()
        or _dispatch_modes() > 0
        or _has_transforms()
        or _is_jit_tracing()
        or (_has_function_modes() and _has_tracing_function_mode())
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is on. Both need more than a backward pass."""
    return _has_transforms() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether the graph being recorded would drop an `autograd.Function`, or could not save it.

    In PyTorch 2.11, `torch.compiler.is_exporting` is also true under `torch.compile`.
    """
    return getattr(torch.compiler, "_is_exporting_flag", False) or (
        not _is_dynamo_compiling() and _is_jit_tracing()
    )


def needs_operator(names: str, *arguments: Any) -> bool:
    """Whether a call that records no gradient must go through its operator.

    It warns if an argument needs a gradient, and refuses what no operator takes. Lazy tensors,
    such as negated views, look plain here: `Launch` resolves them.

    Args:
        names: A word for each argument. Those that start with "out" are written.
        arguments: Tensors, operands and None. All else is left to the call's checks.
    """
    if is_tracing() or forward_ad._current_level >= 0:
        return _check_and_find_subclass(names, arguments) or is_tracing()
    records, plain = _is_grad_enabled(), PLAIN_TYPES
    for argument in arguments:
        if argument is None:
            continue
        if (kind := type(argument)) not in plain:
            if kind not in _PAIR_TYPES:
                if isinstance(argument, Quantized) and _are_plain(argument, records):
                    continue
                break
            try:
                data, argument = argument  # of a pair, only the scale can have a gradient
            except ValueError:
                break
            if type(data) not in plain or type(argument) not in plain:
                break
        if records and argument.requires_grad:
            break
    else:
        return False
    return _check_and_find_subclass(names, arguments)


def _are_plain(weight: Quantized, records: bool) -> bool:
    for tensor in weight.tensors().values():
        if type(tensor) not in PLAIN_TYPES or (records and tensor.requires_grad):
            return False
    return True


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. It avoids importing that class, which takes a second."""
    return (
        type(tensor) not in PLAIN_TYPES
        and isinstance(tensor, Tensor)
        and hasattr(tensor, "device_mesh")
    )


def check_local(name: str, tensor: Tensor) -> None:
    """Refuses the subclasses for which the operators have no rule."""
    if tensor.is_nested:
        raise ArgumentTypeError(f"{name} is a nested tensor; pad it, or pass its rows as a matrix")
    if is_distributed(tensor):
        raise ArgumentTypeError(
            f"{name} is a DTensor, but this call works on one rank's tensors; pass its "
            ".to_local(), or use octile.linear or octile.nn.Linear, which take DTensors"
        )


def check_unbatched(gradient: Tensor) -> None:
    """Autograd batches with an older vmap than `torch.func`'s, which takes no rules from Python."""
    if not _is_dynamo_compiling() and _functorch.is_legacy_batchedtensor(gradient):
        raise UnsupportedError(
            "the gradient is batched by is_grads_batched=True or vectorize=True, which Octile's "
            "layers don't take; use torch.func.vmap or torch.func.jacrev"
        )


def has_derivative(tensor: Tensor) -> bool:
    """Whether autograd follows it, in either direction and under any of the transforms."""
    if _is_dynamo_compiling():
        return _is_grad_enabled() and tensor.requires_grad
    while True:
        if _is_grad_enabled() and tensor.requires_grad:
            return True
        may_be_dual = forward_ad._current_level >= 0 and not _functorch.is_batchedtensor(tensor)
        if may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None:
            return True
        if not _functorch.is_functorch_wrapped_tensor(tensor):
            return False
        tensor = _functorch.get_unwrapped(tensor)


def _has_tracing_function_mode() -> bool:
    """`torch.set_default_device` is a mode too, but it only fills in an argument of factories."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode) is not DeviceContext for mode in modes)


def _check_and_find_subclass(names: str, arguments: Sequence[Any]) -> bool:
    """Gives the refusals and the warning. Returns whether any tensor is of a subclass."""
    has_subclass, needs_gradient = False, ""
    for name, argument in zip(names.split(), arguments, strict=True):
        for tensor in _tensors(argument):
            check_local(name, tensor)
            has_subclass = has_subclass or type(tensor) not in PLAIN_TYPES
            is_read = not name.startswith("out")
            if (
                not needs_gradient
                and is_read
                and tensor.dtype.itemsize > 1
                and has_derivative(tensor)
            ):
                needs_gradient = name
    if needs_gradient:
        _warn_of_lost_gradient(needs_gradient)
    return has_subclass


def _tensors(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, Quantized):
        yield from _tensors([*argument.tensors().values()])
    elif isinstance(argument, (tuple, list)):
        for each in argument:
            yield from _tensors(each)


def _warn_of_lost_gradient(name: str) -> None:
    """Warns at the caller's own line, so that Python shows it once for each such line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{name} needs a gradient, but this call of Octile records none, so none will flow "
        "through it; to train, use octile.linear or the layers of octile.nn, and otherwise "
        f"detach {name} or use torch.no_grad()",
        stacklevel=level,
    )


# Dynamo then calls it while tracing, where a warning would break the graph. This is all that
# `torch.compiler.assume_constant_result` does, besides importing Dynamo.
vars(_warn_of_lost_gradient)["_dynamo_marked_constant"] = True
