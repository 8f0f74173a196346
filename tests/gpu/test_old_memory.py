"""No launch depends on what its workspace held before it."""

import pytest
import torch
from support.shared_card import (
    Mix,
    layer_calls,
    neighbours,
    new_workspace,
    other_calls,
    stream_k_calls,
)

import octile


@pytest.mark.parametrize("calls", [stream_k_calls, layer_calls, other_calls])
def test_replays_on_any_contents(calls):
    workspace = new_workspace()
    fills = {
        "zeros": workspace.zero_,
        "words of 1": lambda: workspace.view(torch.int32).fill_(1),
        "bytes of 255": lambda: workspace.fill_(255),
        "random bytes": workspace.random_,
    }
    for name, call in calls().items():
        mix = Mix([call], workspace)
        for contents, fill in fills.items():
            fill()
            assert mix.count_wrong(2) == 0, f"{name} on {contents}"


def test_stream_k_and_an_expert_layer_beside_other_processes():
    """The layer discards the lines of the GEMM's flags, so memory falls back to older values."""

    def blocks(*shape):
        return octile.quantize(torch.randn(*shape, device="cuda") / 32, (128, 128))

    a, b = octile.quantize(torch.randn(256, 16384, device="cuda")), blocks(7168, 16384)
    x = torch.randn(512, 2048, dtype=torch.bfloat16, device="cuda")
    experts = blocks(8, 256, 2048), blocks(8, 2048, 128)
    weights, ids = torch.randn(512, 8, device="cuda").softmax(-1).topk(8)
    calls = [
        lambda: octile.gemm(a, b, options=octile.Options(schedule="stream_k")),
        lambda: octile.fused_moe(x, *experts, ids, weights),
    ]
    mix = Mix(calls, new_workspace())
    with neighbours():
        assert mix.count_wrong(5000) == 0
