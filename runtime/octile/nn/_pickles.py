"""Lets pickles of earlier releases find the classes and functions that have moved since."""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any

# For each module that a pickle may name: where its classes and functions are now.
_MOVED = {
    "inference": {"Linear": "octile.nn:Linear"},
    "training": {"TrainableLinear": "octile.nn:TrainableLinear"},
    "_adapters": {
        "_update_layer": "octile.hf._adapters:_update_layer",
        "_merge": "octile.hf._adapters:_merge",
        "_unmerge": "octile.hf._adapters:_unmerge",
    },
    "_migration": {"adapt_state": "octile.hf._migration:adapt_state"},
    "_saving": {"_save_pretrained": "octile.hf._saving:_save_pretrained"},
    "_stacked": {
        "Arrangement": "octile.hf._stacked:Arrangement",
        "trainable_forward": "octile.hf._stacked:trainable_forward",
    },
    "_stored": {"Origin": "octile.hf._stored:Origin", "Stored": "octile.hf._stored:Stored"},
}


def register_old_modules() -> None:
    """Each stands in `sys.modules`, and imports a name only when a pickle asks for it."""
    for name, places in _MOVED.items():
        module = ModuleType(f"octile.nn.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, places)
        sys.modules[module.__name__] = module


def _find(places: dict[str, str], name: str) -> Any:
    if name not in places:
        raise AttributeError(name)
    return pkgutil.resolve_name(places[name])
