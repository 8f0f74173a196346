"""A linear layer on DTensors: each rank multiplies its own shards, and DTensor does the rest.

`torch.distributed.tensor` is slow to import, and some builds lack it, so only functions that were
given a DTensor import it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError, ArgumentTypeError
from octile.nn._operands import check_features
from octile.ops.tracing import is_distributed

# It takes this rank's x, weight and bias.
LocalLinear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def parallel_linear(
    multiply: LocalLinear, x: Any, weight: Any, bias: Any, in_features: int
) -> Tensor:
    """The weight's placements decide those of x and of the result."""
    _check_distributed(x, weight, bias)
    check_features(x, in_features)
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    features, whole, summed = Shard(x.dim() - 1), Replicate(), Partial()
    # For each dimension of the mesh: x, its gradient, the weight, its gradient, and the result.
    plans: list[tuple[Any, ...]] = []
    for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
        if of_weight == Shard(0):
            plans.append((whole, summed, of_weight, of_weight, features))
        elif of_weight == Shard(1):
            plans.append((features, features, of_weight, of_weight, summed))
        elif not of_weight.is_replicate():
            raise ArgumentError(
                f"weight has placements {weight.placements}, but each must be Shard(0), Shard(1) "
                "or Replicate(); redistribute it"
            )
        elif type(of_x) is Shard and of_x != features:
            plans.append((of_x, of_x, whole, summed, of_x))
        else:
            plans.append((whole,) * 5)
    of_x, of_dx, of_weight, of_dweight, of_y = ([plan[i] for plan in plans] for i in range(5))
    # A rank's part of a sum must not include the bias, or every rank would add it.
    adds_bias_later = bias is not None and summed in of_y
    y = multiply(
        _local(x, of_x, of_dx),
        _local(weight, of_weight, of_dweight),
        None if bias is None or adds_bias_later else _local(bias, of_weight, of_dweight),
    )
    shape = (*x.shape[:-1], weight.shape[0])
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    y = DTensor.from_local(y, weight.device_mesh, of_y, shape=torch.Size(shape), stride=strides)
    return y + bias.to(y.dtype) if adds_bias_later else y


def _local(tensor: Any, placements: list[Any], of_gradient: list[Any]) -> Tensor:
    local: Tensor = tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)
    return local


def _check_distributed(x: Any, weight: Any, bias: Any) -> None:
    for name, tensor in (("x", x), ("weight", weight), ("bias", bias)):
        if tensor is not None and not is_distributed(tensor):
            raise ArgumentTypeError(
                f"{name} is a plain tensor, but another of x, weight and bias is a DTensor; "
                "distribute them all, as parallelize_module does, and call a model under FSDP "
                "through the module that was sharded"
            )
    for name, tensor in (("x", x), ("bias", bias)):
        if tensor is not None and tensor.device_mesh != weight.device_mesh:
            raise ArgumentError(
                f"{name} is on {tensor.device_mesh} but the weight is on {weight.device_mesh}; "
                "distribute them over one mesh"
            )
