"""A module whose quantized tensors keep their types when PyTorch converts or shards it."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from octile.nn._fsdp import gather_exactly, is_gathered_exactly
from octile.ops.tracing import is_distributed

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuantizedModule(torch.nn.Module):
    _quantized_names: ClassVar[tuple[str, ...]]  # of all the tensors that it may hold so

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 hands over its shards, and then the gathered parameters, here."""
        if name in self._quantized_names and name in self._parameters and is_distributed(value):
            gather_exactly(value)
            self._parameters[name] = value
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `to`, `half` and their like move every tensor, but convert only biases."""
        quantized = [getattr(self, name, None) for name in self._quantized_names]
        marked = [name for name, each in self._parameters.items() if is_gathered_exactly(each)]

        def keep_dtype(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in quantized):
                return fn(tensor)
            # Those methods leave integers as they are; only `type` converts every tensor.
            bits = tensor.detach().view(_BITS[tensor.element_size()])
            moved = fn(bits)
            if moved is bits:  # a new view of an inference tensor would be unusable
                return tensor
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        super()._apply(keep_dtype, recurse)
        for name in marked:
            gather_exactly(self._parameters[name])
        return self


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()]).to(device).view(tensor.dtype)


def frozen(tensor: Tensor) -> Parameter:
    return Parameter(tensor, requires_grad=False)
