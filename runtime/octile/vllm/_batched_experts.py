"""Runs experts on tokens that arrive as `[E, M, H]`, as from DeepEP's low-latency exchange.

M has room for every token of every rank, so most rows are unused, and must cost nothing.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate

import octile
from octile.scaled import ceil_div
from octile.vllm._experts import OctileExperts


class OctileBatchedExperts(OctileExperts):
    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()  # the exchange weighs and sums the results

    def workspace_shapes(self, M: int, N: int, K: int, *rest: Any, **named: Any) -> Any:
        """vLLM lays the first workspace over the result, so the first product gets the second."""
        experts = self.moe_config.num_local_experts
        return (0,), (experts, M, N) if self.quant_config.is_quantized else (0,), (experts, M, K)

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, expert_map: Any, out: Tensor, *rest: Any
    ) -> None:
        workspace, received = rest
        counts = received.expert_num_tokens[: len(out)]
        tokens = self.num_dispatchers * _most_tokens_of_a_rank(len(ids))
        if isinstance(x, Tensor):
            rows = min(tokens * ids.shape[1], len(out) * out.shape[1])
            self._run_gathered(x, counts, rows, out)
            return
        method = self.quant_config.method
        gate_up, down = method.weights(self.quant_config.layer)
        expected = ceil_div(tokens * ids.shape[1], self.moe_config.num_experts)
        settings = {"expected_m": max(1, min(expected, out.shape[1])), "options": method.options}
        inner = octile.grouped_gemm(x, gate_up, octile.Masked(counts), out=workspace, **settings)
        cast = octile.silu_mul_quantize(inner, activation=method.activation, counts=counts)
        octile.grouped_gemm(cast, down, octile.Masked(counts), out=out, **settings)

    def _run_gathered(self, x: Tensor, counts: Tensor, rows: int, out: Tensor) -> None:
        """For uncast tokens: `fused_moe` on a matrix of `rows` rows, which holds them all."""
        experts, capacity, _ = x.shape
        ends, place = counts.cumsum(0), torch.arange(rows, device=x.device)
        ids = torch.searchsorted(ends, place, right=True)  # `experts` after the last token
        shifts = torch.arange(experts, device=x.device) * capacity - (ends - counts)
        unused = counts.argmin() * capacity + capacity - 1  # if any place is spare, so is this row
        source = torch.where(ids < experts, place + shifts[ids.clamp(max=experts - 1)], unused)
        # From a map of all the model's experts, the dispatcher expects this rank's share of rows.
        expert_map = torch.arange(self.moe_config.num_experts, dtype=torch.int32, device=x.device)
        expert_map[experts:] = -1
        ones = torch.ones(rows, 1, dtype=torch.float32, device=x.device)
        gathered = x.flatten(0, 1).index_select(0, source)
        super().run(gathered, ids[:, None], ones, expert_map, gathered)
        out.flatten(0, 1).index_copy_(0, source, gathered)


def _most_tokens_of_a_rank(own: int) -> int:
    """vLLM pads all ranks to one size in a CUDA graph, so this also holds in its replays."""
    ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
    return own if ranks is None else max(own, int(ranks.num_tokens_across_dp_cpu.max()))
