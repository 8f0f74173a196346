"""transformers' tensor, expert and data parallelism, as each of two CPU ranks checks them.

Run as `python -m support.model_ranks FOLDER`.
"""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import octile
from support.processes import fork_ranks, join_group, run_checks
from support.tensors import relative_error
from support.tiny_models import assert_same_tensors, logits, tiny_model, write_checkpoints

SUM_ERROR = 0.03  # ranks round their parts of a sum to bfloat16, which changes some later casts
TENSOR, DATA = {"tp_size": 2}, {"fsdp_size": 2}
EXPERT = TENSOR | (
    {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
)
_EXPERTS = "model.layers.*.mlp.experts"
_STYLES = {".gate_up_proj": "packed_colwise", ".down_proj": "rowwise", "": "moe_tp_experts"}
INSIDE_EXPERTS = TENSOR | {"tp_plan": {_EXPERTS + name: style for name, style in _STYLES.items()}}


def load_both(folder, family, layout, sizes, **changes):
    if dist.get_rank() == 0:
        write_checkpoints(
            tiny_model(family, **changes), "block" if layout == "wide" else layout, folder
        )
    dist.barrier()
    config = DistributedConfig(**sizes)
    return (
        octile.hf.from_pretrained(folder / layout, **k)
        for k in ({"distributed_config": config}, {})
    )


def held_bytes(module):
    """Of what this rank holds, with the tensors inside each subclass."""

    def count(tensor):
        if not hasattr(tensor, "__tensor_flatten__"):
            return tensor.nbytes
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(count(part) for part in parts if isinstance(part, torch.Tensor))

    return sum(map(count, module.parameters()))


def input_gradient(model):
    torch.manual_seed(0)
    x = torch.randn(2, 20, 256, dtype=torch.bfloat16, requires_grad=True)
    model(inputs_embeds=x, labels=torch.arange(3, 43).view(2, 20)).loss.backward()
    return x.grad


def holds_its_shard(family, layout, sizes, folder, **changes):
    model, whole = load_both(folder, family, layout, sizes, **changes)
    is_experts = sizes in (EXPERT, INSIDE_EXPERTS)
    ours, all_of_it = (
        m.get_submodule("model.layers.1" + is_experts * ".mlp.experts") for m in (model, whole)
    )
    assert held_bytes(ours) < 0.55 * held_bytes(all_of_it)
    assert relative_error(logits(model), logits(whole)) < SUM_ERROR
    assert relative_error(input_gradient(model), input_gradient(whole)) < 3 * SUM_ERROR
    model.save_pretrained(folder / "gathered")
    whole.save_pretrained(folder / "whole")
    dist.barrier()
    assert_same_tensors(folder / "gathered", folder / "whole")


def a_shard_that_ends_inside_a_block_is_dequantized(folder):
    model, whole = load_both(folder, "llama", "block", TENSOR, intermediate_size=384)
    assert relative_error(logits(model), logits(whole)) < 2 * SUM_ERROR
    model.save_pretrained(folder / "gathered")
    again = octile.hf.from_pretrained(folder / "gathered")
    ours, theirs = (m.model.layers[0].mlp.down_proj.weight for m in (again, whole))
    assert torch.equal(ours, theirs)


def every_rank_learns_that_a_save_failed(folder):
    model, _ = load_both(folder, "llama", "block", TENSOR)
    with pytest.raises((OSError, octile.OctileError)):
        model.save_pretrained(folder / "wide/config.json/saved")


CHECKS = {
    f"{name}-{family}-{layout}": functools.partial(
        holds_its_shard, family, layout, sizes, **changes
    )
    for name, sizes, family, layout, changes in (
        ("tensor", TENSOR, "qwen2", "block", {}),
        ("tensor", TENSOR, "llama", "wide", {}),
        ("tensor", TENSOR, "llama", "mxfp4", {}),
        ("tensor", INSIDE_EXPERTS, "qwen3_moe", "block", {"moe_intermediate_size": 256}),
        ("tensor", INSIDE_EXPERTS, "mixtral", "per_tensor", {}),
        ("tensor", TENSOR, "llama", "awq", {}),
        ("tensor", INSIDE_EXPERTS, "mixtral", "nvfp4", {}),
        ("expert", EXPERT, "qwen3_moe", "block", {}),
        ("expert", EXPERT, "qwen3_moe", "int4", {}),
        ("data", DATA, "qwen3_moe", "nvfp4", {}),
        ("expert", EXPERT, "gpt_oss", "gpt_oss", {}),
        ("data", DATA, "qwen3_moe", "block", {}),
        ("data", DATA, "llama", "mxfp4", {}),
        ("data", DATA, "qwen2", "wide", {}),
    )
} | {
    check.__name__: check
    for check in (
        a_shard_that_ends_inside_a_block_is_dequantized,
        every_rank_learns_that_a_save_failed,
    )
}


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    join_group("gloo", rank, 2, folder)
    run_checks(CHECKS, lambda name: folder / name, folder)


if __name__ == "__main__":
    fork_ranks(run_rank, 2, Path(sys.argv[1]))
