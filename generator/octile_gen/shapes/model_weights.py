"""Checks the shapes derived from a config against the model that transformers builds from it."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from octile_gen.shapes.model_config import Config

_NARROW = 128  # weights with a side up to this, such as gates, stay in high precision
_MOST_PARTS = 50_000  # modules and parameters, which each take time to build


class Weight(NamedTuple):
    n: int
    k: int
    experts: int = 0


def missed_weights(config: Config, derived: Collection[Weight]) -> list[str]:
    """The decoder's weights that are neither in `derived` nor a part of a fused one that is."""
    if (decoder := _decoder(config)) is None:
        return []
    experts, missed = config.optional("num_local_experts"), []
    for siblings in _weights_by_parent(decoder):
        for name, weight in siblings.items():
            is_router = "router" in name or (weight.n == experts and not weight.experts)
            if is_router or min(weight.n, weight.k) <= _NARROW:
                continue
            others = [each for other, each in siblings.items() if other != name]
            if not _is_part(weight, others, derived):
                missed.append(f"{name} ({weight.n}x{weight.k})")
    return list(dict.fromkeys(missed))


def _is_part(weight: Weight, siblings: list[Weight], derived: Collection[Weight]) -> bool:
    """Engines join weights that take the same input. Stacks of experts may be transposed."""
    for flip in (False, True) if weight.experts else (False,):
        own, *others = (Weight(w.k, w.n, w.experts) if flip else w for w in (weight, *siblings))
        joined = {own.n}
        for other in others:
            if (other.k, other.experts) == (own.k, own.experts):
                joined |= {n + other.n for n in joined}
        if any(own._replace(n=n) in derived for n in joined):
            return True
    return False


def _weights_by_parent(decoder: Any) -> Iterable[dict[str, Weight]]:
    """The weights of the repeated layers, under their names within a layer."""
    from torch.nn import Linear
    from transformers.pytorch_utils import Conv1D

    found: dict[str, dict[str, Weight]] = defaultdict(dict)
    for path, module in decoder.named_modules():
        if not (within := re.fullmatch(r".*?\.\d+\.(.+)", path)):
            continue
        name = within[1]
        if isinstance(module, (Linear, Conv1D)) and module.weight.dim() == 2:
            n, k = (module.weight if isinstance(module, Linear) else module.weight.T).shape
            found[path.rpartition(".")[0]][name] = Weight(n, k)
        for key, stack in module.named_parameters(recurse=False):
            if stack.dim() == 3:
                found[path][f"{name}.{key}"] = Weight(stack.size(1), stack.size(2), len(stack))
    return found.values()


def _decoder(config: Config) -> Any:
    """The model on the meta device, or None if transformers can't build it, or not quickly.

    An unknown or incomplete config fails in whatever way its class does.
    """
    parts = itertools.count()

    def count_part(*registered: object) -> None:
        if next(parts) > _MOST_PARTS:
            raise OverflowError

    with contextlib.suppress(Exception):
        import torch
        from torch.nn.modules import module
        from transformers import AutoConfig, AutoModel

        built = AutoConfig.for_model(**config.values)
        with (
            torch.device("meta"),
            module.register_module_module_registration_hook(count_part),
            module.register_module_parameter_registration_hook(count_part),
        ):
            # Another attention may fetch its kernels from a hub.
            return AutoModel.from_config(built, attn_implementation="eager")
    return None
