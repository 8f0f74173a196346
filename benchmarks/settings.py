"""What the command line tells the measurements."""

from dataclasses import dataclass

from benchmarks.report.results import LAYER_PEERS
from octile.tune import timing


@dataclass(frozen=True)
class Settings:
    method: timing.Method = timing.FULL
    layouts: bool = False  # also time Octile's padded layouts
    yardsticks: bool = False
    compiled_casts: bool = True
    # The expert layer's suites, and `mx`. Empty sizes choose every problem.
    layer_peers: tuple[str, ...] = LAYER_PEERS
    tokens: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()
    device: str = "cuda"
