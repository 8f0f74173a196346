"""FP8 linear and expert layers, and the conversion of a model to them."""

from octile.nn._adapters import watch_for_adapters as _watch_for_adapters
from octile.nn.conversion import convert
from octile.nn.expert_training import trainable_moe as trainable_moe
from octile.nn.experts import Experts
from octile.nn.inference import Linear
from octile.nn.training import TrainableLinear

__all__ = ["Experts", "Linear", "TrainableLinear", "convert"]

_watch_for_adapters()
