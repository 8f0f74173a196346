"""Expert layers: frozen in a quantized format, or trainable with FP8 products."""

from octile.nn.experts.layer import Experts

__all__ = ["Experts"]
