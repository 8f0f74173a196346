"""The router in plain PyTorch, on any device. Its sums have another order than the kernels'."""

import torch
from torch import Tensor
from torch.nn import functional

from octile.ops.router.call import Inputs, Settings, allocate, check_call, check_residual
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
    """See `octile.select_experts`."""
    choice = top_k, scoring, groups, top_groups, renormalize, scale
    ids, weights = run(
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
    """See `octile.rms_norm_select_experts`."""
    check_tensor("weight", weight, FLOAT_DTYPES)
    choice = top_k, scoring, groups, top_groups, renormalize, scale
    normed, ids, weights = run(
        Inputs(residual, x, router, weight, bias, selection_bias, is_padding),
        Settings(*choice, eps, batch_invariant, kernel, shared_experts),
    )
    return normed, ids, weights


@torch.no_grad()
def run(inputs: Inputs, settings: Settings) -> tuple[Tensor, ...]:
    check_call(inputs, settings)
    check_residual(inputs)
    results, x = allocate(inputs, settings), inputs.x
    if inputs.norm_weight is not None:
        if inputs.residual is not None:
            x = inputs.residual.add_(x)
        x = x.float()
        factor = (x.square().mean(-1, keepdim=True) + settings.eps).rsqrt()
        x = results[0].copy_(x * factor * inputs.norm_weight.float())
    # Neither TF32 nor autocast touches float64, and a token's logits hardly depend on the batch.
    logits = (x.double() @ inputs.router.double().T).float()
    if inputs.bias is not None:
        logits += inputs.bias.float()
    ids, weights = choose(logits, inputs.selection_bias, settings)
    shared = torch.arange(settings.shared_experts, device=ids.device) + len(inputs.router)
    ids = torch.cat([ids, shared.expand(*ids.shape[:-1], -1)], -1)
    weights = functional.pad(weights, (0, settings.shared_experts), value=1)
    if inputs.is_padding is not None:
        is_padding = inputs.is_padding[..., None]
        ids, weights = ids.masked_fill(is_padding, -1), weights.masked_fill(is_padding, 0)
    results[-2].copy_(ids)
    results[-1].copy_(weights)
    return results


def choose(
    logits: Tensor, selection_bias: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor]:
    """The ids and the weights."""
    if settings.scoring == "softmax":
        # Logits have the order of the probabilities, also where those underflow.
        scores, keys = logits.softmax(-1), logits
    elif settings.scoring == "sigmoid":
        scores = keys = logits.sigmoid()
    else:
        scores = keys = functional.softplus(logits).sqrt()
    if selection_bias is not None:
        keys = scores + selection_bias.float()
    if settings.groups is None:
        ids = _best_first(keys)[..., : settings.top_k]
    else:
        grouped = keys.unflatten(-1, (settings.groups, -1))
        size, counted = grouped.shape[-1], 1 if selection_bias is None else 2
        group_keys = grouped.sort(descending=True).values[..., :counted].sum(-1)
        kept = _best_first(group_keys)[..., : settings.top_groups].sort().values
        eligible = (kept[..., None] * size + torch.arange(size, device=keys.device)).flatten(-2)
        ids = eligible.gather(-1, _best_first(keys.gather(-1, eligible))[..., : settings.top_k])
    weights = scores.gather(-1, ids)
    if settings.renormalize:
        weights /= weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return ids, weights * settings.scale


def _best_first(keys: Tensor) -> Tensor:
    """NaN comes first, and equal keys keep their order. CUDA would sort NaN and 0 by sign."""
    return torch.where(keys.isnan(), torch.nan, keys + 0.0).argsort(descending=True, stable=True)
