"""Makes torchtitan's experts call `grouped_linear`. Each module stays, with its parameters, so
torchtitan shards, initializes and saves it as before. Nothing here imports torchtitan.

From release 0.3 on, all its experts multiply through a method `_grouped_mm`, which it provides for
replacing. Before that, only `GroupedExperts` has a layout that Octile knows.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from octile.nn.experts.grouped import grouped_linear
from octile.ops.tracing import is_distributed

_PLAIN = ("GroupedExperts", "GroupedLinear")  # the classes whose product is just a bfloat16 GEMM


def is_experts(module: Module) -> bool:
    """Whether it is a module of torchtitan that holds a matrix for each expert."""
    has_stacks = any(p.dim() >= 3 for p in module.parameters(recurse=False))
    names = [kind.__name__ for kind in type(module).__mro__ if _is_from_torchtitan(kind)]
    return has_stacks and any(name.endswith(_PLAIN) for name in names)


def unsupported_reason(module: Module, trainable: bool) -> str | None:
    if not trainable:
        return "torchtitan's experts are converted only with trainable=True"
    if _replacement(module) is None:
        return "its class multiplies its experts in a way of its own"
    if not hasattr(module, "_grouped_mm") and "forward" in vars(module):
        is_ours = getattr(module.forward, "func", None) is _forward
        return None if is_ours else "its hooks would be lost"
    return None


def make_trainable(module: Module) -> None:
    replacement = _replacement(module)
    assert replacement is not None
    name, function = replacement
    vars(module)[name] = function


def _replacement(module: Module) -> tuple[str, Callable[..., Tensor]] | None:
    name = "_grouped_mm" if hasattr(module, "_grouped_mm") else "forward"
    owner = next(kind for kind in type(module).__mro__ if name in vars(kind))
    if not (_is_from_torchtitan(owner) and owner.__name__ in _PLAIN):
        return None
    arguments = [*inspect.signature(vars(owner)[name]).parameters][1:]
    for function in (_by_transpose, _by_weight, functools.partial(_forward, module)):
        if arguments == [*inspect.signature(function).parameters]:
            return name, function
    return None


def _is_from_torchtitan(kind: type) -> bool:
    return kind.__module__.startswith("torchtitan.")


def _by_transpose(*, A: Tensor, B_t: Tensor, offs: Tensor) -> Tensor:
    """Release 0.3's `_grouped_mm`."""
    return grouped_linear(A, B_t.mT, offs)


def _by_weight(*, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
    """That of later releases."""
    return grouped_linear(input_RI, weight_EOI, offsets_E)


def _forward(module: Any, x: Tensor, num_tokens_per_expert: Tensor) -> Tensor:
    """Release 0.2's `GroupedExperts.forward`, which needs no padding here."""
    ends, rows = num_tokens_per_expert.cumsum(0, dtype=torch.int32), x.bfloat16()
    weights = module.w1, module.w3, module.w2
    gate, up, down = (each.to_local() if is_distributed(each) else each for each in weights)
    activated = torch.nn.functional.silu(grouped_linear(rows, gate, ends))
    return grouped_linear(activated * grouped_linear(rows, up, ends), down, ends).type_as(x)
