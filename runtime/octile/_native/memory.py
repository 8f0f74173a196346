"""Where a tensor's elements lie, and whether a kernel can write one safely."""

import math

import torch
from torch import Tensor

from octile.errors import ArgumentError


def check_output(out: Tensor, inputs: dict[str, Tensor]) -> None:
    """Raises unless a kernel can write the rows of `out` and leave `inputs` as they are."""
    if out.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "out requires grad, but this call records no gradient; "
            "use torch.no_grad(), or octile.linear to train"
        )
    if out.numel() == 0:
        return
    if not is_unit_stride(out):
        raise ArgumentError(
            f"out has strides {out.stride()}, but must be contiguous along N, its last dimension"
        )
    if overlaps_itself(out):
        raise ArgumentError(
            f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its rows "
            "overlap; pass a tensor that is not expanded"
        )
    for name, tensor in inputs.items():
        if may_overlap(out, tensor):
            raise ArgumentError(
                f"out overlaps {name} in memory and would overwrite it; pass a separate tensor"
            )


def is_lazy(tensor: Tensor) -> bool:
    """Whether it is a negated view or a ZeroTensor, whose memory doesn't hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def check_not_lazy(name: str, written: Tensor) -> None:
    if is_lazy(written):
        raise ArgumentError(
            f"{name} is a negated view or a ZeroTensor, whose memory doesn't hold its values; "
            "pass an ordinary tensor"
        )


def resolved(tensor: Tensor) -> Tensor:
    """The tensor itself, or if it is lazy a real copy with the same strides."""
    if not is_lazy(tensor):
        return tensor
    memory = tensor.detach().as_strided((span_bytes(tensor) // tensor.element_size(),), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's address to the end of its last element."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for stride, size in steps(tensor))
    return (last + 1) * tensor.element_size()


def steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride, size) of the dimensions whose stride matters, smallest stride first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride, size) for stride, size in pairs if size > 1)


def pitches(tensor: Tensor) -> list[int]:
    """In bytes, the strides that matter of all dimensions but the last."""
    pairs = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [stride * tensor.element_size() for size, stride in pairs if size > 1]


def is_unit_stride(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or tensor.shape[-1] == 1 or tensor.stride(-1) == 1


def overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in steps(tensor):
        if stride < extent:
            return tensor.numel() > 0
        extent += (size - 1) * stride
    return False


def may_overlap(x: Tensor, y: Tensor) -> bool:
    distance = y.data_ptr() - x.data_ptr()
    if y.numel() == 0 or not -span_bytes(y) < distance < span_bytes(x):
        return False
    # Column slices of one buffer interleave: compare their places within the common row pitch.
    (x_run, x_pitches), (y_run, y_pitches) = _runs(x), _runs(y)
    pitch = math.gcd(*x_pitches, *y_pitches)
    return pitch == 0 or not x_run <= distance % pitch <= pitch - y_run


def share_memory(x: Tensor, y: Tensor) -> bool:
    """Whether they hold a common byte. It is exact, and slow where `may_overlap` can't tell."""
    if not may_overlap(x, y):
        return False
    start = min(x.data_ptr(), y.data_ptr())
    marks = torch.zeros(span_bytes(x) + span_bytes(y), dtype=torch.bool, device="cpu")

    def marks_of(tensor: Tensor) -> Tensor:
        width = tensor.element_size()
        strides = (*(stride * width for stride in tensor.stride()), 1)
        return marks.as_strided((*tensor.shape, width), strides, tensor.data_ptr() - start)

    marks_of(x).fill_(True)
    return bool(marks_of(y).any())


def _runs(tensor: Tensor) -> tuple[int, list[int]]:
    """The bytes of each contiguous run, and the strides in bytes between runs."""
    width, pairs = tensor.element_size(), steps(tensor)
    run = 1 + sum(size - 1 for stride, size in pairs if stride == 1)
    return run * width, [stride * width for stride, _ in pairs if stride > 1]
