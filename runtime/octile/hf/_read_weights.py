"""Finds the linear layers whose `weight` a model of transformers reads, beside calling them.

Such code takes FP8 data for the values, or casts its input to the weight's type.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FunctionType

from torch.nn import Module

REASON = "the model's own code reads its weight"
_KEPT_BY_CONVERSION = ("device", "shape")


def is_pretrained(module: Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def read_layers(model: Module) -> set[Module]:
    """It goes by the code, so a read in a branch that never runs counts too."""
    if not is_pretrained(model):
        return {layer for child in model.children() for layer in read_layers(child)}
    found = set()
    for owner in model.modules():
        kind: type = type(owner)
        endings = _read_names(kind)
        if is_pretrained(owner):  # its `dtype` is that of its first float parameter
            floats = (name for name, p in owner.named_parameters() if p.is_floating_point())
            first = next(floats, "").rpartition(".")[0].removesuffix(".base_layer")
            endings += (f"<self>.{first}",)
        for name, layer in owner.named_modules(prefix="<self>") if endings else ():
            if name.removesuffix(".base_layer").endswith(endings):  # an adapter lends its base's
                found.add(layer)
    return found


@functools.cache
def _read_names(kind: type) -> tuple[str, ...]:
    """How the names of those layers end, by `forward` and the methods that it calls."""
    if kind.__module__.startswith(("torch.", "peft.")):  # `convert` fits their code to its layers
        return ()
    endings, seen, pending = set(), set(), ["forward"]
    while pending:
        seen.add(name := pending.pop())
        method = inspect.unwrap(getattr(kind, name))
        for root, *names in _attribute_chains(method) if inspect.isfunction(method) else ():
            if "weight" in names[1:] and names[-1] not in _KEPT_BY_CONVERSION:
                path = names[: names.index("weight")]
                endings.add(".".join(["<self>" if root == "self" else "", *path]))
            if root == "self" and callable(getattr(kind, names[0], None)):
                pending += {names[0]} - seen
    return tuple(endings)


def _attribute_chains(method: FunctionType) -> Iterator[list[str]]:
    """Such as `["self", "proj", "weight"]`: what is loaded, and the attributes taken from it."""
    steps = (step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    root = None
    for loads, run in itertools.groupby(steps, lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD")):
        values = [step.argval for step in run]
        if loads:  # since Python 3.13, one instruction may load two variables
            yield [str(root[-1] if isinstance(root, tuple) else root), *values]
        root = values[-1]
