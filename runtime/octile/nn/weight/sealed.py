"""Keeps `torch.distributed.checkpoint` from loading a weight's data without its other tensors.

Its loader fills the keys that a model has, and skips all others. So an unconverted model would take
FP8 data for the values, and a layer without zero points would take codes that need them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError


class NeedsItsScales(Tensor):
    """A weight's data as a distributed checkpoint writes and fills it. Its files name this class.

    Attributes:
        tensor_count: How many tensors the weight has in the state, the data included.
        on_write: As for a `Linked` tensor.
    """

    tensor_count: int
    on_write: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, int]:
        return {"tensor_count": self.tensor_count}

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, is_copy = args[0] if args else None, function is Tensor.copy_
        with torch._C.DisableTorchFunctionSubclass():
            if is_copy and isinstance(args[1], cls):
                args[1]._check_target(args[0])
            result = function(*args, **(kwargs or {}))
            if isinstance(first, cls):
                if is_copy and first.on_write:
                    first.on_write()
                if type(result) is Tensor and result.dtype == first.dtype:
                    return seal(result, first.tensor_count, first.on_write)
        return result

    def _check_target(self, target: Tensor) -> None:
        """A plain tensor of the data's own type is a converter's, which takes every key."""
        count = getattr(target, "tensor_count", 0) or self.tensor_count
        if target.dtype != self.dtype or count != self.tensor_count:
            raise ArgumentError(
                f"the checkpoint holds a quantized weight, as {self.dtype} data and "
                f"{self.tensor_count - 1} more, such as its scales, and the model has no place "
                "for them all; call octile.nn.convert first, in the format that was saved"
            )


def seal(
    data: Tensor, tensor_count: int, on_write: Callable[[], None] | None, index: object = None
) -> Tensor:
    """`index` is that of the shard, which the checkpoint's planner passes."""
    sealed = data.as_subclass(NeedsItsScales)
    sealed.tensor_count, sealed.on_write = tensor_count, on_write
    return sealed


torch.serialization.add_safe_globals([NeedsItsScales])
