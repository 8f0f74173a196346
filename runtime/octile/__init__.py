"""Low-precision kernels for NVIDIA Hopper.

The names in `__init__.pyi` load on first use, so the dispatcher can be asked without PyTorch.
"""

import lazy_loader

from octile_gen import __version__ as __version__

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        value = _load(name)
    except ModuleNotFoundError as error:
        if error.name == "torch":
            error.msg = f"octile.{name} needs PyTorch: pip install 'octile[torch]'"
        raise
    globals()[name] = value  # or every `octile.gemm` would pay for an import
    return value
