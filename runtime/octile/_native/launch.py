"""The one way to prepare a launch, and to repeat it.

A small kernel takes less time than the host needs to launch it. So an operation first tries
`repeat`, which only fills in addresses. If that declines, the operation checks its arguments, fills
the struct, makes a `Launch` and calls its `first`. A launch is cached under two keys: an exact one,
and a coarse one that is cheaper to build and whose hit a guard confirms.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from ctypes import Structure
from math import gcd
from typing import Any

import torch
from torch import Tensor

from octile._native.abi import INVALID, Template, check, on_stream
from octile._native.cache import planned_calls, remember
from octile._native.memory import check_not_lazy, is_lazy, resolved, span_bytes

# torch.cuda's public functions cost microseconds a call. CPU builds lack these two.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
increment_versions = torch._C._increment_version  # the public wrapper takes twice as long
_allocate_workspace = torch.empty
_empty_strided_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_data_ptr = Tensor.data_ptr
_NO_KEY = (AttributeError, RuntimeError, TypeError)  # not a dense tensor, or an unhashable setting


class Launch:
    """A checked and planned call of the library, for any tensors laid out like these.

    Args:
        function: The library's function, which takes the struct's address.
        args: The struct.
        inputs, outputs: The tensors, by the struct's field for each, such as "a.data".
        allocates: The outputs are new tensors on every call, and not the caller's.
        workspace_bytes: Plans the call for a stream, if the struct has a workspace. A green
            context's stream has fewer SMs, and so other plans.
        checks_overlap: The library itself refuses outputs that overlap other tensors.
        in_place: The field of an input whose very memory the output may take.
        shifts: For a call that takes several launches, the bytes that each adds to each address.
    """

    def __init__(
        self,
        function: Callable[..., int],
        args: Structure,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        *,
        allocates: bool,
        workspace_bytes: Callable[[int], int] | None = None,
        checks_overlap: bool = False,
        in_place: str | None = None,
        shifts: Iterable[Sequence[int]] = (),
    ) -> None:
        self._first_tensors = tensors = [*inputs.values(), *outputs.values()]
        self._function, self._device, self._inputs = function, tensors[0].get_device(), len(inputs)
        self._allocators = [_allocator(t) for t in outputs.values()] if allocates else []
        self._quick_allocators = (
            [_quick_allocator(t) for t in outputs.values()] if allocates else []
        )
        self._args, self._fields, self._shifts = args, [*inputs, *outputs], list(shifts)
        self._ask_workspace_bytes, self._place = workspace_bytes, tensors[0].device
        self._by_stream: dict[int, tuple[Template, int]] = {}
        self.guard = _guard_for(tensors[: len(inputs)] if allocates else tensors)
        self.written = None if allocates else slice(len(inputs), None)
        shared = self._fields.index(in_place) if in_place else None
        self.overlaps = (
            [] if allocates or checks_overlap else _overlaps(tensors, len(inputs), shared)
        )

    def first(self, settings: Hashable) -> Sequence[Tensor]:
        """Launches on the tensors that it was made from, and caches itself for `repeat`."""
        tensors, self._first_tensors = self._first_tensors, []  # the cache must not keep them alive
        if any(map(is_lazy, tensors)):
            return self._start_resolved(tensors)
        addresses = [tensor.data_ptr() for tensor in tensors]
        outputs = self.start(tensors[self._inputs :], addresses)
        given = len(tensors) if self.written else self._inputs
        with contextlib.suppress(TypeError):  # a setting is unhashable, such as a list for a block
            key = _coarse_key(settings, addresses[:given])
            remember(_exact_key(key, tensors[:given]), self)
        return outputs

    def start(self, outputs: Sequence[Tensor], addresses: list[int]) -> Sequence[Tensor]:
        """Launches on the device's current stream. Without `outputs`, it allocates them."""
        outputs = outputs or self._allocate(addresses)
        stream = current_stream(device := self._device)
        template, size = self._by_stream.get(stream) or self._plan(stream)
        if size:
            # The allocator reuses this only in stream order, and a captured graph keeps its own.
            workspace = _allocate_workspace(size, dtype=torch.uint8, device=self._place)
            addresses.append(workspace.data_ptr())
        if self._shifts or device != current_device():
            status = self._start_each(template, addresses)
        else:  # template.fill, without the cost of a call
            status = self._function(template.pack(*template.arrange(template.gaps + addresses)))
        if status:
            # The default stream follows the current context, so its plan may have changed.
            if status == INVALID and self._plan(stream)[1] > size:
                return self.start(outputs, addresses[: len(self._fields)])
            check(status)
        if self.written:
            increment_versions(outputs)
        return outputs

    def given_as(self, inputs: Sequence[Tensor]) -> "Launch":
        """Lets `repeat` be given other views of the inputs, which start at the same addresses."""
        assert len(inputs) == self._inputs and not self.written
        self._first_tensors[: self._inputs] = inputs
        self.guard = _guard_for(inputs)
        return self

    def release(self) -> list[Tensor]:
        """Hands its tensors to a `Chain`, which starts it from then on."""
        tensors, self._first_tensors, self.written = self._first_tensors, [], None
        return tensors

    def bare_call(self, stream: int) -> tuple[Callable[..., int], Template] | None:
        """The function and its struct on a stream that it has run on, if that is all it takes."""
        template, workspace_bytes = self._by_stream[stream]
        return None if workspace_bytes or self._shifts else (self._function, template)

    def _allocate(self, addresses: list[int]) -> list[Tensor]:
        outputs = []
        is_current = self._device == current_device()
        for allocate in self._quick_allocators if is_current else self._allocators:
            outputs.append(new := allocate())
            addresses.append(new.data_ptr())
        return outputs

    def _start_resolved(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Launches on copies of lazy inputs. It is never cached, so `repeat` declines them."""
        inputs, outputs = tensors[: self._inputs], tensors[self._inputs :]
        for output in outputs:
            check_not_lazy("out", output)
        copies = [resolved(tensor) for tensor in inputs]
        return self.start(outputs, [tensor.data_ptr() for tensor in (*copies, *outputs)])

    def _plan(self, stream: int) -> tuple[Template, int]:
        """The struct for a stream, and the size of its workspace."""
        args, size = on_stream(self._args, stream), 0
        if self._ask_workspace_bytes:
            with torch.cuda.device(self._device):
                args.workspace_bytes = size = self._ask_workspace_bytes(stream)
        planned = Template(args, [*self._fields, "workspace"] if size else self._fields), size
        self._by_stream[stream] = planned
        return planned

    def _start_each(self, template: Template, addresses: list[int]) -> int:
        moved = [list(map(operator.add, addresses, (*shift, 0))) for shift in self._shifts]
        with torch.cuda.device(self._device):
            for each in moved or [addresses]:
                if status := self._function(template.fill(each)):
                    return status
        return 0


def repeat(settings: Hashable, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """Runs a cached launch and returns its outputs; or None, if the call needs its checks.

    Args:
        settings: The operation, which of its optional tensors are given, and its other arguments.
            Include a size or two, so that a program with many sizes seldom needs the exact key.
        tensors: The inputs and then the caller's outputs, in the order that `Launch` had them.
    """
    try:
        addresses = [*map(_data_ptr, tensors)]
        key = settings if gcd(16, *addresses) == 16 else _coarse_key(settings, addresses)
        launch: Launch | None = planned_calls.get(key)
        if launch is None or not launch.guard(*tensors):
            launch = planned_calls.get(_exact_key(key, tensors))
            if launch is None:
                return None
            remember(key, launch)
    except _NO_KEY:
        return None
    if (written := launch.written) is None:
        return launch.start((), addresses)
    for i, j, low, high in launch.overlaps:
        if low < addresses[i] - addresses[j] < high:
            return None
    outputs = tensors[written]
    for output in outputs:
        if output.requires_grad and torch.is_grad_enabled():  # the checks may refuse that
            return None
    return launch.start(outputs, addresses)


def _coarse_key(settings: Hashable, addresses: Sequence[int]) -> Hashable:
    """Plans and checks depend on addresses only through their alignment, which is mostly 16."""
    return settings if gcd(16, *addresses) == 16 else (settings, *[at & 15 for at in addresses])


def _exact_key(coarse_key: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    return coarse_key, *[(t.shape, t.stride(), t.dtype, t.device, is_lazy(t)) for t in tensors]


def _guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that passes only tensors with these shapes, strides, types and devices.

    Dynamo's check does that in one call, where reading the attributes takes twenty. It is no public
    part of PyTorch, so without it the guard passes nothing, and the exact key decides.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    try:
        from torch._C._dynamo.guards import TensorGuards

        guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        passes: Callable[..., bool] = guards.check
    except (ImportError, AttributeError, TypeError):
        return lambda *tensors: False
    return passes


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    layout = tuple(like.shape), like.stride()
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def _quick_allocator(like: Tensor) -> Callable[[], Tensor]:
    """Allocates on the current device as Inductor's code does, in half the time."""
    if like.device.type != "cuda" or not _empty_strided_cuda:
        return _allocator(like)
    return functools.partial(_empty_strided_cuda, tuple(like.shape), like.stride(), like.dtype)


def _overlaps(
    tensors: Sequence[Tensor], inputs: int, shared: int | None
) -> list[tuple[int, int, int, int]]:
    """(i, j, low, high): tensor i may overwrite j if their addresses differ by between the two."""
    spans = [span_bytes(tensor) for tensor in tensors]
    ranges = []
    for i in range(inputs, len(tensors)):
        for j in range(i):
            if j == shared:
                ranges += [(i, j, -spans[i], 0), (i, j, 0, spans[j])]
            else:
                ranges.append((i, j, -spans[i], spans[j]))
    return ranges
