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


def interleaved(
    given: Mapping[str, Any], prefix: str, present: Tensor, steps: Mapping[str, WeightLoad]
) -> Tensor:
    """The state's bias, in the order of the `present` one. Raises if nothing shows its order."""
    bias: Tensor = given[prefix + BIAS]
    if not (gate_up := steps.get("gate_up_proj")):  # it is parametrized, and so saved as values
        return bias
    is_from_shard = any(each.has_stored for each in steps.values()) and gate_up.stays_quantized
    is_parameter = isinstance(bias, Parameter)
    is_sorted: bool | None
    if gate_up.has_stored or gate_up.has_data or prefix + "gate_up_proj_blocks" in given:
        is_sorted = gate_up.has_stored  # gpt-oss's published blocks are not the layer's own tensors
    elif isinstance(sharding.local(bias), Linked) or (is_from_shard and not is_parameter):
        is_sorted = True  # it is straight from `state_dict`, or saved with down's tensors
    else:
        is_sorted = _resembles_when_sorted(sharding.local(bias), sharding.local(present).detach())
    if is_sorted is None and not is_parameter:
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


def _resembles_when_sorted(new: Tensor, present: Tensor) -> bool | None:
    """A saved or fine-tuned bias is much closer to the present one in one order. None if not."""
    if new.is_meta or new.equal(reordered := _INTERLEAVED.own_rows(BIAS, new)):
        return False
    if present.is_meta:
        return None
    own = present.float()
    as_given, as_sorted = (own.dist(each.detach().to(own.device)) for each in (new, reordered))
    return True if 2 * as_sorted < as_given else False if 2 * as_given < as_sorted else None
