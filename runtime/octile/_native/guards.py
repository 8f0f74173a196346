"""Tells quickly whether tensors are laid out like earlier ones."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Guard = Callable[..., bool]


def guard_for(tensors: Sequence[Tensor]) -> Guard:
    """A test that passes only tensors with these shapes, strides, types and devices.

    Dynamo's check does that in one call, where reading the attributes takes twenty. It is no public
    part of PyTorch, so without it the guard passes nothing, and the exact key decides.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    try:
        from torch._C._dynamo.guards import TensorGuards

        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        check: Guard = guards.check
    except (ImportError, AttributeError, TypeError):
        return lambda *tensors: False
    return check
