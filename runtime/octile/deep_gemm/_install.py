"""Puts `octile.deep_gemm` where DeepGEMM's callers look for it."""

import functools
import importlib
import os
import sys
import warnings
from types import ModuleType
from typing import Any

from octile.deep_gemm import _original, _settings
from octile.errors import UnsupportedError

_PACKAGE = "octile.deep_gemm"
_MODULES = ("", ".utils", ".utils.layout", ".utils.math")
# transformers refuses a DeepGEMM that lacks these, though its FP8 path on Hopper calls the first
# only for transposed experts and the others never.
_ALSO_REQUIRED_BY_TRANSFORMERS = (
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nn_contiguous",
    "transform_weights_for_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "fp8_fp4_mega_moe",
)


def install(*, transformers: bool = False, ensure_zero_padding: bool = True) -> None:
    """Makes `import deep_gemm` give `octile.deep_gemm` in this process.

    Args:
        transformers: Imports that library and redirects it too. It fetches DeepGEMM from a hub
            instead of importing it.
        ensure_zero_padding: The default of that argument in the psum layout. False is faster, for
            callers that never read the padding rows, such as vLLM.
    """
    package = sys.modules[_PACKAGE]
    if transformers:
        _redirect_transformers(package)
    _settings.zero_padding = ensure_zero_padding
    previous = sys.modules.get("deep_gemm")
    if previous is not package and hasattr(previous, "fp8_gemm_nt"):
        warnings.warn(
            "DeepGEMM was imported before install(), and code that imported it keeps using it",
            stacklevel=2,
        )
    for module in _MODULES:
        sys.modules[f"deep_gemm{module}"] = sys.modules[f"{_PACKAGE}{module}"]
    # Its other modules, such as `deep_gemm.testing`, are then found where they lie.
    folders = getattr(_original.find(), "submodule_search_locations", ())
    package.__path__.extend(folder for folder in folders if folder not in package.__path__)
    # SGLang would run each shape at 16,384 sizes to compile its kernels, and Octile compiles none.
    os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")


def _redirect_transformers(package: ModuleType) -> None:
    try:
        loaded = importlib.import_module("transformers.integrations.hub_kernels")
        kernels = loaded._KERNEL_MODULE_MAPPING
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"transformers=True needs a transformers that loads DeepGEMM from the hub: {error}"
        ) from error
    # A module of its own, so that engines which probe `deep_gemm` find only names that work.
    module = ModuleType(package.__name__)
    vars(module).update({name: getattr(package, name) for name in package.__all__})
    for name in _ALSO_REQUIRED_BY_TRANSFORMERS:
        setattr(module, name, functools.partial(_call_original, name))
    kernels["deep-gemm"] = module


def _call_original(name: str, *arguments: object, **keywords: object) -> Any:
    if not hasattr(original := _original.load(), name):
        raise UnsupportedError(
            f"Octile has no {name}; install DeepGEMM, or give these experts another "
            "`experts_implementation`"
        )
    return getattr(original, name)(*arguments, **keywords)
