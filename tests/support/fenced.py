"""Device buffers that touch unmapped pages, so that a stray access faults.

compute-sanitizer needs instrumented kernels; a fence checks them as they really run, TMA included.
"""

import ctypes
import functools

import torch

from octile.scaled import round_up

FENCES = ("before", "after")
_PAGE = 2 << 20
_ALIGNMENT = 16
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _call(name, *arguments):
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    status = getattr(_driver(), name)(*wide)
    assert status == 0, f"{name} failed with error {status}"


class _Pages:
    """Mapped pages between two unmapped ones. A tensor that views them keeps them alive."""

    def __init__(self, nbytes, fence):
        torch.cuda.synchronize()  # the driver's calls need a context
        device = torch.cuda.current_device()
        self._size = round_up(nbytes, _PAGE)
        reserved, handle = ctypes.c_uint64(), ctypes.c_uint64()
        _call("cuMemAddressReserve", ctypes.byref(reserved), self._size + 2 * _PAGE, 0, 0, 0)
        self._first = reserved.value + _PAGE
        properties = (ctypes.c_int * 8)(_PINNED, 0, _ON_DEVICE, device)
        _call("cuMemCreate", ctypes.byref(handle), self._size, properties, 0)
        _call("cuMemMap", self._first, self._size, 0, handle, 0)
        _call("cuMemRelease", handle)
        access = (ctypes.c_int * 3)(_ON_DEVICE, device, _READ_WRITE)
        _call("cuMemSetAccess", self._first, self._size, access, 1)
        offset = self._size - round_up(nbytes, _ALIGNMENT) if fence == "after" else 0
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self._first + offset, False),
            "version": 2,
        }

    def __del__(self):
        torch.cuda.synchronize()
        _call("cuMemUnmap", self._first, self._size)
        _call("cuMemAddressFree", self._first - _PAGE, self._size + 2 * _PAGE)


def fenced_bytes(nbytes, fence):
    """Bytes with an unmapped page just "before" them, or within 15 bytes "after" them."""
    return torch.as_tensor(_Pages(max(nbytes, 1), fence), device="cuda")[:nbytes]
