"""The sum of quantized experts and a LoRA update, which is computed only where it is used.

PEFT forms that sum several times in each call, and autograd would keep it for the backward pass:
for every layer, the memory of unquantized weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LowRankSum(Tensor):
    """A clone of it is computed anew. Any other operator computes it once, and it keeps that."""

    _compute: Callable[[], Tensor]
    _kept: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(weight: Any, left: Tensor, right: Tensor, **factors: Any) -> Any:
        """`torch.baddbmm` on a `QuantizedWeight`."""
        contents, dtype = weight.contents, weight.dtype
        is_alike = all(
            (each.dtype, each.device) == (dtype, weight.device) for each in (left, right)
        )
        if not (
            is_alike and weight.is_whole and weight.shape == (*left.shape[:2], *right.shape[2:])
        ):
            return NotImplemented
        total = Tensor._make_wrapper_subclass(
            LowRankSum, weight.shape, dtype=dtype, device=weight.device
        )
        total._compute = lambda: torch.baddbmm(contents.values(dtype), left, right, **factors)
        return total

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.clone.default and args[0]._kept is None:
            return args[0]._compute()
        args, kwargs = tree_map_only(cls, cls._computed, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def _computed(self) -> Tensor:
        if self._kept is None:
            self._kept = self._compute()
        return self._kept
