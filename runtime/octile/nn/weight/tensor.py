"""The tensor subclass that a frozen layer has for a parameter."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octile._native.launch import current_stream
from octile.errors import ArgumentTypeError
from octile.formats import CLASSES, Quantized
from octile.nn.weight import writing
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.contents import PARTS, Contents
from octile.nn.weight.cut import Cut
from octile.nn.weight.held import Held, copied
from octile.ops.tracing import is_tracing

_AS_IT_IS = Arrangement()


class QuantizedWeight(Tensor):
    """A quantized weight that acts as the tensor of its values, in the model's type.

    Every operation of PyTorch reads the values. Views, copies and moves stay quantized, and a write
    that changes a value leaves it unquantized. The layers multiply `contents` directly.

    Attributes:
        contents: What it shares with its views.
        extent: Its shape if it covers the start of `contents` in order, and else None.
    """

    contents: Contents
    extent: tuple[int, ...] | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Tensor, requires_grad: bool = False, **marks: Any) -> Any:
        """A parameter on the same contents. accelerate calls this when it moves a weight."""
        if not isinstance(source, QuantizedWeight):
            raise ArgumentTypeError(
                "a quantized weight can't be made from a plain tensor, which may hold data without "
                "its scales; load it with the layer's load_state_dict"
            )
        return torch.nn.Parameter(source, requires_grad)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Does nothing, since `__new__` returns the finished parameter."""

    @classmethod
    def of(
        cls, weight: Quantized, dtype: torch.dtype, arrangement: Arrangement = _AS_IT_IS
    ) -> QuantizedWeight:
        """Takes over a weight in any format. `arrangement` is that of this weight alone."""
        weight = weight.unpack()
        return wrap(Contents(Held.of(type(weight), weight.as_bytes()), arrangement), dtype)

    @property
    def is_whole(self) -> bool:
        return self.extent == self.contents.shape

    def quantized(self) -> Quantized | None:
        """The weight as it was stored, in Octile's order. None if it is unquantized, or a part."""
        held = self.contents.held
        return held.quantized() if held and self.is_whole else None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, by default in its own type."""
        return self.view_of(self.contents.values(dtype or self.dtype))

    def view_of(self, values: Tensor) -> Tensor:
        """The same view of a plain tensor that stands for all of `contents`."""
        if self.extent == tuple(values.shape):
            return values
        start = values.storage_offset() + self.storage_offset()
        return values.as_strided(self.shape, self.stride(), start)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        """PyTorch's own would set the type and the shape, and keep the old contents."""
        check_values(source)
        contents = self.contents
        if isinstance(source, QuantizedWeight) and source.is_whole:
            contents = source.contents
        elif not (self.is_whole and writing.holds(contents, source.detach())):
            contents = Contents(values_of(source).contiguous(), contents.arrangement)
        if contents is not self.contents:
            self.contents.check_replaceable(contents.tensors[0])
        self.become(wrap(contents, source.dtype))

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """A parameter that is to be trained holds values. PEFT saves and loads it as such."""
        held = requires_grad and isinstance(self, torch.nn.Parameter) and held_by(self)
        if held and not (held.cut or self.is_meta):
            self.contents.replace(self.dequantize())
        return super().requires_grad_(requires_grad)

    def become(self, new: Tensor) -> None:
        """Takes on another weight's contents, type and device."""
        torch._C.TensorBase.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(vars(new))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes, which is less than that of its values."""
        if not (held := held_by(self)):
            return self.numel() * self.element_size()
        return sum(each.nbytes for each in held.memory())

    def storage(self) -> Any:
        """safetensors asks for it last, when it has found no memory in other ways."""
        raise ArgumentTypeError(
            "a quantized weight has no memory that holds its values; save the model's "
            "state_dict(), or the weight's dequantize()"
        )

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.dequantize().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.dequantize(), spec) if self.dim() == 0 else repr(self)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        name = CLASSES[self.contents.held.format].name if self.contents.held else "unquantized"
        return f"QuantizedWeight({name}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from octile.nn.weight.operators import dispatch  # it builds on this class

        return dispatch(function, args, kwargs or {})

    # Copies and pickles

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        if id(self.contents) not in memo:
            memo[id(self.contents)] = self.contents.map(lambda tensor: copied(tensor, self.device))
        return _rebuild(memo[id(self.contents)], *self.__reduce_ex__(2)[1][1:])

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        marks = {k: v for k, v in vars(self).items() if k not in ("contents", "extent")}
        view = tuple(self.shape), self.stride(), self.storage_offset()
        return _rebuild, (self.contents, self.dtype, view, self.requires_grad, marks)

    # Tracers see the tensors that the kernels read, as the attributes that `parts` names.

    @property
    def parts(self) -> tuple[str, ...]:
        return PARTS[: len(self.contents.tensors)]

    @property
    def layout_name(self) -> str | None:
        """The class of the tensors, if the kernels can run on them as this weight."""
        held, is_ready = self.contents.held, self.extent == self.contents.ready_shape
        return held.layout if held and self.extent and is_ready else None

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        contents, held = self.contents, self.contents.held
        contents.check_complete()
        quantized = held and (held.layout, held.shape)
        view = tuple(self.shape), self.stride(), self.storage_offset()
        return [*self.parts], (quantized, contents.arrangement, self.dtype, view)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], metadata: tuple[Any, ...], size: Any, stride: Any
    ) -> QuantizedWeight:
        (quantized, arrangement, dtype, view), tensors = metadata, tuple(parts.values())
        weight: Held | Tensor = tensors[0]
        if quantized:
            layout, shape = quantized
            forms = tuple((tensor.dtype, tuple(tensor.shape)) for tensor in tensors)
            weight = Held(layout, layout, tensors, shape, forms, kept=dict(enumerate(tensors)))
        return wrap(Contents(weight, arrangement), dtype, *view)

    # FSDP2's extension for gathering a tensor subclass

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> Any:
        from octile.nn.weight.fsdp import to_send

        return to_send(self, mesh, size)

    def fsdp_post_all_gather(
        self, received: Sequence[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        from octile.nn.weight.fsdp import assemble

        return assemble(self, received, metadata, dtype, out)


def wrap(
    contents: Contents,
    dtype: torch.dtype,
    size: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    offset: Any = 0,
) -> QuantizedWeight:
    """All of `contents`, or a strided view of their values."""
    size = contents.shape if size is None else tuple(size)
    in_order = tuple(math.prod(max(n, 1) for n in size[i + 1 :]) for i in range(len(size)))
    strides = in_order if strides is None else tuple(strides)
    weight: QuantizedWeight = Tensor._make_wrapper_subclass(
        QuantizedWeight, size, strides, offset, dtype=dtype, device=contents.tensors[0].device
    )
    is_start = offset == 0 and weight.is_contiguous()
    weight.contents, weight.extent = contents, size if is_start else None
    return weight


def check_values(tensor: Tensor) -> None:
    """For a tensor that is to take the place of a quantized weight's values."""
    if tensor.element_size() == 1:
        raise ArgumentTypeError(
            f"a tensor of {tensor.dtype} holds data without its scales, and can't stand for a "
            "layer's weight; load quantized tensors with the layer's load_state_dict"
        )


def values_of(weight: Tensor) -> Tensor:
    """A quantized or plain weight's values, as a plain tensor that records no gradient."""
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.detach()


def held_by(weight: object) -> Held | None:
    """The contents of a weight that is whole and still quantized."""
    is_whole = isinstance(weight, QuantizedWeight) and weight.is_whole
    return weight.contents.held if is_whole else None  # type: ignore[attr-defined]


def note_capture(weight: QuantizedWeight) -> None:
    """The default stream, which is 0, can't be captured. Asking for it costs less than the test."""
    device = weight.get_device()
    if device >= 0 and current_stream(device) and torch.cuda.is_current_stream_capturing():
        weight.contents.is_captured = True


def operand_of(weight: Tensor) -> tuple[list[Tensor], str] | None:
    """A weight as an operator's arguments, or None if it has to be multiplied as plain values."""
    if type(weight) is not QuantizedWeight:
        return None
    if not is_tracing():
        note_capture(weight)
    layout = None if weight.requires_grad and torch.is_grad_enabled() else weight.layout_name
    return ([getattr(weight, part) for part in weight.parts], layout) if layout else None


def _rebuild(
    contents: Contents, dtype: torch.dtype, view: Any, requires_grad: bool, marks: dict[str, Any]
) -> QuantizedWeight:
    """Pickles name this function."""
    weight = wrap(contents, dtype, *view)
    vars(weight).update(marks)
    weight.requires_grad = requires_grad
    return weight


for _name in PARTS:  # Dynamo 2.10 would compile a getter written in Python, over and over
    setattr(QuantizedWeight, _name, property(operator.attrgetter(f"contents.{_name}")))

torch.serialization.add_safe_globals([_rebuild, Contents, Held, Cut, Arrangement])
