"""Loads transformers' models onto Octile's layers."""

from octile.hf._loading import from_pretrained

__all__ = ["from_pretrained"]
