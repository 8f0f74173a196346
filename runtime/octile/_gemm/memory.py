"""The strides and addresses that a GEMM's tensors need."""

import math

import torch
from torch import Tensor

from octile._gemm.call import Call
from octile.errors import ArgumentError


def check_memory(call: Call) -> None:
    """Raises unless the kernels can address a checked call's tensors, and write `out` safely."""
    device = call.a[0].device
    if device.type not in ("cuda", "cpu"):
        raise ArgumentError(f"a is on {device}; move the tensors to a CUDA device or the CPU")
    _check_data("a", call.a[0])
    _check_data("b", call.b[0])
    inputs = call.inputs()
    for name, tensor in inputs.items():
        if tensor.dim() == 1 and not _is_unit_stride(tensor):
            raise ArgumentError(f"{name} has stride {tensor.stride(0)}; pass {name}.contiguous()")
    if call.out is not None:
        _check_out(call.out, inputs)


def span_bytes(tensor: Tensor) -> int:
    """The distance from a tensor's address to the end of its last element."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for stride, size in _steps(tensor))
    return (last + 1) * tensor.element_size()


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride, size) of the dimensions whose stride matters, smallest stride first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride, size) for stride, size in pairs if size > 1)


def _is_unit_stride(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or tensor.shape[-1] == 1 or tensor.stride(-1) == 1


def _check_data(name: str, data: Tensor) -> None:
    if data.numel() == 0:
        return
    if not _is_unit_stride(data):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but must be contiguous along K, its last "
            "dimension; cast it in that layout or call .contiguous()"
        )
    if any(stride % 16 for stride, _ in _steps(data[..., 0])):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but all except the last must be "
            "multiples of 16 bytes; call .contiguous()"
        )
    if data.data_ptr() % 16:
        raise ArgumentError(
            f"{name}'s data starts {data.data_ptr() % 16} bytes past a 16-byte aligned address; "
            "slice it at a multiple of 16 columns or call .clone()"
        )


def _check_out(out: Tensor, inputs: dict[str, Tensor]) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "out requires grad, but this call records no gradient; "
            "use torch.no_grad(), or octile.linear to train"
        )
    if out.numel() == 0:
        return
    if not _is_unit_stride(out):
        raise ArgumentError(
            f"out has strides {out.stride()}, but must be contiguous along N, its last dimension"
        )
    extent = 1
    for stride, size in _steps(out):
        if stride < extent:
            raise ArgumentError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its rows "
                "overlap; pass a tensor that is not expanded"
            )
        extent += (size - 1) * stride
    for name, tensor in inputs.items():
        if _may_overlap(out, tensor):
            raise ArgumentError(
                f"out overlaps {name} in memory and would overwrite it; pass a separate tensor"
            )


def _may_overlap(x: Tensor, y: Tensor) -> bool:
    distance = y.data_ptr() - x.data_ptr()
    if y.numel() == 0 or not -span_bytes(y) < distance < span_bytes(x):
        return False
    # Column slices of one buffer interleave: compare their places within the common row pitch.
    (x_run, x_pitches), (y_run, y_pitches) = _runs(x), _runs(y)
    pitch = math.gcd(*x_pitches, *y_pitches)
    return pitch == 0 or not x_run <= distance % pitch <= pitch - y_run


def _runs(tensor: Tensor) -> tuple[int, list[int]]:
    """The bytes of each contiguous run, and the strides in bytes between runs."""
    width, steps = tensor.element_size(), _steps(tensor)
    run = 1 + sum(size - 1 for stride, size in steps if stride == 1)
    return run * width, [stride * width for stride, _ in steps if stride > 1]
