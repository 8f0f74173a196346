"""Measured rules and fitted costs: their files, and how they are built into the library."""

from pathlib import Path

MEASURED = Path(__file__).with_name("measured")
