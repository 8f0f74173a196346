"""The rates and thresholds that define the GEMM's cost terms. Fitted weights multiply the terms."""

import json
from pathlib import Path
from typing import Any

# Each name has a value and a description.
ENTRIES: dict[str, tuple[Any, str]] = json.loads(
    (Path(__file__).parent / "rules/measured/nominal.json").read_text()
)
NOMINAL = {name: value for name, (value, _) in ENTRIES.items()}
