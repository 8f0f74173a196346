"""Chooses the experts with `octile.select_experts`, in place of vLLM's gate and its top-k."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

import octile
from octile.vllm._common import add_mixin
from octile.vllm._moe_methods import OctileMoEMethod

# By name, since a subclass may choose in another way.
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_GATES = ("GateLinear", "ReplicatedLinear")


class Choice(NamedTuple):
    """Passed in place of the logits, so that vLLM's router still records and balances the load."""

    ids: Tensor
    weights: Tensor


class OctileRouter:
    """A mixin for vLLM's router."""

    def _compute_routing(
        self, hidden_states: Tensor, router_logits: Any, *args: Any, **kw: Any
    ) -> Any:
        if isinstance(router_logits, Choice):
            return router_logits.weights, router_logits.ids
        return super()._compute_routing(hidden_states, router_logits, *args, **kw)  # type: ignore[misc]


class OctileRunner(MoERunner):
    """A mixin for the layer that holds the router, the experts, and perhaps the gate."""

    def selection(self, tokens: int, *gate: Tensor | None) -> dict[str, Any]:
        """The arguments of `select_experts`. A layer without a gate takes the model's weight and
        bias as `gate`."""
        if self.gate is not None:
            gate = self.gate.weight, None if self.gate.skip_bias_add else self.gate.bias
        tensors = *gate, getattr(self.router, "e_score_correction_bias", None)
        names = "router", "bias", "selection_bias"
        found = {name: t if t is None else t.data for name, t in zip(names, tensors, strict=True)}
        if getattr(self.router, "skip_padding", True):
            found["is_padding"] = fused_topk_router._get_padding_mask(tokens)
        return found | _settings(self.router)

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Any,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        x, choice, shared = hidden_states, router_logits, self._shared_experts
        if self.gate is None and not isinstance(choice, Choice):
            return super()._forward_impl(x, router_logits, shared_experts_input, input_ids)
        is_overlapping = shared is not None and shared.maybe_forward_async(shared_experts_input)
        if not isinstance(choice, Choice):
            choice = Choice(*octile.select_experts(x, **self.selection(len(x))))
        with self._sequence_parallel_context():
            arguments = x, choice, shared_experts_input, input_ids, is_overlapping
            return self._maybe_combine(*self._apply_quant_method(*arguments))


def take_over_routers(model: torch.nn.Module) -> None:
    for runner in model.modules():
        if type(runner) is MoERunner and _can_select(runner):
            add_mixin(runner, OctileRunner)
            add_mixin(runner.router, OctileRouter)


def _settings(router: Any) -> dict[str, Any]:
    return {
        "top_k": router.top_k,
        "scoring": router.scoring_func,
        "groups": getattr(router, "num_expert_group", None),
        "top_groups": getattr(router, "topk_group", None),
        "renormalize": bool(router.renormalize),
        "scale": getattr(router, "routed_scaling_factor", 1.0),
        "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
    }


def _can_select(runner: Any) -> bool:
    router, gate, moe = runner.router, runner.gate, runner.moe_config
    if (
        not isinstance(runner._quant_method, OctileMoEMethod)
        or type(router).__name__ not in _ROUTERS
        or getattr(router, "_hash_indices_table", None) is not None
        or getattr(router, "num_fused_shared_experts", 0) > 0
        or router.bias_vl is not None
        or runner.shared_expert_gate is not None
        or moe.pcp_size > 1  # the ranks then exchange their logits
        or getattr(router, "num_expert_group", 0) >= moe.num_logical_experts  # vLLM ignores those
    ):
        return False
    if gate is not None and not (
        type(gate).__name__ in _GATES and isinstance(gate.quant_method, UnquantizedLinearMethod)
    ):
        return False
    try:
        with torch.device("cpu"):
            rows = torch.zeros(moe.num_logical_experts, 16)
            octile.select_experts(rows[:0], rows, **_settings(router))
    except octile.OctileError:  # past the kernel's limits
        return False
    return True
