"""FP8 linear layers, and the conversion of a model to them."""

from octile.nn.conversion import convert
from octile.nn.inference import Linear
from octile.nn.training import TrainableLinear

__all__ = ["Linear", "TrainableLinear", "convert"]
