"""Chooses each token's experts. CUDA tensors run the kernels, and CPU tensors the reference."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octile.errors import ArgumentError
from octile.ops import registry
from octile.ops.router.call import Inputs, Settings, allocate, check_call, check_settings
from octile.ops.router.launch import run
from octile.ops.tracing import needs_operator
from octile.scaled import FLOAT_DTYPES, check_tensor


def select_experts(
    x: Tensor,
    router: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    shared_experts: int = 0,
    is_padding: Tensor | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights `[..., top_k]` for `x [..., H]` and `router [E, H]`.

    The scores are `scoring(x @ router.T + bias)`, in float32. Ids come best first, and equal scores
    go to the lower id. They are distinct and in range, even for a token of NaN.

    Args:
        scoring: "softmax", "sigmoid" or "sqrtsoftplus".
        selection_bias: `[E]`. It is added to the scores for the choice, but not to the weights.
        groups, top_groups: The experts form `groups` equal runs, and only the best `top_groups` are
            chosen from. A group counts by its best score, or with a `selection_bias` by the sum of
            its best two.
        renormalize: Divides a token's weights by their sum, before `scale` multiplies them.
        shared_experts: Appends this many slots, with the ids from E on and weights of 1, for
            experts that every token takes.
        is_padding: bool `[...]`. These tokens get ids of -1 and weights of 0.
        batch_invariant: A token's bits depend neither on the other tokens nor on their number.
        kernel: Forces the product's instance by name.
    """
    choice = top_k, scoring, groups, top_groups, renormalize, scale
    ids, weights = _call(
        Inputs(None, x, router, None, bias, selection_bias, is_padding),
        Settings(*choice, 0, batch_invariant, kernel, shared_experts),
    )
    return ids, weights


def rms_norm_select_experts(
    x: Tensor,
    weight: Tensor,
    router: Tensor,
    top_k: int,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    shared_experts: int = 0,
    is_padding: Tensor | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`normed = rms_norm(x) * weight` in x's type, and then `select_experts` of it.

    With `residual`, it first does `residual += x`, and normalizes that sum as it was stored. For a
    few tokens the norm takes no launch of its own, and the router sees it before it is rounded.
    With a router of no rows and a `top_k` of 0, only the norm runs.
    """
    check_tensor("weight", weight, FLOAT_DTYPES)
    choice = top_k, scoring, groups, top_groups, renormalize, scale
    normed, ids, weights = _call(
        Inputs(residual, x, router, weight, bias, selection_bias, is_padding),
        Settings(*choice, eps, batch_invariant, kernel, shared_experts),
    )
    return normed, ids, weights


def _call(inputs: Inputs, settings: Settings) -> Sequence[Tensor]:
    residual = inputs.residual
    if isinstance(residual, Tensor) and residual.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "residual requires grad, but this call adds to it and records no gradient; "
            "use torch.no_grad(), or add x to it yourself"
        )
    if not needs_operator("residual x router weight bias selection_bias is_padding", *inputs):
        return run(inputs, settings)
    check_settings(settings)
    results: Sequence[Tensor]
    if residual is not None:
        results = torch.ops.octile.add_rms_norm_select_experts(*inputs, *settings)
    elif inputs.norm_weight is not None:
        results = torch.ops.octile.rms_norm_select_experts(*inputs[1:], *settings)
    else:
        results = torch.ops.octile.select_experts(*inputs[1:], *settings)
    return results


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Settings]:
    count = len(Inputs._fields)
    return Inputs(*arguments[:count]), Settings(*arguments[count:])


def _kernel(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(run(*_split(arguments)))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, settings = _split(arguments)
    check_call(inputs, settings)
    return allocate(inputs, settings)


# `kernel` is called `instance` here, as in `registry.ALL_OPTIONS`.
_ARGUMENTS = (
    "Tensor x, Tensor router, Tensor? norm_weight, Tensor? bias, Tensor? selection_bias, "
    "Tensor? is_padding, int top_k, str scoring, int? groups, int? top_groups, bool renormalize, "
    "float scale, float eps, bool batch_invariant, str? instance, int shared_experts=0"
)
_WITHOUT_RESIDUAL = functools.partial(_kernel, None), functools.partial(_fake, None)
registry.define(f"select_experts({_ARGUMENTS}) -> (Tensor, Tensor)", *_WITHOUT_RESIDUAL)
registry.define(
    f"rms_norm_select_experts({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", *_WITHOUT_RESIDUAL
)
registry.define_in_place(
    f"add_rms_norm_select_experts(Tensor(a!) residual, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)
