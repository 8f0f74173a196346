"""Opens the layers and models that releases before 0.2.0 pickled."""

import functools
import pkgutil
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octile.formats import Mxfp4, Mxfp8, from_stored
from octile.formats.earlier import is_earlier_mxfp4, unpack_earlier_mxfp4
from octile.nn.weight.held import Held
from octile.ops.pack import pack_weight
from octile.scaled import scale_shape

# For each module that a pickle may name: where its classes and functions are now.
_MOVED = {
    "inference": {"Linear": "octile.nn:Linear"},
    "training": {"TrainableLinear": "octile.nn:TrainableLinear"},
    "_adapters": {name: f"{__name__}:{name}" for name in ("_update_layer", "_merge", "_unmerge")},
    "_held": {"Layout": f"{__name__}:_Layout"},
    "_migration": {"adapt_state": "octile.hf._adopting:adapt_state"},
    "_saving": {"_save_pretrained": "octile.hf._adopting:_save_pretrained"},
    "_stacked": {
        "Arrangement": "octile.nn.weight.arrangement:Arrangement",
        "trainable_forward": "octile.hf._stacked:trainable_forward",
    },
    "_stored": {"Origin": "octile.hf._stored:Origin", "Stored": "octile.hf._stored:PickledStored"},
}
_RESIDUE = ("mx_scale", "rounded_at", "rounded_bytes")


class _Layout(NamedTuple):
    """How the checkpoint had stored a weight."""

    weight_name: str = "weight"
    scale_name: str = "weight_scale_inv"
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32
    scale_shape: tuple[int, ...] | None = None  # where it was not a matrix


def register_old_modules() -> None:
    """Each stands in `sys.modules`, and imports a name only when a pickle asks for it."""
    for name, places in _MOVED.items():
        module = ModuleType(f"octile.nn.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, places)
        sys.modules[module.__name__] = module


def upgrade(layer: Any) -> None:
    """Joins the parameters and buffers that were a weight's data, scale and residue."""
    attributes, parameters = vars(layer), layer._parameters
    layouts = attributes.pop("_layouts", None) or {"weight": attributes.pop("_layout", _Layout())}
    if not all(each.scale_name in parameters for each in layouts.values()):
        return
    attributes.pop("_version", None)
    if "_arrangement" in attributes:
        layer.arrangement = attributes.pop("_arrangement")
    biases = [each for name, each in parameters.items() if "bias" in name and each is not None]
    dtype = attributes.pop("_float_dtype", biases[0].dtype if biases else torch.bfloat16)
    for name, layout in layouts.items():
        prefix = "" if name == "weight" else f"{name}_"
        residue = [layer._buffers.pop(prefix + part, None) for part in _RESIDUE]
        tensors = [parameters.pop(each).detach() for each in layout[:2]]
        layer._hold(name, _held(layout, tensors, () if residue[0] is None else residue), dtype)
    for name in parameters.keys() & layer._kept_names:
        layer.register_buffer(name, parameters.pop(name).detach())
    for name in layer._biases.values():  # the state has each weight before its bias
        parameters[name] = parameters.pop(name)


def _held(layout: _Layout, tensors: list[Tensor], residue: Any) -> Held:
    if is_earlier_mxfp4(*tensors):
        tensors = [*pack_weight(unpack_earlier_mxfp4(*tensors))]
    operand = from_stored("the pickled weight", *tensors)
    format, scale = type(operand), tuple(tensors[1].shape)
    if operand.is_packed:
        format, scale = Mxfp4, scale_shape(operand.shape, operand.block)
    elif residue:
        format, scale = Mxfp8, tuple(residue[0].shape)
    scale = scale if layout.scale_shape is None else layout.scale_shape
    forms = (layout.weight_dtype, tuple(tensors[0].shape)), (layout.scale_dtype, scale)
    classes = format.__name__, type(operand).__name__
    return Held(*classes, operand.as_bytes(), operand.shape, forms, layout[:2], tuple(residue))


def _find(places: dict[str, str], name: str) -> Any:
    if name not in places:
        raise AttributeError(name)
    return pkgutil.resolve_name(places[name])


def _own_method(name: str, adapter: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT's layers were pickled with three methods replaced. Their own serve now."""
    return getattr(type(adapter), name)(adapter, *arguments, **keywords)


_update_layer, _merge, _unmerge = (
    functools.partial(_own_method, name) for name in ("update_layer", "merge", "unmerge")
)
