"""Several launches that are kept and repeated as one."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from octile._native import launch
from octile._native.launch import Launch

_ALIGNMENT = 512  # of what PyTorch allocates, so the launches' plans still hold

# The library's function, what packs its struct, and what picks the struct's parts from a list.
_Call = tuple[Callable[[bytes], int], Callable[..., bytes], Callable[[list[Any]], Any]]


class Chain(Launch):
    """Launches that share one cache entry, and one allocation for their intermediate tensors.

    Args:
        inputs: The tensors that `repeat` will be given.
        views: For each input, the tensor objects that the launches were given for it. They lie in
            its memory, but may have other shapes and types.
        results: New tensors, which the launches write.
        launches: In order. They must not have been started yet.
        zeroed: Views of the results or of the launches' own tensors, to clear before the launches.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        views: Sequence[Sequence[Tensor]],
        results: Sequence[Tensor],
        launches: Sequence[Launch],
        zeroed: Sequence[Tensor] = (),
    ) -> None:
        given = {
            id(view): (i, _offset(view) - _offset(inputs[i]))
            for i, own in enumerate(views)
            for view in own
        }
        starts = {_memory(each): (len(inputs) + i, 0) for i, each in enumerate(results)}
        scratch_bytes = 0

        def place(tensor: Tensor) -> tuple[int, int]:
            """The index of a tensor of the call, and an offset in bytes from its address."""
            nonlocal scratch_bytes
            if id(tensor) in given:
                return given[id(tensor)]
            if (memory := _memory(tensor)) not in starts:
                assert memory not in map(_memory, inputs), "a launch has an input's unlisted view"
                starts[memory] = len(inputs) + len(results), scratch_bytes
                scratch_bytes += -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
            index, offset = starts[memory]
            return index, offset + _offset(tensor)

        self._steps = [(each, [*map(place, each.release())]) for each in launches]
        self._places = [each for _, places in self._steps for each in places]
        self._direct: dict[int, tuple[list[_Call], list[bytes]] | None] = {}
        self._zeroed = [(*place(each), each.shape, each.stride()) for each in zeroed]
        self._results = len(results)
        scratch = [inputs[0].new_empty(scratch_bytes, dtype=torch.uint8)] if scratch_bytes else []
        numbered: Any = (dict(enumerate(each)) for each in (inputs, [*results, *scratch]))
        unused: Any = None
        super().__init__(unused, unused, *numbered, allocates=True)

    def start(self, outputs: Sequence[Tensor], addresses: list[int]) -> Sequence[Tensor]:
        outputs = outputs or self._allocate(addresses)
        for index, offset, shape, strides in self._zeroed:  # offsets in bytes suit FP8 and uint8
            outputs[index - self._inputs].as_strided(shape, strides, offset).zero_()
        stream = launch.current_stream(self._device)
        direct = self._direct.get(stream)
        if direct and self._device == launch.current_device():
            values = [addresses[index] + offset for index, offset in self._places] + direct[1]
            for function, pack, arrange in direct[0]:
                if function(pack(*arrange(values))):
                    break  # no launch adds to its output, so all can start again and say why
            else:
                return outputs[: self._results]
        for each, places in self._steps:
            each.start(outputs, [addresses[index] + offset for index, offset in places])
        self._direct[stream] = self._direct_calls(stream)
        return outputs[: self._results]

    def _direct_calls(self, stream: int) -> tuple[list[_Call], list[bytes]] | None:
        """The launches as bare calls of the library, or None if one of them needs more.

        A call picks its struct's parts from one list: the addresses of all launches, and then the
        returned bytes, which lie between the addresses.
        """
        calls: list[_Call] = []
        gaps: list[bytes] = []
        first = 0
        for each, places in self._steps:
            if not (bare := each.bare_call(stream)):
                return None
            function, template = bare
            start = len(self._places) + len(gaps)
            indices = [
                *range(start, start + len(template.gaps)),
                *range(first, first + len(places)),
            ]
            calls.append((function, template.pack, itemgetter(*template.arrange(indices))))
            gaps += template.gaps
            first += len(places)
        return calls, gaps


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _memory(tensor: Tensor) -> int:
    """Identifies the tensor's storage. An address would not do, since a ZeroTensor has none."""
    return tensor.untyped_storage()._cdata
