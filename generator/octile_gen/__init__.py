"""Octile's generator: enumerates kernel instances, renders their sources and builds the library."""

__version__ = "0.2.0"
