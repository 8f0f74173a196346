"""Jinja stubs, and under include/ the kernel headers and the host code."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent
INCLUDE = ROOT / "include"
