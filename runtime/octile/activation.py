"""The activation between an expert's two products."""

import functools
from dataclasses import dataclass
from typing import Any

from octile._checks import check_bool, check_choice, check_float
from octile._native import abi
from octile.errors import ArgumentError, ArgumentTypeError
from octile_gen.catalog.activations import ACTIVATIONS

_TINY, _HUGE = 1e-30, 1e30  # well inside float32, and so are their reciprocals
_UNGATED = " ungated"  # ends the text of such an activation


@dataclass(frozen=True)
class Activation:
    """`f(gate) * (up + up_offset)`, or `f(gate)` alone if it is not `gated`.

    Attributes:
        kind: Names f. "silu" is `gate * sigmoid(alpha * gate)`, "gelu" and "gelu_tanh" are
            PyTorch's, "situ" is `a * tanh(gate / a) * sigmoid(gate)`, and "relu2" is
            `relu(gate) ** 2`.
        alpha: For "silu" only.
        limit: If given, first `gate = min(gate, limit)` and `up = clamp(up, -limit, limit)`.
        up_offset: Added to `up` after the limits.
        soft_limits: For "situ" only: `(a, b)`. Unless b is None, `up` becomes `b * tanh(up / b)`.
        gated: If False there is no up, so an expert's first weight is `[I, H]`.
    """

    kind: str = "silu"
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    soft_limits: tuple[float, float | None] | None = None
    gated: bool = True

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ACTIVATIONS)
        check_float("alpha", self.alpha, _TINY, _HUGE)
        if self.alpha != 1 and not ACTIVATIONS[self.kind].has_alpha:
            raise ArgumentError(f"the {self.kind} activation has no alpha; leave it out")
        if self.limit is not None:
            check_float("limit", self.limit, _TINY, float("inf"), "; for no limit, pass None")
        check_float("up_offset", self.up_offset, -_HUGE, _HUGE)
        if ACTIVATIONS[self.kind].has_soft_limits:
            object.__setattr__(self, "soft_limits", _check_soft_limits(self.soft_limits))
        elif self.soft_limits is not None:
            raise ArgumentError(f"the {self.kind} activation has no soft_limits; leave them out")
        check_bool("gated", self.gated)
        if not self.gated and (self.up_offset or (self.soft_limits and self.soft_limits[1])):
            raise ArgumentError(
                "with gated=False there is no up; leave out up_offset and up's soft limit"
            )
        numbers = self.alpha, self.limit, self.up_offset, *(self.soft_limits or ())
        words = [self.kind, *["None" if n is None else f"{float(n)}" for n in numbers]]
        object.__setattr__(self, "_text", " ".join(words) + ("" if self.gated else _UNGATED))

    @property
    def parts(self) -> int:
        """The values that it takes for each result: the gate and up, or only the former."""
        return 2 if self.gated else 1


def _check_soft_limits(limits: object) -> tuple[float, float | None]:
    if not isinstance(limits, (tuple, list)) or len(limits) != 2:
        raise ArgumentTypeError(
            f"soft_limits is {limits!r}, but situ needs a pair: the gate's, and up's or None"
        )
    check_float("soft_limits[0]", limits[0], _TINY, _HUGE)
    if limits[1] is not None:
        check_float("soft_limits[1]", limits[1], _TINY, _HUGE, "; for no limit, pass None")
    return limits[0], limits[1]


SILU = Activation()


def check_activation(activation: object) -> Activation:
    """Returns it, or plain SiLU for None."""
    if activation is None:
        return SILU
    if not isinstance(activation, Activation):
        raise ArgumentTypeError(
            f"activation must be an octile.Activation, such as octile.Activation('gelu'), "
            f"not {type(activation).__name__}"
        )
    return activation


def activation_text(activation: Activation | None) -> str | None:
    """The activation as an operator's argument: text, since Dynamo makes floats symbolic."""
    if activation is None:
        return None
    text: str = getattr(check_activation(activation), "_text")  # noqa: B009
    return text


@functools.lru_cache(maxsize=256)
def parse_activation(text: str | None) -> Activation | None:
    if text is None:
        return None
    kind, *words = text.removesuffix(_UNGATED).split()
    numbers: list[Any] = [None if word == "None" else float(word) for word in words]
    alpha, limit, up_offset, *soft = numbers
    soft_limits = (soft[0], soft[1]) if soft else None
    return Activation(kind, alpha, limit, up_offset, soft_limits, not text.endswith(_UNGATED))


def pack_activation(activation: Activation) -> abi.Activation:
    gate_soft_limit, up_soft_limit = activation.soft_limits or (0, 0)
    return abi.Activation(
        kind=abi.ACTIVATION_CODES[activation.kind],
        alpha=0 if activation.alpha == 1 else activation.alpha,  # plain SiLU is all zeros
        limit=activation.limit or 0,
        up_offset=activation.up_offset,
        gate_soft_limit=gate_soft_limit,
        up_soft_limit=up_soft_limit or 0,
        ungated=not activation.gated,
    )
