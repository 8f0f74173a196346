"""The operators' rule under `torch.vmap`: one call for each example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from octile.errors import ArgumentError

_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def call_for_each(operator: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    """Returns the stacked results and their batch dimension, as `register_vmap` asks."""
    name = operator.name()
    if info.batch_size == 0:
        raise ArgumentError(f"vmap's dimension is empty, but {name} needs an example to run on")
    if operator._schema.is_mutable and None in tree_leaves(dims[0]):
        raise ArgumentError(
            f"out has no dimension of vmap's, so {name} would write each example over the last; "
            "map over out too, or leave it out"
        )
    results = [
        operator(*(_example(*pair, i) for pair in zip(arguments, dims, strict=False)))
        for i in range(info.batch_size)
    ]
    if results[0] is None:
        return None, None
    stacked = tree_map(_stack, *results)
    return stacked, tree_map(lambda _: 0, stacked)


def _example(argument: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, list):
        return [_example(*pair, index) for pair in zip(argument, dim, strict=True)]
    return argument if dim is None else argument.select(dim, index)


def _stack(*tensors: Tensor) -> Tensor:
    """Column-major results stay column-major. FP4 has few operations, so it moves as bytes."""
    first = tensors[0]
    # Under an outer vmap, PyTorch 2.11 cannot view a tensor as another type.
    if first.element_size() == 1 and first.dtype != torch.uint8 and not _is_wrapped(first):
        return _stack(*(tensor.view(torch.uint8) for tensor in tensors)).view(first.dtype)
    if first.dim() > 1 and first.stride(-2) == 1 and first.stride(-1) != 1:
        return torch.stack([tensor.mT for tensor in tensors]).mT
    return torch.stack(tensors)
