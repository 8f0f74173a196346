"""Block-scaled FP8 kernels for NVIDIA Hopper."""

import importlib
from typing import TYPE_CHECKING

from octile.errors import ArgumentError as ArgumentError
from octile.errors import ArgumentTypeError as ArgumentTypeError
from octile.errors import CudaError as CudaError
from octile.errors import LibraryError as LibraryError
from octile.errors import OctileError as OctileError
from octile.errors import UnsupportedError as UnsupportedError
from octile_gen import __version__ as __version__

# Names load on first use, so the dispatcher can be asked without PyTorch. Each is
# listed twice: with its module in this table, and for type checkers below. No module may share
# its name with a function, since importing the module would replace the function.
_LAZY = {
    "dequantize": "ops.cast.api",
    "quantize": "ops.cast.api",
    "quantize_both": "ops.cast.api",
    "rms_norm_quantize": "ops.cast.api",
    "scale_dim0": "ops.cast.api",
    "scale_dim1": "ops.cast.api",
    "silu_mul_quantize": "ops.cast.api",
    "reference": "reference",
    "Scaled": "scaled",
    "Packed": "formats",
    "KernelInfo": "dispatch",
    "Plan": "dispatch",
    "explain": "dispatch",
    "kernels": "dispatch",
    "load_rules": "dispatch",
    "recommended_alignment": "dispatch",
    "Indices": "groups",
    "Masked": "groups",
    "Offsets": "groups",
    "gemm": "ops.gemm.api",
    "grouped_gemm": "ops.gemm.api",
    "k_grouped_gemm": "ops.gemm.api",
    "Activation": "activation",
    "fused_moe": "ops.moe.api",
    "MoePlan": "dispatch.moe",
    "explain_moe": "dispatch.moe",
    "Options": "options",
    "pack": "ops.pack",
    "Routing": "ops.route.api",
    "route": "ops.route.api",
    "deep_gemm": "deep_gemm",
    "nn": "nn",
    "linear": "nn.linear.training",
    "quantized_linear": "nn.linear.layer",
    "trainable_moe": "nn.experts.training",
    "hf": "hf",
}
_ERRORS = [name for name in list(globals()) if name.endswith("Error")]

if TYPE_CHECKING:
    from octile import deep_gemm as deep_gemm
    from octile import hf as hf
    from octile import nn as nn
    from octile import reference as reference
    from octile.activation import Activation as Activation
    from octile.dispatch import KernelInfo as KernelInfo
    from octile.dispatch import Plan as Plan
    from octile.dispatch import explain as explain
    from octile.dispatch import kernels as kernels
    from octile.dispatch import load_rules as load_rules
    from octile.dispatch import recommended_alignment as recommended_alignment
    from octile.dispatch.moe import MoePlan as MoePlan
    from octile.dispatch.moe import explain_moe as explain_moe
    from octile.formats import Packed as Packed
    from octile.groups import Indices as Indices
    from octile.groups import Masked as Masked
    from octile.groups import Offsets as Offsets
    from octile.nn.experts.training import trainable_moe as trainable_moe
    from octile.nn.linear.layer import quantized_linear as quantized_linear
    from octile.nn.linear.training import linear as linear
    from octile.ops.cast.api import dequantize as dequantize
    from octile.ops.cast.api import quantize as quantize
    from octile.ops.cast.api import quantize_both as quantize_both
    from octile.ops.cast.api import rms_norm_quantize as rms_norm_quantize
    from octile.ops.cast.api import scale_dim0 as scale_dim0
    from octile.ops.cast.api import scale_dim1 as scale_dim1
    from octile.ops.cast.api import silu_mul_quantize as silu_mul_quantize
    from octile.ops.gemm.api import gemm as gemm
    from octile.ops.gemm.api import grouped_gemm as grouped_gemm
    from octile.ops.gemm.api import k_grouped_gemm as k_grouped_gemm
    from octile.ops.moe.api import fused_moe as fused_moe
    from octile.ops.pack import pack as pack
    from octile.ops.route.api import Routing as Routing
    from octile.ops.route.api import route as route
    from octile.options import Options as Options
    from octile.scaled import Scaled as Scaled
else:
    __all__ = [*_ERRORS, *_LAZY]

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
