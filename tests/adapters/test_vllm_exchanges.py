"""Expert parallelism through vLLM's own prepare and finalize steps, with each rank's share in turn.

Only the library under each exchange is a stand-in. It delivers every rank's tokens to this rank,
and adds up what the ranks send back.
"""

import importlib
import sys
import types
from unittest import mock

import pytest
import torch
from support.served_checkpoints import LAYOUTS
from support.tensors import relative_error
from support.vllm_layers import EXPERTS, TOP_K, config_of, experts_layer, set_rank
from support.vllm_layers import plugin as plugin
from support.vllm_layers import plugin_on as plugin_on

# isort: split
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

import octile

pytestmark = pytest.mark.usefixtures("plugin")
RANKS, HIDDEN, INNER, TOKENS = 2, 2048, 128, 9  # DeepEP takes no smaller hidden size
LOCAL = EXPERTS // RANKS
FP8 = torch.float8_e4m3fn


class Ranks:
    """A layer's checkpoint, and all ranks' tokens. Each rank has `TOKENS` of them."""

    def __init__(self, layout, ids=None, has_bias=False):
        torch.manual_seed(0)
        self.layout, self.has_bias = layout, has_bias
        shapes = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
        self.stored, values = [], {}
        for shard, shape in shapes.items():
            casts = [LAYOUTS[layout].cast(torch.randn(shape) / 32) for _ in range(EXPERTS)]
            biases = torch.randn(EXPERTS, shape[0]) * has_bias
            values[shard] = torch.stack([octile.dequantize(w, torch.float32) for w, _ in casts])
            values[f"{shard}_bias"] = biases
            for expert, (_, parts) in enumerate(casts):
                parts = parts | ({"bias": biases[expert]} if has_bias else {})
                self.stored += [(shard, expert, *item) for item in parts.items()]
        self.x = torch.randn(RANKS * TOKENS, HIDDEN)
        self.weights, self.ids = torch.rand(len(self.x), EXPERTS, dtype=torch.float32).topk(TOP_K)
        self.ids[-1] = -1  # a token that pads the batch
        if ids is not None:
            self.ids[:] = torch.tensor(ids)

        def project(shard, x):
            return x @ values[shard].mT + values[f"{shard}_bias"][:, None]

        x = self.x.float()
        y = project("w2", torch.nn.functional.silu(project("w1", x)) * project("w3", x))
        self.expected = self.combine(y.transpose(0, 1), 0)

    def combine(self, y, first):
        """Each token's weighted sum over `y [T, E, H]`, whose experts start at `first`."""
        chosen = self.ids[..., None] == first + torch.arange(y.shape[1])
        return torch.einsum("tke,teh->th", chosen * self.weights[..., None], y.float())

    def run(self, backend, library, monkeypatch):
        """`library(self, rank)` is the stand-in, which leaves all tokens' results in `sent`."""
        total = 0
        for rank in range(RANKS):
            set_rank(rank, RANKS, monkeypatch, True, dp_size=RANKS, all2all_backend=backend)
            self.library = library(self, rank)
            manager = mock.Mock(world_size=RANKS, dp_world_size=RANKS, rank=rank)
            manager.max_num_ep_ranks = RANKS
            manager.get_handle.return_value = self.library
            monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda m=manager: m)
            monkeypatch.setattr(naive_dp_ep, "get_ep_group", lambda: self.library)
            config = config_of(LAYOUTS[self.layout].config)
            layer = experts_layer(config, INNER, HIDDEN, has_bias=self.has_bias)
            for shard, expert, last, tensor in self.stored:
                name = f"{'w2' if shard == 'w2' else 'w13'}_{last}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard, expert)
            layer.quant_method.process_weights_after_loading(layer)
            own = slice(rank * TOKENS, (rank + 1) * TOKENS)
            y = layer.forward_modular(self.x[own], self.weights[own], self.ids[own])
            assert torch.equal(y, self.library.sent[own].to(y.dtype))
            total += self.library.sent
        return relative_error(total, self.expected)


class AllGather:
    """vLLM's group of expert-parallel ranks."""

    def __init__(self, ranks, rank):
        self.ranks, self.rank = ranks, rank

    def dispatch(self, x, weights, ids, is_sequence_parallel, extra_tensors):
        self.carried, ranks = x.dtype, self.ranks
        if extra_tensors is None:
            return ranks.x, ranks.weights, ranks.ids
        data, scale = octile.quantize(ranks.x)
        return data, ranks.weights, ranks.ids, [scale.contiguous()]

    def allocate_combine_input(self, *args, **kwargs):
        return None

    def combine_into_output(self, y, out, is_sequence_parallel):
        self.sent = y.float()
        out.copy_(y.chunk(RANKS)[self.rank])


class LowLatency:
    """DeepEP's or NIXL's buffer. Rows that hold no token are NaN."""

    def __init__(self, ranks, rank):
        self.ranks, self.rank = ranks, rank
        self.takes = (ranks.ids[..., None] == rank * LOCAL + torch.arange(LOCAL)).any(1).T

    def low_latency_dispatch(self, x, ids, capacity, experts, use_fp8, **_):
        batches = torch.full((LOCAL, RANKS * TOKENS, HIDDEN), torch.nan)
        for batch, takes in zip(batches, self.takes, strict=True):
            batch[: takes.sum()] = self.ranks.x[takes]
        self.carried = FP8 if use_fp8 else x.dtype
        if use_fp8:
            data, scale = octile.quantize(batches)
            batches = data, scale.mT.contiguous().mT
        return batches, self.takes.sum(1, dtype=torch.int32), "handle", None, lambda: None

    def low_latency_combine(self, batches, ids, weights, handle, out, **_):
        y = torch.zeros(LOCAL, RANKS * TOKENS, HIDDEN)
        for rows, batch, takes in zip(y, batches, self.takes, strict=True):
            rows[takes] = batch[: takes.sum()]
        self.sent = self.ranks.combine(y.transpose(0, 1), self.rank * LOCAL)
        out.copy_(self.sent.chunk(RANKS)[self.rank])
        return None, None, lambda: None

    dispatch, combine = low_latency_dispatch, low_latency_combine


@pytest.fixture
def deep_ep(monkeypatch):
    """vLLM imports its steps for DeepEP and NIXL only where those are installed."""
    for library, module, *names in (
        ("deep_ep", "deepep_ll", "DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"),
        ("nixl_ep", "nixl_ep", "NixlEPPrepareAndFinalize", "NIXL_EP_QUANT_BLOCK_SHAPE"),
    ):
        monkeypatch.setitem(sys.modules, library, types.SimpleNamespace(Buffer=LowLatency))
        steps = importlib.import_module(naive_dp_ep.__name__.replace("naive_dp_ep", module))
        for name in names:
            monkeypatch.setattr(all2all_utils, name, getattr(steps, name), raising=False)


ALL_GATHER, LOW_LATENCY = ("allgather_reducescatter", AllGather), ("deepep_low_latency", LowLatency)


@pytest.mark.parametrize(
    ("layout", "backend", "library"),
    [
        *((name, *ALL_GATHER) for name in ("block", "channel", "mxfp8", "mxfp4", "int4", "nvfp4")),
        *((name, *LOW_LATENCY) for name in ("block", "channel", "mxfp4", "int4")),
        *((name, "nixl_ep", LowLatency) for name in ("block", "int4")),
    ],
)
def test_the_ranks_shares_sum_to_the_whole_layer(layout, backend, library, deep_ep, monkeypatch):
    ranks, is_fp8 = Ranks(layout), not layout.endswith("4")
    assert ranks.run(backend, library, monkeypatch) < (0.06 if is_fp8 else 0.012)
    assert ranks.library.carried == (FP8 if is_fp8 else torch.bfloat16)


@pytest.mark.parametrize("layout", ["block", "int4"])
def test_batches_may_be_full_or_empty(layout, deep_ep, monkeypatch):
    ranks = Ranks(layout, ids=[1, 2, 3])
    assert ranks.run(*LOW_LATENCY, monkeypatch) < 0.06


def test_batches_get_the_experts_biases(deep_ep, monkeypatch):
    ranks = Ranks("block", has_bias=True)
    assert ranks.run(*LOW_LATENCY, monkeypatch) < 0.06
