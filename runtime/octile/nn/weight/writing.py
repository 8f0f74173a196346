"""What a write does to a quantized weight.

Quantizing again would round most of a small update away. So a write that changes any value leaves
plain values, and taking the same updates off again, as an adapter's unmerge does, brings the
quantized weight back.
"""

import torch
from torch import Tensor

from octile.nn.weight.contents import Contents
from octile.nn.weight.held import copied

_HOST = torch.device("cpu")
_BFLOAT16_DROPS = 1 << 16  # it is the upper half of a float32


def store(contents: Contents, values: Tensor) -> None:
    """Takes over all the values, in `padded_shape`."""
    if not values.is_meta and not holds(contents, values):
        contents.replace(values)


def holds(contents: Contents, values: Tensor) -> bool:
    """Whether it is quantized, and has these values as their type rounds them."""
    same_place = values.device == contents.tensors[0].device
    return bool(contents.held) and same_place and torch.equal(values, contents.values(values.dtype))


def add(contents: Contents, dtype: torch.dtype, update: Tensor) -> None:
    """Adds an update of the weight's own shape."""
    if update.is_meta or not update.any():
        return
    before, merges, fingerprint = (
        contents.before_merge,
        contents.merges,
        _fingerprint(update, dtype),
    )
    if before and torch.equal(fingerprint, -merges[-1]):
        merges = merges[:-1]
        if not merges:
            device = contents.tensors[0].device
            return contents.replace(before.map(lambda tensor: copied(tensor, device)))
    else:
        merges = (*merges, fingerprint)
    if contents.held:
        before = contents.held.map(lambda tensor: copied(tensor, _HOST))
        contents.replace(_rounded(contents.values(torch.float32).add_(update), dtype))
    else:
        contents.tensors[0].add_(update)
    contents.before_merge, contents.merges = before, merges if before else ()


def _fingerprint(update: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums of rows and of columns. PEFT rounds an update to `dtype` only when it subtracts it."""
    rounded = update.to(dtype)
    return torch.cat([rounded.sum(dim, dtype=torch.float32).flatten() for dim in (-1, -2)]).cpu()


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """To bfloat16 it rounds stochastically, with a fixed seed.

    Under power-of-two scales, the quantized values are exact in bfloat16, and rounding to the
    nearest would take a fifth of an update of 0.2% straight back.
    """
    if dtype != torch.bfloat16:
        return values.to(dtype)
    seeded = torch.Generator(values.device).manual_seed(0)
    bits = torch.empty_like(values, dtype=torch.int32).random_(_BFLOAT16_DROPS, generator=seeded)
    bits.mul_(values.isfinite()).add_(values.view(torch.int32)).bitwise_and_(-_BFLOAT16_DROPS)
    return bits.view(torch.float32).to(dtype)
