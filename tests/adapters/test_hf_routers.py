"""A router runs as `select_experts` where a trial shows that its own code does the same."""

import io
from unittest import mock

import pytest
import torch
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import logits, tiny_model

import octile
from octile.hf import _routers

_TWO = {"num_experts_per_tok": 2}
_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}


@pytest.fixture
def select(monkeypatch):
    """Counts the fused calls, which CPU tensors take too."""
    monkeypatch.setattr(_routers, "_gains", lambda x: True)
    monkeypatch.setattr(octile, "select_experts", mock.Mock(wraps=octile.select_experts))
    return octile.select_experts


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", _TWO | {"norm_topk_prob": True}),
        ("qwen2_moe", _TWO | {"norm_topk_prob": False}),
        ("mixtral", _TWO),
        ("gpt_oss", _TWO),
        ("deepseek_v3", _GROUPS),
    ],
)
def test_a_fused_router_chooses_as_the_models_own(family, changes, select, device):
    block = octile.nn.convert(tiny_model(family, device, **changes).float()).model.layers[1].mlp
    for each in block.buffers():
        each.normal_(0, 0.1)
    x = torch.randn(2, 9, 256, device=device)
    expected = block(x)[0].detach()
    assert not select.called
    with torch.no_grad():
        assert relative_error(block(x)[0], expected) < 1e-2
    assert select.call_count == 1


@pytest.mark.parametrize(
    ("experts", "groups", "kept", "top_k"),
    [(64, 4, 3, 2), (256, 8, 7, 1), (16, 4, 4, 2), (16, 4, 1, 2), (16, 1, 1, 2)],
)
def test_groups_that_few_tokens_show_are_found(experts, groups, kept, top_k, select):
    sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": kept}
    model = tiny_model("deepseek_v3", num_experts_per_tok=top_k, moe_intermediate_size=16, **sizes)
    router, x = octile.nn.convert(model.float()).model.layers[1].mlp.gate, torch.randn(4000, 256)
    expected = router(x)[2].sort().values
    with torch.no_grad():
        assert router(x)[2].sort().values.tolist() == expected.tolist()
    assert (select.call_args.kwargs["top_groups"] or 1) == kept


def test_loaded_and_pickled_models_are_fused(select, tmp_path):
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    torch.save(model := octile.hf.from_pretrained(tmp_path), file := io.BytesIO())
    assert_same_bits(
        logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), logits(model)
    )
    assert select.call_count == 2


@torch.no_grad()
def test_the_models_own_code_runs_where_it_would_be_missed(select):
    model = octile.nn.convert(tiny_model("qwen3_moe", num_hidden_layers=1))
    logits(model.train())
    model.eval().model.layers[0].mlp.gate.top_k = 1
    logits(model)
    model.model.layers[0].mlp.gate.top_k = 4
    output = model(torch.arange(8)[None], output_router_logits=True)
    assert output.router_logits[0].shape == (8, 4) and not select.called


def test_a_router_that_ranks_logits_before_their_sigmoid_is_left(select, monkeypatch):
    def route(self, x):
        top, ids = (logits := x @ self.weight.T).topk(self.top_k)
        return logits, top.sigmoid(), ids

    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=16, **_TWO)
    monkeypatch.setattr(type(model.model.layers[0].mlp.gate), "forward", route)
    logits(octile.nn.convert(model))
    assert not select.called


@pytest.mark.parametrize("change", ["caps its logits", "has its logits read", "has its ids read"])
def test_a_router_that_does_anything_else_is_left(change, select, monkeypatch):
    block = (model := tiny_model("mixtral", num_hidden_layers=1)).model.layers[0].mlp
    route = type(block.gate).forward

    def read(self, x):
        logits, weights, ids = self.gate(rows := x.flatten(0, 1))
        return (
            self.experts(rows, ids, weights).view_as(x) * (ids if "ids" in change else logits)[0, 0]
        )

    if "caps" in change:
        monkeypatch.setattr(type(block.gate), "forward", lambda self, x: route(self, x.tanh()))
    else:
        monkeypatch.setattr(type(block), "forward", read)
    logits(octile.nn.convert(model))
    assert not select.called
