"""What the command line tells the measurements."""

from dataclasses import dataclass

from octile import timing


@dataclass(frozen=True)
class Settings:
    method: timing.Method = timing.FULL
    layouts: bool = False  # also time Octile's padded layouts
    yardsticks: bool = False
    compiled_casts: bool = True
    device: str = "cuda"
