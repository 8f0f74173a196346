"""The Jinja stubs, the device headers that they instantiate, and the host code."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent
STUBS = ROOT / "stubs"
INCLUDE = ROOT / "include"
SOURCE = ROOT / "src"
