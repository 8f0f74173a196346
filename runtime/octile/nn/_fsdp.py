"""Keeps FSDP2's mixed precision away from a frozen layer's quantized tensors.

FSDP2 converts every parameter to its policy's type before gathering it, which would round the
scales. It leaves that to a shard that has the two methods of its all-gather extension.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile.scaled import ceil_div

# What FSDP2 makes a shard's replacement with, when it pads or pins it.
_REPLACING = (Tensor.new_zeros, Tensor.narrow, Tensor.cpu, Tensor.pin_memory, Tensor.to)


def gather_exactly(parameter: Any) -> None:
    """Marks the local shard of a DTensor."""
    if type(parameter._local_tensor) is Tensor:
        parameter._local_tensor = parameter._local_tensor.as_subclass(_ExactShard)


def is_gathered_exactly(parameter: object) -> bool:
    return isinstance(getattr(parameter, "_local_tensor", None), _ExactShard)


class _ExactShard(Tensor):
    """All that is computed from one is a plain tensor, so none ends up in a checkpoint."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if func in _REPLACING else result

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        """Every rank sends as many rows. Only the first dimension may be split unevenly."""
        shard, rows = self.detach(), ceil_div(size[0], mesh.size())
        if len(shard) < rows:
            padded = shard.new_zeros((rows, *size[1:]))
            padded[: len(shard)] = shard
            shard = padded
        return (shard,), None

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], metadata: None, dtype: Any, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """The parameter is the gathered memory itself, which FSDP2 frees and fills again."""
        return (gathered[0], ()) if out is None else None
