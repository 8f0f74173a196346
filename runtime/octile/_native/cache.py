"""The launches that are prepared already. `load_rules` clears them, and needs no PyTorch."""

from collections.abc import Hashable
from typing import Any

MAX_CACHED = 4096
planned_calls: dict[Hashable, Any] = {}


def remember(key: Hashable, launch: object) -> None:
    if len(planned_calls) >= MAX_CACHED:
        planned_calls.clear()
    planned_calls[key] = launch
