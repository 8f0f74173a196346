"""Process-wide settings that spare the tests CPU time, and change no result."""

import ctypes
import os

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_KEPT_BYTES = 2**30


def spare_cpu_time():
    # Most tensors are small, so a second thread would mostly spin. xdist uses the other cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    # glibc maps each large tensor afresh, and the page faults take longer than the arithmetic.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    # Inductor would compile a probe for each vector extension that the processor reports.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
