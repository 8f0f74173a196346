"""The card and the software that a run used."""

import contextlib
import importlib.metadata
import subprocess

import torch

from octile_gen import __version__

_PACKAGES = ("sgl-deep-gemm", "deep_gemm", "vllm", "humming-kernels", "triton", "transformers")


def card() -> str:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{properties.name}, {properties.multi_processor_count} SMs"


def versions() -> dict[str, str]:
    found = {"Octile": __version__, "PyTorch": torch.__version__, "CUDA": str(torch.version.cuda)}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        found["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
    return found
