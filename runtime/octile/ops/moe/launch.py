"""Runs an expert layer."""

import functools
from collections.abc import Callable, Hashable

from torch import Tensor

from octile._native import abi
from octile._native.launch import Launch, repeat
from octile.moe_plan import ask_moe_plan
from octile.ops.moe.args import addressable, has_even_rows, moe_args
from octile.ops.moe.call import Layer, LayerSpec, check_layer, same_layout

Reference = Callable[[Layer, LayerSpec], Tensor]
# The struct's field for each name of `Layer.inputs` that is not the field's own.
_FIELDS = {
    "x": "x.data",
    "x's scale": "x.scale",
    "gate_up's data": "gate_up.data",
    "gate_up's scale": "gate_up.scale",
    "down's data": "down.data",
    "down's scale": "down.scale",
}


def run(reference: Reference, layer: Layer) -> Tensor:
    """`reference` computes the result for CPU tensors."""
    if results := repeat(*_key_and_tensors(layer)):
        return results[0]
    spec = check_layer(layer)
    if not layer.x_data.is_cuda:
        if layer.options and layer.options.forces_a_plan():  # only the library knows what can be
            out = layer.x_data.new_empty(layer.x_data.shape, dtype=spec.out_dtype)
            ask_moe_plan(moe_args(addressable(layer, spec), spec, out))
        return reference(layer, spec)
    if layer.out is not None and not has_even_rows(layer.out):
        out = layer.out.new_empty(layer.out.shape)
        return layer.out.copy_(_launch(addressable(layer, spec)._replace(out=out), spec))
    return _launch(addressable(layer, spec), spec)


def _key_and_tensors(layer: Layer) -> tuple[Hashable, list[Tensor]]:
    """What `repeat` takes. The tensors are in the order of `Layer.inputs`, and then `out`."""
    x, gate_up, down, ids, weights, activation, *optional, on_input, out, options = layer
    try:
        x_data, x_scale = (x, None) if isinstance(x, Tensor) else x
        (gate_up_data, gate_up_scale), (down_data, down_scale) = gate_up, down
        key = ["moe", x_data.numel(), down_data.numel(), activation, on_input, options]
        ids, weights = ids.contiguous(), weights.contiguous()  # routers often give slices
        if out is x_data:  # a guard fails where it sees one tensor twice
            x_data = x_data.detach()
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None, []  # the checks name the fault
    tensors = [x_data, gate_up_data, gate_up_scale, down_data, down_scale, ids, weights]
    for tensor in (x_scale, *optional, out):
        key.append(tensor is None)
        if tensor is not None:
            tensors.append(tensor)
    return tuple(key), tensors


def _launch(layer: Layer, spec: LayerSpec) -> Tensor:
    key, tensors = _key_and_tensors(layer)
    if results := repeat(key, tensors):  # the copies may be laid out like earlier ones
        return results[0]
    x, out = layer.x_data, layer.out
    if out is None:
        out = x.new_empty(x.shape, dtype=spec.out_dtype)
    args = moe_args(layer, spec, out)
    inputs = {_FIELDS.get(name, name): tensor for name, tensor in layer.inputs().items()}
    Launch(
        abi.library().octile_moe,
        args,
        inputs,
        {"out.data": out},
        allocates=layer.out is None,
        workspace_bytes=functools.partial(_workspace_bytes, args),
        in_place="x.data" if same_layout(out, x) else None,
    ).first(key, [*inputs.values(), out])
    return out


def _workspace_bytes(args: abi.MoeArgs, stream: int) -> int:
    return ask_moe_plan(abi.on_stream(args, stream)).workspace_bytes
