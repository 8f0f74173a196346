"""Quantized linear and expert layers, and the conversion of a model to them."""

from octile.nn._pickles import register_old_modules as _register_old_modules
from octile.nn.conversion import convert
from octile.nn.experts import Experts
from octile.nn.experts.grouped import grouped_linear as grouped_linear
from octile.nn.experts.training import trainable_moe as trainable_moe
from octile.nn.linear.layer import Linear
from octile.nn.linear.training import TrainableLinear
from octile.nn.weight.tensor import QuantizedWeight

__all__ = ["Experts", "Linear", "QuantizedWeight", "TrainableLinear", "convert"]

_register_old_modules()
