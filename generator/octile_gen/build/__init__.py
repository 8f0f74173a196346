"""Turns instances into sources, and sources into a library."""
