"""The strides and addresses that a GEMM's tensors need."""

from torch import Tensor

from octile._native.memory import check_output, is_unit_stride, pitches
from octile.errors import ArgumentError
from octile.ops.gemm.call import Call, GemmSpec, named_inputs


def check_memory(call: Call, spec: GemmSpec) -> None:
    """Raises unless the kernels can address a checked call's tensors, and write `out` safely."""
    device = spec.a.data.device
    if device.type not in ("cuda", "cpu"):
        raise ArgumentError(f"a is on {device}; move the tensors to a CUDA device or the CPU")
    check_data("a", spec.a.data)
    check_data("b", spec.b.data)
    inputs = named_inputs(call, spec)
    for name, tensor in inputs.items():
        if (tensor is call.bias or tensor is call.groups) and not is_unit_stride(tensor):
            raise ArgumentError(f"{name} has stride {tensor.stride(0)}; pass {name}.contiguous()")
    if call.out is not None:
        check_output(call.out, inputs)


def check_data(name: str, data: Tensor) -> None:
    if data.numel() == 0:
        return
    if not is_unit_stride(data):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but must be contiguous along K, its last "
            "dimension; cast it in that layout or call .contiguous()"
        )
    if any(pitch % 16 for pitch in pitches(data)):
        raise ArgumentError(
            f"{name}'s data has strides {data.stride()}, but all except the last must be "
            "multiples of 16 bytes; call .contiguous()"
        )
    if data.data_ptr() % 16:
        raise ArgumentError(
            f"{name}'s data starts {data.data_ptr() % 16} bytes past a 16-byte aligned address; "
            "slice it at a multiple of 16 columns or call .clone()"
        )
