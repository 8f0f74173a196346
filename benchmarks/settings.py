"""What the command line tells the measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.contest import Entry
from benchmarks.report.results import NOT_OURS, OPTIONAL_PEERS
from octile.tune import timing


@dataclass(frozen=True)
class Settings:
    method: timing.Method = timing.FULL
    peers: tuple[str, ...] = OPTIONAL_PEERS  # with none of them, Octile runs alone
    layouts: bool = False  # also time Octile's padded layouts
    yardsticks: bool = False
    compiled_casts: bool = True
    tokens: tuple[int, ...] = ()  # only the layers with these numbers; empty means all
    experts: tuple[int, ...] = ()
    model_layers: int = 24
    device: str = "cuda"

    def admitted(self, entries: Sequence[Entry]) -> list[Entry]:
        unwanted = tuple(set(OPTIONAL_PEERS) - set(self.peers)) if self.peers else NOT_OURS
        return [entry for entry in entries if not entry.contender.startswith(unwanted)]
