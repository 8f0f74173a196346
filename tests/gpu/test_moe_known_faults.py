"""Inputs that have broken expert layers."""

import math

import pytest
import torch
from support.gemm_cases import check_all
from support.gpu import capture
from support.moe_cases import MoeCase, MoeTensors
from support.tensors import assert_same_bits, bits, relative_error

import octile

CASE = MoeCase(tokens=32, experts=4, hidden=256, inner=128, top_k=2)


def test_a_repeated_expert_is_not_dropped_from_the_masked_layout(device):
    ids = torch.tensor([[1, 1, 2], [1, 3, 0]], device=device)
    routing = octile.route(ids, 4, "masked")
    assert routing.rows.tolist() == [[2, 2, 4], [3, 6, 0]]
    assert routing.groups.counts.tolist() == [1, 2, 1, 1]
    assert routing.tokens.tolist() == [[1, 0], [0, 1], [0, 0], [1, 0]]
    y = torch.arange(8.0, device=device).view(4, 2, 1)
    weights = torch.tensor([[1.0, 10, 100]] * 2, device=device)
    assert routing.combine(y, weights).tolist() == [[422], [63]]


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_repeated_expert_counts_each_time(device, tokens):
    layer = MoeTensors(CASE.but(tokens=tokens, routing="one", out_dtype="float32"), device)
    layer.weights.fill_(1)
    twice = layer.run().clone()
    layer.ids[:, 1] = -1
    assert_same_bits(twice, 2 * layer.run())


@pytest.mark.parametrize("layout", ["offsets", "indices", "masked"])
def test_int64_groups_act_as_int32(device, layout):
    layer = MoeTensors(CASE, device)
    groups, tokens, _ = octile.route(layer.ids, CASE.experts, layout)
    a, narrow, wide = octile.quantize(layer.x[tokens]), groups[0].clone(), groups[0].long()
    narrow[-1], wide[-1] = 2**31 - 1, 2**32 + 1  # out of range, though its low bits are not
    valid = (narrow >= 0) & (narrow < CASE.experts) if layout == "indices" else ...
    results = []
    for routing in (narrow, wide, wide, wide):
        out = layer.x.new_zeros(*tokens.shape, 2 * CASE.inner)
        octile.grouped_gemm(a, layer.gate_up, type(groups)(routing, *groups[1:]), out=out)
        results.append(out[valid])
        assert_same_bits(results[-1], results[0])
    assert results[0].any()


def test_int64_ends_and_counts_in_the_other_calls(device):
    x = torch.randn(2, 8, 256, device=device)
    counts, a = torch.tensor([3, 8], device=device), octile.quantize(x[0])
    ends = torch.tensor([128, 128], device=device).cumsum(0)
    assert_same_bits(octile.k_grouped_gemm(a, a, ends), octile.k_grouped_gemm(a, a, ends.int()))
    casts = [octile.quantize(torch.zeros_like(x[..., :128])) for _ in range(2)]
    for out, each in zip(casts, (counts, counts.int()), strict=True):
        octile.silu_mul_quantize(x, counts=each, out=out)
    assert_same_bits(casts[0].data, casts[1].data)


def test_a_shard_that_starts_inside_a_block(device):
    layer = MoeTensors(CASE.but(inner=256), device)
    groups, tokens, _ = octile.route(layer.ids, CASE.experts)
    a, (data, scale) = octile.quantize(layer.x[tokens]), layer.gate_up
    shard = data[:, 192:384], scale.repeat_interleave(128, 1)[:, 192:384]
    settings = {"out_dtype": torch.float32, "options": octile.Options(batch_invariant=True)}
    whole = octile.grouped_gemm(a, layer.gate_up, groups, **settings)
    assert (
        relative_error(octile.grouped_gemm(a, shard, groups, **settings), whole[:, 192:384]) < 1e-6
    )


@pytest.mark.parametrize("tokens", [32, 700])
@pytest.mark.parametrize("weights_on_input", [False, True])
def test_padding_tokens_change_no_other_bit(device, tokens, weights_on_input):
    layer = MoeTensors(CASE.but(tokens=tokens, weights_on_input=weights_on_input), device)
    run = layer.call if device == "cpu" else capture(layer.call).replay
    run()
    layer.check()
    expected = layer.out[:-15].clone()
    layer.x[-15:], layer.weights[-15:], layer.ids[-15:] = math.nan, math.nan, 0
    run()
    assert_same_bits(layer.out[:-15], expected)
    assert layer.out[-15:].isnan().all()
    layer.ids[-15:] = -1
    run()
    assert_same_bits(layer.out[:-15], expected)
    assert not layer.out[-15:].any()


@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_nothing_to_do_gives_zeros(device, tokens):
    """Every case's workspace and output start as bytes of 0xFF."""
    case = CASE.but(tokens=tokens, biases=("float32", "float32"))
    for each in (case.but(routing="none"), case.but(top_k=0), case.but(experts=0)):
        assert not bits(each.check(device)).any()
    layer = MoeTensors(case.but(all_experts=9), device)
    layer.expert_map.fill_(-1)
    assert not bits(layer.run()).any()
    layer.expert_map.fill_(CASE.experts)
    assert not bits(layer.run()).any()
    assert case.but(tokens=0, out="new").check(device).shape == (0, CASE.hidden)


@pytest.mark.parametrize("tokens", [1, 32, 700])
def test_a_weight_on_the_input_is_applied_once(device, tokens):
    layer = MoeTensors(CASE.but(tokens=tokens, top_k=1, weights_on_input=True), device)
    layer.weights.fill_(0.25)
    options = octile.Options(batch_invariant=tokens > 1)  # the two calls' plans may differ
    scaled = 0.25 * layer.x, layer.gate_up, layer.down, layer.ids, torch.ones_like(layer.weights)
    assert relative_error(layer.run(options), octile.fused_moe(*scaled, options=options)) < 0.02


@pytest.mark.parametrize("inner", [80, 96, 192, 576])
def test_narrow_experts_whose_gate_and_up_share_a_scale_block(device, inner):
    counts = (110,) if device == "cpu" else (1, 32, 110, 1500)
    check_all([CASE.but(tokens=count, inner=inner) for count in counts], device)


def test_sizes_of_2880():
    check_all([MoeCase(count, 4, 2880, 2880, 2) for count in (1, 40, 900)], "cuda")


def changes(layer, repeats):
    """How many of the repeats differ from the first result, which is checked."""
    first = bits(layer.run()).clone()
    layer.check()
    return int(sum((bits(layer.call()) != first).any() for _ in range(repeats)))


def test_sums_do_not_vary(device):
    hidden, inner, repeats = (128, 64, 3) if device == "cpu" else (2048, 768, 100)
    assert not changes(MoeTensors(MoeCase(64, 16, hidden, inner, 8), device), repeats)


def test_no_expert_takes_anothers_scales():
    assert not changes(MoeTensors(MoeCase(8192, 256, 4096, 256, 6), "cuda"), 2000)
