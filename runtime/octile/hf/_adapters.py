"""Lets PEFT's adapter layers wrap a frozen layer, and merge into it.

They read and write their `base_layer.weight` as plain numbers, and PEFT offers a library no place
to register a type of its own. So when a module takes a frozen layer as its `base_layer`, those of
its methods that touch the weight are made to run while the layer holds it in float32.
"""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

import octile
from octile.errors import UnsupportedError

_SAVED = "_octile_unmerged"


def watch_for_adapters() -> None:
    register_module_module_registration_hook(_on_registration)


def is_adapter_part(model: Module, name: str) -> bool:
    """Whether the named module is among an adapter layer's own weights, such as `lora_A`."""
    module = model
    for part in name.split(".") if name else ():
        if hasattr(module, "adapter_layer_names") and part != "base_layer":
            return True
        module = module.get_submodule(part)
    return False


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    if name == "base_layer" and hasattr(parent, "adapter_layer_names"):
        base = child.get_base_layer() if hasattr(child, "get_base_layer") else child  # type: ignore
        if isinstance(base, octile.nn.Linear):
            for method, run in _METHODS.items():
                if hasattr(parent, method):  # unlike a closure, a partial is copied and pickled
                    vars(parent)[method] = functools.partial(run, parent)


def _update_layer(adapter: Any, *arguments: Any, **keywords: Any) -> Any:
    """Some initializations, such as PiSSA's, take the adapter's start out of the weight."""
    base = adapter.get_base_layer()
    if base._is_sharded():
        return type(adapter).update_layer(adapter, *arguments, **keywords)
    with base._widened():
        return type(adapter).update_layer(adapter, *arguments, **keywords)


def _merge(adapter: Any, *arguments: Any, **keywords: Any) -> None:
    base = _whole_base(adapter)
    if not adapter.merged:
        vars(adapter)[_SAVED] = {name: _on_host(t) for name, t in base._published().items()}
    with base._widened():
        type(adapter).merge(adapter, *arguments, **keywords)


def _unmerge(adapter: Any) -> None:
    """Subtracting would round once more, and a weight would drift with each merge."""
    base, saved = _whole_base(adapter), vars(adapter).pop(_SAVED, None)
    was_merged = adapter.merged
    with base._widened():
        type(adapter).unmerge(adapter)
    if was_merged and saved:
        base.load_state_dict(saved, strict=False)


def _whole_base(adapter: Any) -> Any:
    base = adapter.get_base_layer()
    if base._is_sharded():
        raise UnsupportedError(
            "the base layer's quantized weight is sharded, so no adapter can be merged into it; "
            "save the adapter, and merge it into a model that is not sharded"
        )
    return base


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


_METHODS = {"update_layer": _update_layer, "merge": _merge, "unmerge": _unmerge}
