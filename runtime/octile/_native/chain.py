"""Several launches that are kept and repeated as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile._native.launch import Launch

_ALIGNMENT = 512  # of what PyTorch allocates, so the launches' plans still hold


class Chain(Launch):
    """Launches that share one cache entry, and one allocation for their intermediate tensors.

    Args:
        inputs: The tensors that `repeat` will be given.
        views: For each input, the tensor object that the launches were given for it. It starts at
            the input's address, but may have another shape.
        results: New tensors, which the launches write.
        launches: In order. They must not have been started yet.
        zeroed: Views of the results or of the launches' own tensors, to clear before the launches.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        views: Sequence[Tensor],
        results: Sequence[Tensor],
        launches: Sequence[Launch],
        zeroed: Sequence[Tensor] = (),
    ) -> None:
        given = {id(view): (i, 0) for i, view in enumerate(views)}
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
            return index, offset + int(tensor.storage_offset()) * tensor.element_size()

        self._steps = [(each.start, [*map(place, each.release())]) for each in launches]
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
        for start, places in self._steps:
            start(outputs, [addresses[index] + offset for index, offset in places])
        return outputs[: self._results]


def _memory(tensor: Tensor) -> int:
    """Identifies the tensor's storage. An address would not do, since a ZeroTensor has none."""
    return tensor.untyped_storage()._cdata
