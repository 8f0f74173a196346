"""Block-scaled FP8 kernels for NVIDIA Hopper."""

import importlib
from typing import TYPE_CHECKING

from octile.errors import ArgumentError as ArgumentError
from octile.errors import ArgumentTypeError as ArgumentTypeError
from octile.errors import CudaError as CudaError
from octile.errors import LibraryError as LibraryError
from octile.errors import OctileError as OctileError
from octile.errors import UnsupportedError as UnsupportedError

# Names that need PyTorch load on first use, so the dispatcher can be asked without it. Each is
# listed twice: with its module in this table, and for type checkers below. No module may share
# its name with a function, since importing the module would replace the function.
_LAZY = {
    "reference": "reference",
    "Scaled": "scaled",
}

if TYPE_CHECKING:
    from octile import reference as reference
    from octile.scaled import Scaled as Scaled
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'octile' has no attribute {name!r}")
        try:
            module = importlib.import_module(f"octile.{_LAZY[name]}")
        except ModuleNotFoundError as error:
            if error.name == "torch":
                error.msg = f"octile.{name} needs PyTorch: pip install 'octile[torch]'"
            raise
        value = module if _LAZY[name] == name else getattr(module, name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
