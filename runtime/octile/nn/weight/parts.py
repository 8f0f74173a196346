"""Puts a weight together from tensors that come in several calls, in any order.

The calls add up to what one call with all their tensors would give. Until then, a part that fits
the present weight's other tensors takes effect at once, and any other part waits.
"""

from collections.abc import Callable, Sequence

import torch

from octile.errors import ArgumentError
from octile.formats import Int4, Quantized
from octile.formats.int4 import MIDDLE, GptqVersion
from octile.formats.nibbles import split_nibbles
from octile.nn.weight import state
from octile.nn.weight.contents import Contents
from octile.nn.weight.held import copied
from octile.nn.weight.state import REDUNDANT, Given

_ZEROS = 2  # the number of INT4's zero points
_LEAST_GROUPS, _LEAST_CORRELATION = 128, 0.5  # by chance, that is 5.6 standard deviations


class Parts:
    """One call's step. The constructor changes nothing, and `Contents.note_parts` takes the result.

    Args:
        present: Gives the present weight's state. It is None if there is no weight to join.
        stated: The version of GPTQ, if the caller knows it.

    Attributes:
        weight, tensors, version: The new weight, if there is one, and what it was read from.
        pending: The tensors that wait. The layer can't run until the others come.
        joined: The numbers of those that took effect beside the old weight's others.
        spare: Optional tensors that came after one weight, but may belong to the next.
    """

    def __init__(
        self,
        given: Given,
        shape: Sequence[int],
        contents: Contents | None,
        present: Callable[[], Given] | None,
        stated: GptqVersion | None,
    ) -> None:
        self._shape, self._stated = shape, stated
        self.weight: Quantized | None = None
        self.tensors: Given = {}
        self.version: GptqVersion = 1
        self.pending: Given = {}
        self.joined: tuple[int, ...] = ()
        self.spare: Given = dict((contents and contents.spare) or {})
        waiting, joined = (contents.pending or {}, contents.joined) if contents else ({}, ())
        is_part = not state.is_whole(given)
        if is_part:
            state.check_part(given, shape)
            given = _copies(given)
            if REDUNDANT in given:
                self.spare[REDUNDANT] = given.pop(REDUNDANT)
        own = present() if present and is_part else {}
        # A tensor that comes a second time starts another load.
        earlier = {i: own[i] for i in joined if own and given.keys().isdisjoint(joined)}
        if not is_part:
            waiting = {i: t for i, t in waiting.items() if _are_zeros(t[0]) and _is_int4(given)}
        arrived = earlier | waiting | given
        if waiting and not given:
            self.pending = waiting
        elif state.is_whole(arrived):
            self._complete(arrived, is_sure=not earlier)
        elif not self._join(arrived, own, contents):
            self.pending = waiting | given | _copies(earlier)

    def _complete(self, arrived: Given, is_sure: bool) -> None:
        """Unless `is_sure`, some of the tensors may be left from an earlier load."""
        self.version = state.gptq_version(arrived, self._shape, self._stated)
        zeros = self.spare.pop(_ZEROS, None)
        if is_sure:
            self._take(state.read(arrived, self._shape, self.version), arrived)
        elif not self._try(arrived):
            self.pending = _copies(arrived)
            return
        has_taken_zeros = zeros and _ZEROS not in arrived and self._try(arrived | {_ZEROS: zeros})
        if has_taken_zeros and not _owns_its_zeros(self.weight):  # nor does the old weight
            self.weight, self.pending = None, _copies(arrived)
            return
        if (redundant := self.spare.pop(REDUNDANT, None)) and REDUNDANT not in arrived:
            self._try(self.tensors | {REDUNDANT: redundant})

    def _join(self, arrived: Given, own: Given, contents: Contents | None) -> bool:
        """Takes a part with the present weight's other tensors, if it may."""
        if not own or not contents or not contents.held:
            return False
        has_zeros = _ZEROS in arrived and _are_zeros(arrived[_ZEROS][0])
        is_loaded = contents.held.names or contents.held.published
        # These belong to codes that will come later, and which look whole without them.
        if has_zeros and (_ZEROS in own or not is_loaded) and _ZEROS not in contents.joined:
            return False
        if _ZEROS in arrived and arrived[_ZEROS][0] == "qzeros" and self._stated != 1:
            return False  # the present weight's state is in version 1
        if arrived and not self._try(own | arrived):
            return False
        if has_zeros and not _owns_its_zeros(self.weight):
            self.spare[_ZEROS] = _copies(arrived)[_ZEROS]
        self.joined = () if has_zeros and len(arrived) == 1 else tuple(arrived)
        is_late = is_loaded and REDUNDANT in self.spare and REDUNDANT not in own
        if is_late and self._try(own | arrived | {REDUNDANT: self.spare[REDUNDANT]}):
            del self.spare[REDUNDANT]
        return True

    def _try(self, tensors: Given) -> bool:
        try:
            self._take(state.read(tensors, self._shape, self.version), tensors)
        except ArgumentError:
            return False
        return True

    def _take(self, weight: Quantized, tensors: Given) -> None:
        self.weight, self.tensors = weight, tensors


def _copies(given: Given) -> Given:
    """The caller may use their memory again before the others come."""
    tensors = state.in_order(given)
    return {
        i: (name, copied(tensors[name], tensors[name].device)) for i, (name, _) in given.items()
    }


def _are_zeros(name: str) -> bool:
    return name.endswith(Int4.checkpoint_suffixes[_ZEROS])


def _is_int4(given: Given) -> bool:
    return given[0][1].dtype == torch.int32 and given[0][0] != "qweight"


def _owns_its_zeros(weight: Quantized | None) -> bool:
    """Whether the zero points were chosen for these codes, whose mean in a group follows its own.

    The order of the calls can't show to which of two weights lone zero points belong. Those of
    real weights have a correlation near 0.85 with their own codes, and near 0 with any others.
    """
    assert isinstance(weight, Int4) and weight.zero_point is not None
    if weight.data.is_meta or (weight.zero_point == MIDDLE).all():
        return True
    first = weight.matrices()[0]
    zeros = first.grids()[1]
    means = split_nibbles(first.data).view(*zeros.shape, -1).mean(-1, dtype=torch.float32)
    correlation = torch.stack([means.flatten(), zeros.flatten().float()]).corrcoef()[0, 1]
    return zeros.numel() >= _LEAST_GROUPS and bool(correlation > _LEAST_CORRELATION)
