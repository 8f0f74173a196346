"""The activations. Kernels choose among them at run time, so a new one adds no instance."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ActivationKind:
    """A member of `octile_activation_kind`, and the optional parameters that it takes."""

    name: str
    has_alpha: bool = False
    has_soft_limits: bool = False


# In the order of their codes.
ACTIVATIONS = {
    each.name: each
    for each in (
        ActivationKind("silu", has_alpha=True),
        ActivationKind("gelu"),
        ActivationKind("gelu_tanh"),
        ActivationKind("situ", has_soft_limits=True),
        ActivationKind("relu2"),
    )
}
