"""For torchtitan's command line: `--override.imports octile.torchtitan.experts`."""

import dataclasses
import functools
from typing import Any

from torchtitan.config.override import derive, override
from torchtitan.models import common

from octile.errors import UnsupportedError
from octile.nn.experts import _torchtitan

# Release 0.3 has a module for all of a layer's experts, and later ones have one for each weight.
_EXPERTS = getattr(common.linear, "GroupedLinear", None) or common.moe.GroupedExperts


@override(target=_EXPERTS.Config, description="Octile's FP8 products for the experts")
def experts(config: Any) -> Any:
    """The same config, whose modules are converted as they are built."""
    return derive(config, _converting(config.__class__))


@functools.cache
def _converting(kind: Any) -> type[Any]:
    def build(self: Any, **arguments: Any) -> Any:
        module = kind.build(self, **arguments)
        if reason := _torchtitan.unsupported_reason(module, trainable=True):
            raise UnsupportedError(
                f"octile.torchtitan.experts can't convert a {type(module).__name__}: {reason}; "
                "leave out this override, or the converter that gave the experts that class"
            )
        _torchtitan.make_trainable(module)
        return module

    return dataclasses.make_dataclass(
        "OctileConfig", (), bases=(kind,), namespace={"build": build}, kw_only=True, slots=True
    )
