"""Chooses the experts with `octile.select_experts`, in place of vLLM's gate and its top-k."""

import functools
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

import octile
from octile.vllm import _shared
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

    adds_shared = False  # its operator gives the whole sum
    is_joined = False  # the shared expert's weights follow the routed experts'

    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """Where it can, it calls vLLM's operator for a layer without shared experts, whose one
        result is then the whole sum."""
        if self.adds_shared and shared_experts_input is None:
            arguments = hidden_states, router_logits, None, input_ids, self._encode_layer_name(), 0
            y = self._maybe_reduce_final_output(torch.ops.vllm.moe_forward(*arguments), None)
        else:
            y = super().forward(hidden_states, router_logits, input_ids, shared_experts_input)
        return cast(Tensor, y)

    def selection(
        self, tokens: int, has_shared_input: bool, *gate: Tensor | None
    ) -> dict[str, Any]:
        """The arguments of `select_experts`. A layer without a gate takes the model's weight and
        bias as `gate`."""
        if self.gate is not None:
            gate = self.gate.weight, None if self.gate.skip_bias_add else self.gate.bias
        tensors = *gate, getattr(self.router, "e_score_correction_bias", None)
        names = "router", "bias", "selection_bias"
        found = {name: t if t is None else t.data for name, t in zip(names, tensors, strict=True)}
        if getattr(self.router, "skip_padding", True):
            found["is_padding"] = fused_topk_router._get_padding_mask(tokens)
        settings = _settings(self.router)
        if self._wants_sum(has_shared_input):
            settings["scale"] *= self.routed_scaling_factor
            settings["shared_experts"] = int(self.is_joined)
        return found | settings

    def _wants_sum(self, has_shared_input: bool) -> bool:
        """The call decides, since vLLM may have cached its graph under another `adds_shared`."""
        return self._shared_experts is not None and not has_shared_input

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Any,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        x, choice, shared = hidden_states, router_logits, self._shared_experts
        if self._wants_sum(shared_experts_input is not None):
            return self._whole_sum(x, router_logits, input_ids)
        if self.gate is None and not isinstance(choice, Choice):
            return super()._forward_impl(x, router_logits, shared_experts_input, input_ids)
        is_overlapping = shared is not None and shared.maybe_forward_async(shared_experts_input)
        if not isinstance(choice, Choice):
            choice = Choice(*octile.select_experts(x, **self.selection(len(x), True)))
        with self._sequence_parallel_context():
            arguments = x, choice, shared_experts_input, input_ids, is_overlapping
            return self._maybe_combine(*self._apply_quant_method(*arguments))

    def _whole_sum(self, x: Tensor, choice: Any, input_ids: Tensor | None) -> Tensor:
        experts, shared = self.routed_experts, self._shared_experts
        run = functools.partial(self._quant_method.run, experts, x)
        is_joined = self.is_joined and (self.gate is not None or isinstance(choice, Choice))
        is_overlapping = not is_joined and shared.maybe_forward_async(x)
        if self.gate is not None and not isinstance(choice, Choice):
            choice = Choice(*octile.select_experts(x, **self.selection(len(x), False)))
        if is_joined:  # vLLM's router still records the routed choices
            self.router.select_experts(x, Choice(choice.ids[:, :-1], choice.weights[:, :-1]))
            return run(choice.ids, choice.weights, None, None, _shared.with_shared_expert)
        weights, ids = self.router.select_experts(x, choice, input_ids=input_ids)
        if not isinstance(choice, Choice) and self.routed_scaling_factor != 1:
            weights = weights * self.routed_scaling_factor
        if is_overlapping:  # waiting for the second stream any earlier would cost more than the add
            y = run(ids, weights, experts.expert_map, None)
            shared.wait()
            return y.add_(shared.output)
        shared(x, SharedExpertsOrder.NO_OVERLAP)
        total = shared.output.to(x.dtype).contiguous()
        return run(ids, weights, experts.expert_map, total, accumulate=True)


def take_over_routers(model: torch.nn.Module) -> None:
    for runner in model.modules():
        if type(runner) is MoERunner and _can_select(runner):
            add_mixin(runner, OctileRunner)
            add_mixin(runner.router, OctileRouter)


def take_over_shared_experts(model: torch.nn.Module) -> None:
    """Call it once the weights are loaded and processed."""
    for runner in model.modules():
        if isinstance(runner, OctileRunner) and not runner.is_joined and _shared.can_add(runner):
            runner.is_joined = _shared.join(runner)
            runner.adds_shared = runner.is_joined or _shared.add_takes_a_launch(runner)
            if runner.is_joined:  # the next layer's longer tensors can't reuse the memory it left
                torch.cuda.empty_cache()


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
