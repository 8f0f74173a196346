"""What PyTorch's operators do with a `QuantizedWeight`.

Three rules cover them all: a view shares the contents, a write goes to the contents, and any other
operator gets the values. A few operators have a shortcut that keeps the weight quantized.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from octile.errors import UnsupportedError
from octile.nn.weight import fsdp, writing
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import copied
from octile.nn.weight.linked import finished, written_arguments
from octile.nn.weight.low_rank import LowRankSum
from octile.nn.weight.tensor import QuantizedWeight, check_values, wrap
from octile.ops.tracing import PLAIN_TYPES

aten = torch.ops.aten


def dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first: Any = args[0] if args else None
    name = operator.overloadpacket.__name__
    is_ours = isinstance(first, QuantizedWeight)
    if is_ours and operator in _SHORTCUTS and not _is_traced(first):
        result = _SHORTCUTS[operator](*args, **kwargs)
        if result is not NotImplemented:
            return result
    # In inference mode, composite operators such as `reshape` and `to` arrive whole.
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if is_ours and (operator is aten.view.dtype or torch.Tag.inplace_view in operator.tags):
        raise UnsupportedError(
            f"{name} would reinterpret a quantized weight's memory; use its dequantize() for the "
            "values, or the layer's state_dict() for the data and scales"
        )
    if written := written_arguments(operator, args, kwargs, QuantizedWeight):
        return _write(operator, args, kwargs, written)
    if is_ours and operator.is_view:
        return _view(operator, first, args[1:], kwargs)
    if is_ours and (name.startswith("new_") or name.endswith("_like")):  # they read no values
        args = (_first_part(first).new_empty((), dtype=first.dtype).expand(first.shape), *args[1:])
    args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return operator(*args, **kwargs)


def _first_part(weight: QuantizedWeight) -> Tensor:
    return weight.contents.tensors[0]


def _is_traced(weight: Any) -> bool:
    return type(_first_part(weight)) not in PLAIN_TYPES


def _view(operator: Any, weight: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator runs on the meta device, which gives the view's sizes and strides."""
    contents = weight.contents

    def shared(like: Tensor) -> Tensor:
        with torch.inference_mode(weight.is_inference()):  # autograd ties a view to its base
            return wrap(contents, weight.dtype, like.shape, like.stride(), like.storage_offset())

    if operator in (aten.detach.default, aten.alias.default) or (
        operator is aten.view.default and tuple(args[0]) == weight.extent
    ):
        return shared(weight)
    if _is_traced(weight):  # a graph holds plain values, and refuses to write to the weight
        return operator(weight.dequantize(), *args, **kwargs)
    like = weight.view_of(torch.empty(contents.padded_shape, device="meta"))
    return tree_map_only(Tensor, shared, operator(like, *args, **kwargs))


def _write(operator: Any, args: Any, kwargs: Any, written: list[QuantizedWeight]) -> Any:
    if any(map(_is_traced, written)):
        raise UnsupportedError(
            "traced code writes to a quantized weight; make that change before compiling"
        )
    values = {weight.contents: weight.contents.values(weight.dtype) for weight in written}
    weights: dict[int, QuantizedWeight] = {}

    def plain(weight: QuantizedWeight) -> Tensor:
        is_written = weight.contents in values
        tensor = weight.view_of(values[weight.contents]) if is_written else weight.dequantize()
        weights[id(tensor)] = weight
        return tensor

    args, kwargs = tree_map_only(QuantizedWeight, plain, (args, kwargs))
    result = finished(operator, operator(*args, **kwargs))
    for contents, tensor in values.items():
        writing.store(contents, tensor)
    return tree_map_only(Tensor, lambda tensor: weights.get(id(tensor), tensor), result)


# The shortcuts. Each returns NotImplemented where the general rule applies.


def _mapped(weight: QuantizedWeight, function: Callable[[Tensor], Tensor]) -> Any:
    if weight.extent not in (weight.contents.shape, weight.contents.padded_shape):
        return NotImplemented
    return wrap(weight.contents.map(function), weight.dtype, weight.shape)


def _to_copy(
    weight: QuantizedWeight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **rest: Any,
) -> Any:
    if dtype not in (None, weight.dtype):  # straight from the scales, so that it rounds once
        values = weight.dequantize(dtype if dtype.is_floating_point else None)
        return aten._to_copy(values, dtype=dtype, device=device, **rest)
    return _mapped(weight, lambda tensor: copied(tensor, device or weight.device))


def _copy(weight: QuantizedWeight, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(source, QuantizedWeight):
        check_values(source)
        return NotImplemented
    contents, theirs = weight.contents, source.contents
    if contents is theirs and weight.extent and weight.extent == source.extent:
        return weight
    if fsdp.fill_shard(weight, source):
        return weight
    is_alike = weight.extent == source.extent and contents.arrangement == theirs.arrangement
    if not (weight.is_whole and source.is_whole and is_alike):
        return NotImplemented
    if held := theirs.held:
        form = held.names, held.cut, held.published
        contents.replace(contents.prepare(held.format, held.stored(), *form))
    else:
        contents.replace(theirs.tensors[0].to(weight.device, weight.dtype, copy=True))
        contents.before_merge, contents.merges = theirs.before_merge, theirs.merges
    return weight


def _add(weight: QuantizedWeight, update: Any, alpha: float = 1) -> Any:
    if not (weight.is_whole and type(update) in PLAIN_TYPES and update.shape == weight.shape):
        return NotImplemented
    update = update.to_dense()
    writing.add(weight.contents, weight.dtype, update if alpha == 1 else update * alpha)
    return weight


def _empty_like(weight: QuantizedWeight, **options: Any) -> Any:
    """`scatter` would read a list of chunks at null addresses, unless its output is one of ours."""
    if not weight._is_view() or options.get("dtype") or options.get("device"):
        return NotImplemented
    values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    return wrap(Contents(values, Arrangement()), weight.dtype)


def _record_stream(weight: QuantizedWeight, stream: Any) -> None:
    for tensor in weight.contents.tensors:
        aten.record_stream(tensor, stream)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _to_copy,
    aten.clone.default: _to_copy,
    aten.copy_.default: _copy,
    aten.add_.Tensor: _add,
    aten.sub_.Tensor: lambda weight, update, alpha=1: _add(weight, update, -alpha),
    aten.baddbmm.default: LowRankSum.of,
    aten.empty_like.default: _empty_like,
    aten.new_zeros.default: fsdp.empty_shard,
    aten._pin_memory.default: lambda weight, *_: _mapped(weight, Tensor.pin_memory),
    aten.is_pinned.default: lambda weight, *_: _first_part(weight).is_pinned(),
    aten.record_stream.default: _record_stream,
}
