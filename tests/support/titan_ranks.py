"""Trains a tiny Qwen3 with experts in torchtitan 0.3's own trainer, with and without Octile.

Run as `python -m support.titan_ranks DEVICE COUNT FOLDER`.
"""

import collections
import dataclasses
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

if sys.argv[1] == "cpu":  # torchtitan knows only accelerators, and asks for their memory
    utils.device_type, utils.device_module = "cpu", mock.MagicMock()
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module.get_device_name.return_value = "CPU"
    utils.device_module.get_device_properties.return_value.total_memory = 2**30
    utils.device_module.memory_stats.return_value = collections.defaultdict(int)

from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import Configurable
from torchtitan.models import qwen3
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

from octile.nn.experts import _torchtitan
from support.processes import fork_ranks, join_group, run_checks

STEPS, BATCH, LENGTH, DIM, VOCABULARY = 12, 2, 64, 128, 64


class Counting(BaseDataLoader):
    """Sequences that count upwards from random tokens."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, dp_rank=0, **_):
        self.random = torch.Generator().manual_seed(dp_rank)

    def __iter__(self):
        for _ in itertools.count():
            first = torch.randint(VOCABULARY, (BATCH, 1), generator=self.random)
            tokens = (first + torch.arange(LENGTH + 1)) % VOCABULARY
            positions = torch.arange(LENGTH).repeat(BATCH, 1)
            yield {"input": tokens[:, :-1], "positions": positions}, tokens[:, 1:]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


def config_of(folder, expert_ranks):
    config = qwen3_moe_debug()
    model = config.model_spec.model
    rope = qwen3.CosSinRoPE.Config(dim=32, max_seq_len=LENGTH)
    sizes = {"n_layers": 2, "dim": DIM, "n_heads": 2, "n_kv_heads": 2, "head_dim": 32}
    model.layers = qwen3._build_qwen3_moe_layers(
        **sizes, moe_hidden_dim=144, num_experts=4, top_k=2, attn_backend="flex", rope=rope,
        moe_comm_backend="standard",
    )  # fmt: skip
    for layer in model.layers:  # FlexAttention has no backward pass on the CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    model.dim, model.vocab_size, model.norm = DIM, VOCABULARY, qwen3._qwen3_norm(DIM)
    model.tok_embeddings.embedding_dim = model.lm_head.in_features = DIM
    model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    config.loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    config.dataloader, config.tokenizer = Counting.Config(), NoTokenizer.Config()
    config.training = dataclasses.replace(
        config.training,
        local_batch_size=BATCH,
        seq_len=LENGTH,
        steps=STEPS,
        disable_cuda_graphs=True,
    )
    config.optimizer = default_adamw(lr=2e-3)
    config.parallelism.expert_parallel_degree = expert_ranks
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a PyTorch after 2.13
    config.dump_folder, config.debug.seed = str(folder), 0
    return config


def losses_of(config):
    trainer, losses = config.build(), []
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):  # gloo has no sum with a factor
            module.set_force_sum_reduction_for_comms(True)
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    with mock.patch("torchtitan.distributed.utils.set_pg_timeouts"):  # it needs a later PyTorch
        trainer.train()
    return torch.tensor(losses)


def follows_bfloat16(folder_and_ranks):
    expected, config = losses_of(config_of(*folder_and_ranks)), config_of(*folder_and_ranks)
    config.override.imports = ["octile.torchtitan.experts"]
    with mock.patch.object(_torchtitan, "grouped_linear", wraps=_torchtitan.grouped_linear) as spy:
        losses = losses_of(config)
    print("losses", expected.tolist(), losses.tolist(), file=sys.stderr)
    assert spy.call_count >= STEPS * 2 * 3
    assert len(spy.call_args.args[1]) == 4 // folder_and_ranks[1]
    assert len(losses) == STEPS and losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)


def run_rank(rank, device, count, folder):
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(count))
    join_group("gloo" if device == "cpu" else "nccl", rank, count, folder)
    checks = dict.fromkeys(["fsdp", "expert_parallel"][:count], follows_bfloat16)
    run_checks(checks, lambda name: (folder, 1 if name == "fsdp" else count), folder)


if __name__ == "__main__":
    fork_ranks(run_rank, int(sys.argv[2]), sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
