"""Lets accelerate offload a frozen layer.

Its hooks look each parameter up by name in a saved state. There, that name holds only the data,
which they would take for the values.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from octile.nn.weight.contents import Contents
from octile.nn.weight.tensor import QuantizedWeight, held_by, wrap
from octile.scaled import FLOAT_DTYPES


def assemble_weights(layer: Any, hook: Any) -> None:
    """Makes a hook that is being attached to the layer find whole weights."""
    for each in getattr(hook, "hooks", [hook]):
        offloaded = getattr(each, "weights_map", None)
        if offloaded is not None and not isinstance(offloaded, _WholeWeights):
            each.weights_map = _WholeWeights(layer, offloaded)


class _WholeWeights(Mapping[str, Tensor]):
    def __init__(self, layer: Any, offloaded: Mapping[str, Tensor]) -> None:
        self._layer, self._offloaded = layer, offloaded

    def __getitem__(self, name: str) -> Tensor:
        """It doesn't pack on the host, which would cost more than the one call that follows."""
        layer, own = self._layer, self._layer._parameters.get(name)
        if name.endswith("_bias") and layer.arrangement.of_weight(name).interleaved:
            bias = self._offloaded[name]  # beside a weight's own tensors, it is in Octile's order
            is_sorted = not _is_values(self._offloaded.get(name.removesuffix("_bias")))
            return layer.arrangement.own_rows(name, bias) if is_sorted else bias
        if not isinstance(own, QuantizedWeight):
            return self._offloaded[name]
        weight: Any = self._offloaded.get(name)
        if isinstance(weight, QuantizedWeight):
            return weight
        if (held := held_by(own)) and not _is_values(weight):
            state = [self._offloaded[key] for key in layer._names_of(name, held)]
            weight = held.with_stored(held.translated(state)[0], None, pack=False)
        return wrap(Contents(weight, own.contents.arrangement), own.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._offloaded)

    def __len__(self) -> int:
        return len(self._offloaded)

    @property
    def dataset(self) -> Any:
        """PEFT looks for the folder of offloaded weights here."""
        return self._offloaded.dataset  # type: ignore[attr-defined]


def _is_values(weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype in FLOAT_DTYPES
