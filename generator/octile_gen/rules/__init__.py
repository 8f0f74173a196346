"""Measured rules: their text format, and those that are built into the library."""
