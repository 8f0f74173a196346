"""Finds the order of the rows of an interleaved layer's gate_up bias, as a state loads.

Beside a quantized weight's own tensors the bias has the gate's rows first, as they do. Anywhere
else it is interleaved, as in the model's own class. Both orders have one key.
"""

import enum
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from octile.errors import UnsupportedError
from octile.nn._loading import WeightLoad
from octile.nn.weight import sharding
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.linked import Linked

BIAS = "gate_up_proj_bias"
_INTERLEAVED = Arrangement(interleaved=True)


class Unpaired(enum.Enum):
    """Which of the weight and the bias was loaded alone, and awaits the other. Pickles name it."""

    NOTHING = enum.auto()
    QUANTIZED_WEIGHT = enum.auto()
    WEIGHT_VALUES = enum.auto()
    BIAS = enum.auto()
    UNORDERED_BIAS = enum.auto()  # the layer holds it as it came, until a weight shows its order


# Whether the bias that follows such a weight has the gate's rows first.
_IS_SORTED = {Unpaired.QUANTIZED_WEIGHT: True, Unpaired.WEIGHT_VALUES: False}


def order(
    step: WeightLoad, given: dict[str, Any], key: str, bias: Tensor, unpaired: Unpaired
) -> Unpaired:
    """Makes a bias interleaved if it came with the gate's rows first. Returns what is now unpaired.

    That is the state's bias, or the layer's own `bias` if an earlier load left its order open.
    """
    weight = Unpaired.QUANTIZED_WEIGHT if step.has_stored else Unpaired.WEIGHT_VALUES
    if key not in given:
        if not step.has_data:
            return unpaired
        if unpaired is Unpaired.UNORDERED_BIAS and step.has_stored:
            interleave(bias)
        return Unpaired.NOTHING if unpaired in (Unpaired.BIAS, Unpaired.UNORDERED_BIAS) else weight
    is_sorted: bool | None = step.has_stored
    if not (step.has_stored or step.has_data):
        is_sorted = _shows_sorted(given, key, None if unpaired is Unpaired.UNORDERED_BIAS else bias)
    if is_sorted is None and (is_sorted := _IS_SORTED.get(unpaired)) is None:
        given[key] = given[key].clone()  # under `assign`, the caller's tensor would be reordered
        return Unpaired.UNORDERED_BIAS
    if is_sorted:
        given[key] = _INTERLEAVED.own_rows(BIAS, given[key])
    return Unpaired.NOTHING if step.has_data or unpaired in _IS_SORTED else Unpaired.BIAS


def interleave(bias: Tensor, source: Tensor | None = None) -> None:
    """Sets it from one with the gate's rows first, which by default is what it holds."""
    own = sharding.local(bias).detach()
    own.copy_(_INTERLEAVED.own_rows(BIAS, own if source is None else source))


def check_ordered(unpaired: Unpaired) -> None:
    if unpaired is Unpaired.UNORDERED_BIAS:
        raise UnsupportedError(
            f"{BIAS} was loaded without gate_up_proj, which shows the order of its rows; load "
            "that from the same state, or if the bias is interleaved as in the model's own class, "
            "load it again as a torch.nn.Parameter"
        )


def _shows_sorted(given: Mapping[str, Any], key: str, present: Tensor | None) -> bool | None:
    """For a bias that comes without its weight. None if nothing shows its order."""
    new = sharding.local(given[key])
    if isinstance(new, Linked):  # it is straight from `state_dict`
        return True
    has_published_weight = key.replace(BIAS, "gate_up_proj_blocks") in given
    if isinstance(given[key], Parameter) or has_published_weight or new.is_meta:
        return False
    if new.equal(reordered := _INTERLEAVED.own_rows(BIAS, new)):
        return False
    if present is None or (old := sharding.local(present).detach()).is_meta:
        return None
    # A bias that was saved or fine-tuned is much closer to the present one in one order.
    as_given, as_sorted = (old.float().dist(each.to(old.device)) for each in (new, reordered))
    return True if 2 * as_sorted < as_given else False if 2 * as_given < as_sorted else None
