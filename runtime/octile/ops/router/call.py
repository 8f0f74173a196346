"""A router's arguments and their checks. Nothing here reads values, and sizes may be symbolic."""

from typing import NamedTuple

import torch
from torch import Tensor

from octile._checks import check_bool, check_choice, check_float, check_int
from octile._native.memory import check_not_lazy, overlaps_itself, share_memory
from octile.errors import ArgumentError, ArgumentTypeError
from octile.scaled import FLOAT_DTYPES, check_devices, check_shaped, check_tensor
from octile_gen.catalog.codes import MOST_EXPERTS, MOST_TOP_K, SCORINGS

_MOST_SHARED_EXPERTS = 32
_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


class Inputs(NamedTuple):
    """The tensors, by their fields in the library's struct."""

    residual: Tensor | None
    x: Tensor
    router: Tensor
    norm_weight: Tensor | None
    bias: Tensor | None
    selection_bias: Tensor | None
    is_padding: Tensor | None

    def given(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._asdict().items() if each is not None}


class Settings(NamedTuple):
    top_k: int
    scoring: str
    groups: int | None
    top_groups: int | None
    renormalize: bool
    scale: float
    eps: float
    batch_invariant: bool
    kernel: str | None
    shared_experts: int = 0


def check_call(inputs: Inputs, settings: Settings) -> None:
    x, router = inputs.x, inputs.router
    check_tensor("x", x, FLOAT_DTYPES)
    check_tensor("router", router, FLOAT_DTYPES)
    only_normalizes = inputs.norm_weight is not None and settings.top_k == 0
    sizes = router.shape[1:] if only_normalizes else router.shape
    if router.dim() != 2 or x.shape[-1:] != router.shape[1:] or 0 in sizes:
        raise ArgumentError(
            f"x has shape {tuple(x.shape)} and router {tuple(router.shape)}, but they must be "
            "[..., H] and [E, H], with E and H positive"
        )
    experts, hidden = router.shape
    if experts > MOST_EXPERTS:
        raise ArgumentError(f"router has {experts} experts, but may have at most {MOST_EXPERTS}")
    for name, tensor, dtypes, shape, meaning in (
        ("bias", inputs.bias, FLOAT_DTYPES, (experts,), "a value for each expert"),
        (
            "selection_bias",
            inputs.selection_bias,
            FLOAT_DTYPES,
            (experts,),
            "a value for each expert",
        ),
        ("is_padding", inputs.is_padding, (torch.bool,), x.shape[:-1], "a value for each token"),
        ("weight", inputs.norm_weight, FLOAT_DTYPES, (hidden,), "a value for each column of x"),
        ("residual", inputs.residual, (x.dtype,), x.shape, "that of x"),
    ):
        if tensor is not None:
            check_shaped(name, tensor, dtypes, shape, meaning)
            check_devices("x", {"x": x, name: tensor})
    check_devices("x", {"x": x, "router": router})
    check_settings(settings)
    _check_counts(settings, experts)


def check_settings(settings: Settings) -> None:
    """An operator would convert some of what this refuses, such as a top_k of True."""
    check_int("top_k", settings.top_k, 0, MOST_TOP_K)
    check_int("shared_experts", settings.shared_experts, 0, _MOST_SHARED_EXPERTS)
    check_choice("scoring", settings.scoring, SCORINGS)
    if (settings.groups is None) != (settings.top_groups is None):
        raise ArgumentError("only one of groups and top_groups is given; pass both or neither")
    if settings.groups is not None:
        check_int("groups", settings.groups, 1)
        check_int("top_groups", settings.top_groups, 1, settings.groups)
    check_bool("renormalize", settings.renormalize)
    check_bool("batch_invariant", settings.batch_invariant)
    check_float("scale", settings.scale, _SMALLEST, _LARGEST)
    check_float("eps", settings.eps, 0, _LARGEST, "; pass the model's, such as 1e-6")
    if not (settings.kernel is None or isinstance(settings.kernel, str)):
        raise ArgumentTypeError(f"kernel is {settings.kernel!r}; pass an instance's name, or None")


def _check_counts(settings: Settings, experts: int) -> None:
    groups, top_groups = settings.groups or 1, settings.top_groups or 1
    if settings.top_k == 0 and (experts or settings.shared_experts or settings.groups):
        raise ArgumentError(
            "top_k is 0, but must be positive; for the norm alone, also pass a router of no rows, "
            "and neither groups nor shared_experts"
        )
    if experts % groups:
        raise ArgumentError(f"groups is {groups}, but must divide the router's {experts} experts")
    if settings.top_k > (eligible := experts // groups * top_groups):
        owner = "the router has" if top_groups == groups else "the top_groups hold"
        raise ArgumentError(f"top_k is {settings.top_k}, but {owner} only {eligible} experts")


def check_residual(inputs: Inputs) -> None:
    """Raises unless the residual can be written, and leave the other tensors as they are."""
    others = inputs.given()
    if (residual := others.pop("residual", None)) is None or residual.is_meta:
        return
    check_not_lazy("residual", residual)
    if overlaps_itself(residual):
        raise ArgumentError(
            f"residual has strides {residual.stride()}, under which its elements share memory; "
            "pass a tensor that is not expanded"
        )
    for name, other in others.items():
        if residual.numel() and share_memory(residual, other):
            raise ArgumentError(f"residual overlaps {name} in memory; pass separate buffers")


def allocate(inputs: Inputs, settings: Settings) -> tuple[Tensor, ...]:
    """The results: the norm if there is one, the ids and the weights."""
    x = inputs.x
    shape = (*x.shape[:-1], settings.top_k + settings.shared_experts)
    chosen = x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)
    return chosen if inputs.norm_weight is None else (x.new_empty(x.shape), *chosen)
