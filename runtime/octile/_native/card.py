"""Learns which card plans are for without starting CUDA, which a child of `fork` could not use.

The driver reports a card's SM count only once it has started, so a short subprocess asks it.
"""

import ctypes
import subprocess
import sys

_TIMEOUT_SECONDS = 120  # the driver may first have to wake every card
_DESCRIBE = """
import ctypes, sys
size = int(sys.argv[2])
card = ctypes.create_string_buffer(size.to_bytes(8, sys.byteorder), size)
if ctypes.CDLL(sys.argv[1]).octile_describe_card(card) == 0:
    sys.stdout.buffer.write(card.raw)
"""


def cuda_awaits_start() -> bool:
    """Whether there is a driver, and this process has not started it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())))


def describe_elsewhere(library_path: str, size: int) -> bytes | None:
    """The `size` bytes of an octile_card, or None if no process could be run."""
    command = [sys.executable or "", "-I", "-S", "-c", _DESCRIBE, library_path, str(size)]
    try:
        card = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    return card if len(card) == size else None
