"""`python -m octile doctor`: the card, driver, toolchain and library in use. It builds nothing."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from octile._native import library as _library
from octile.errors import LibraryError
from octile_gen import __version__
from octile_gen.build import cache, toolchain
from octile_gen.errors import GeneratorError
from octile_gen.rules.files import read_rules

OK, NOTE, FIX = "ok", "note", "FIX"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SM_COUNT = 75, 76, 16  # CUdevice_attribute
_NO_CARD = "GPU calls need a Hopper card (H100, H200); CPU tensors and `explain` work without one"


class Finding(NamedTuple):
    verdict: str
    subject: str
    text: str


def _card(driver: ctypes.CDLL, ordinal: int) -> tuple[bool, str]:
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetName(name, len(name), device)

    def attribute(code: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), code, device)
        return value.value

    capability = f"{attribute(_CAPABILITY_MAJOR)}.{attribute(_CAPABILITY_MINOR)}"
    text = f"{name.value.decode()}, compute capability {capability}, {attribute(_SM_COUNT)} SMs"
    return capability == "9.0", text


def _check_driver(version: tuple[int, int], library_cuda: int | None) -> Finding:
    """Compares it with the library in use, or else with the nvcc that would build one."""
    subject, major = "the library", library_cuda
    if major is None:
        try:
            cuda = toolchain.find_cuda()
            subject, major = f"a build with nvcc {cuda.nvcc.version}", cuda.major
        except GeneratorError:
            subject, major = "Octile", toolchain.OLDEST_NVCC[0]
    if fault := toolchain.driver_mismatch(subject, major):
        return Finding(FIX, "driver", fault)
    return Finding(OK, "driver", "for CUDA {}.{}".format(*version))


def _check_gpu(library_cuda: int | None) -> Iterator[Finding]:
    if not (version := toolchain.driver_version()):
        yield Finding(FIX, "driver", f"libcuda.so.1 was not found. {_NO_CARD}")
        return
    yield _check_driver(version, library_cuda)
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    cards = [_card(driver, ordinal) for ordinal in range(count.value)]
    for ordinal, (hopper, text) in enumerate(cards):
        yield Finding(OK if hopper else NOTE, f"card {ordinal}", text)
    if not any(hopper for hopper, _ in cards):
        cause = f"CUDA error {status}" if status else "none is a Hopper card"
        yield Finding(FIX, "cards", f"{cause}; check CUDA_VISIBLE_DEVICES. {_NO_CARD}")


def _check_torch() -> Finding:
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return Finding(NOTE, "PyTorch", "not installed; tensor calls need `pip install torch`")
    if version.endswith("+cpu"):
        return Finding(NOTE, "PyTorch", f"{version}; CUDA tensors need a CUDA build")
    return Finding(OK, "PyTorch", version)


def _check_tools(needed: bool) -> Iterator[Finding]:
    finders: dict[str, Callable[[], toolchain.Tool]] = {
        "nvcc": lambda: toolchain.find_cuda().nvcc,
        "C++": toolchain.find_cxx,
        "ninja": toolchain.find_ninja,
        "CUTLASS": toolchain.find_cutlass,
    }
    for subject, find in finders.items():
        try:
            tool = find()
            yield Finding(OK, subject, f"{tool.version} at {tool.path}")
        except GeneratorError as error:
            yield (
                Finding(FIX, subject, str(error))
                if needed
                else Finding(NOTE, subject, f"needed only to build: {error}")
            )


def _check_library() -> tuple[list[Finding], int | None]:
    """The findings, and the major version of the CUDA that built the library, if it loads."""
    with warnings.catch_warnings(record=True) as stale:
        warnings.simplefilter("always")
        found = _library.find_prebuilt()
    findings = [Finding(FIX, "library", str(warning.message)) for warning in stale]
    if not found and (cached := cache.find()):
        found = _library.Found(cached, "the cache")
    if not found:
        unbuilt = f"not built yet; the first use builds it in {cache.folder()}"
        return [*findings, Finding(NOTE, "library", unbuilt)], None
    try:
        library = _library.open_library(found)
    except LibraryError as error:
        return [*findings, Finding(FIX, "library", str(error))], None
    contents = f"{library.octile_version().decode()}, {library.octile_kernel_count()} instances"
    findings.append(Finding(OK, "library", f"{contents}, at {found.path} (from {found.origin})"))
    return findings, library.octile_cuda_version() // 1000


def _check_rules() -> Iterator[Finding]:
    if path := os.environ.get("OCTILE_RULES"):
        try:
            file = read_rules(Path(path))
            yield Finding(OK, "rules", f"{len(file.rules)} for {file.card}, in {path}")
        except GeneratorError as error:
            yield Finding(FIX, "rules", f"OCTILE_RULES: {error}")


def diagnose() -> list[Finding]:
    library, library_cuda = _check_library()
    return [
        Finding(OK, "Octile", f"{__version__} on Python {platform.python_version()}"),
        _check_torch(),
        *_check_gpu(library_cuda),
        *_check_tools(needed=library[-1].verdict != OK),
        *library,
        *_check_rules(),
    ]
