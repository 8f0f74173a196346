"""Finds the order of the rows of an interleaved layer's gate_up bias, as a state loads.

Beside a quantized weight's own tensors the bias has the gate's rows first, as they do. Anywhere
else it is interleaved, as in the model's own class. Both orders have one key, so a load must show
which it brings. Earlier and later loads show nothing, since they may come from another source.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from octile.errors import ArgumentError
from octile.nn._loading import WeightLoad
from octile.nn.weight import sharding
from octile.nn.weight.arrangement import Arrangement
from octile.nn.weight.linked import Linked

BIAS = "gate_up_proj_bias"
_INTERLEAVED = Arrangement(interleaved=True)


def as_interleaved(
    given: Mapping[str, Any], prefix: str, present: Tensor, steps: Mapping[str, WeightLoad]
) -> Tensor:
    """The state's bias, in the order of the `present` one. Raises if nothing shows its order."""
    bias: Tensor = given[prefix + BIAS]
    is_sorted = _is_sorted(given, prefix, present, steps)
    if is_sorted is None and not isinstance(bias, Parameter):
        raise ArgumentError(
            f"{BIAS} comes without gate_up_proj, which shows the order of its rows; load both in "
            "one call, or if the bias is interleaved as in the model's own class, pass it as a "
            "torch.nn.Parameter"
        )
    return _INTERLEAVED.own_rows(BIAS, bias) if is_sorted else bias


def interleave(bias: Tensor, source: Tensor | None = None) -> None:
    """Sets it from one with the gate's rows first, which by default is what it holds."""
    own = sharding.local(bias).detach()
    own.copy_(_INTERLEAVED.own_rows(BIAS, own if source is None else source))


def _is_sorted(
    given: Mapping[str, Any], prefix: str, present: Tensor, steps: Mapping[str, WeightLoad]
) -> bool | None:
    """Whether the state's bias has the gate's rows first. None if nothing shows that."""
    bias, gate_up = given[prefix + BIAS], steps.get("gate_up_proj")
    if not gate_up:  # it is parametrized, and so saved as values
        return False
    if gate_up.has_stored:
        return True
    if gate_up.has_data or prefix + "gate_up_proj_blocks" in given:
        return False  # the weight comes as plain values, or as gpt-oss publishes it
    if isinstance(sharding.local(bias), Linked):  # it is straight from `state_dict`
        return True
    is_beside_quantized_down = any(each.has_stored for each in steps.values())
    if is_beside_quantized_down and gate_up.stays_quantized and not isinstance(bias, Parameter):
        return True
    return _resembles_when_sorted(sharding.local(bias), sharding.local(present).detach())


def _resembles_when_sorted(new: Tensor, present: Tensor) -> bool | None:
    """A saved or fine-tuned bias is much closer to the present one in one order. None if not."""
    if new.is_meta or new.equal(reordered := _INTERLEAVED.own_rows(BIAS, new)):
        return False
    if present.is_meta:
        return None
    own = present.float()
    as_given, as_sorted = (own.dist(each.detach().to(own.device)) for each in (new, reordered))
    return True if 2 * as_sorted < as_given else False if 2 * as_given < as_sorted else None
