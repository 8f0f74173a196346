"""The expert layer under the dispatcher's own choices."""

import itertools

import pytest
import torch
from support.gemm_cases import check_all
from support.gpu import capture
from support.moe_cases import ACTIVATIONS, FLOATS, PRE_CAST, ROUTINGS, MoeCase, MoeTensors
from support.moe_instances import random_moe_case
from support.operands import OUT_LAYOUTS, SCALE_LAYOUTS
from support.tensors import assert_same_bits, bits

import octile
from octile import Options
from octile._native.abi import MOE_CHUNK_TOKENS

CASE = MoeCase(tokens=70, experts=5, hidden=144, inner=128, top_k=3)


def few_and_many(cases, device):
    """On a GPU, the number of tokens decides between quite different plans."""
    counts = (70,) if device == "cpu" else (2, 70, 1100)
    check_all([case.but(tokens=count) for case in cases for count in counts], device)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_token_counts_and_routings(device, routing):
    counts = (0, 1, 33) if device == "cpu" else (0, 1, 2, 8, 9, 21, 22, 64, 129, 700, 4100)
    case = CASE.but(experts=12, hidden=272, routing=routing)
    check_all([case.but(tokens=count, seed=count) for count in counts], device)


def test_token_counts_past_a_chunk():
    case = MoeCase(MOE_CHUNK_TOKENS, 8, 128, 64, 2, routing="wild")
    cases = [
        case,
        case.but(tokens=MOE_CHUNK_TOKENS + 1, out="x", ids_dtype="int32", weights_dtype="float16"),
        case.but(tokens=2 * MOE_CHUNK_TOKENS + 77, x_dtype="float8_e4m3fn", out="unaligned"),
    ]
    check_all(cases, "cuda")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    case = CASE.but(activation=ACTIVATIONS[name])
    few_and_many([case, case.but(inner=80)], device)


def test_input_and_output_types(device):
    cases = [CASE.but(x_dtype=dtype, out="new") for dtype in (*FLOATS, *PRE_CAST)]
    cases += [
        CASE.but(out_dtype=dtype, out=out) for dtype, out in zip(FLOATS, OUT_LAYOUTS, strict=True)
    ]
    cases += [CASE.but(ids_dtype="int32", weights_dtype=dtype) for dtype in (*FLOATS, "float64")]
    few_and_many(cases, device)


def test_out_may_be_x(device):
    cases = [CASE.but(x_dtype=dtype, out="x") for dtype in FLOATS]
    few_and_many([*cases, CASE.but(out="x", sliced=True, routing="wild")], device)


def test_biases(device):
    pairs = [("bfloat16", None), (None, "float16"), ("float32", "bfloat16")]
    cases = [CASE.but(biases=pair, routing="wild") for pair in pairs]
    few_and_many([*cases, cases[-1].but(inner=80, weights_on_input=True)], device)


def test_expert_map(device):
    cases = [CASE.but(all_experts=count, routing="wild") for count in (5, 20)]
    few_and_many([*cases, CASE.but(all_experts=20_000, routing="skewed")], device)


def test_the_ranks_results_add_up_to_the_whole(device):
    layer = MoeTensors(CASE.but(experts=6, out_dtype="float32"), device)
    whole, total = layer.run(Options(batch_invariant=True)), 0
    for start in (0, 3):
        expert_map = torch.full((6,), -1, dtype=torch.int32, device=device)
        expert_map[start : start + 3] = torch.arange(3)
        shards = [[t[start : start + 3] for t in weight] for weight in (layer.gate_up, layer.down)]
        settings = {"out": torch.empty_like(whole), "options": Options(batch_invariant=True)}
        total += octile.fused_moe(
            layer.x, *shards, layer.ids, layer.weights, expert_map=expert_map, **settings
        )
    torch.testing.assert_close(total, whole)


def test_weights_on_input(device):
    case = CASE.but(weights_on_input=True)
    few_and_many([case, case.but(x_dtype="float8_e4m3fn", routing="wild")], device)


def test_scales_of_either_block_and_any_strides(device):
    cases = [CASE.but(block_rows=pair) for pair in itertools.product((1, 128), repeat=2)]
    cases += [
        CASE.but(scales=layout, sliced=True, x_dtype="float8_e4m3fn", block_rows=(128, 1))
        for layout in SCALE_LAYOUTS
    ]
    few_and_many(cases, device)


@pytest.mark.parametrize("routing", ["even", "skewed"])
def test_more_than_a_thousand_experts(device, routing):
    case = MoeCase(40, 1024, 32, 16, 4, routing=routing)
    if device == "cuda":
        case = case.but(hidden=128, inner=64, top_k=8)
        check_all([case.but(tokens=4), case.but(tokens=3000, experts=1500)], device)
    case.check(device)


def test_random_layers(device):
    cases = [random_moe_case(seed) for seed in range(8 if device == "cpu" else 60)]
    check_all(cases, device)


def test_it_is_the_manuals_step_by_step_layer(device):
    layer = MoeTensors(CASE.but(routing="wild", activation=ACTIVATIONS["gpt_oss"]), device)
    routing = octile.route(layer.ids, CASE.experts)
    h = octile.grouped_gemm(octile.quantize(layer.x[routing.tokens]), layer.gate_up, routing.groups)
    h = octile.silu_mul_quantize(h, activation=layer.case.activation)
    y = routing.combine(octile.grouped_gemm(h, layer.down, routing.groups), layer.weights)
    layer.run()
    layer.check((*layer.exact(), y.double()))
    if device == "cpu":
        assert_same_bits(layer.out, y)


def test_any_leading_dimensions_and_strides(device):
    layer = MoeTensors(CASE.but(tokens=24, out="new", biases=("float32", "float32")), device)
    expected, (_, settings) = layer.run(), layer.arguments()
    experts, tensors = (layer.gate_up, layer.down), (layer.x, layer.ids, layer.weights)

    def spaced(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2]

    views = {
        "a batch": lambda t: t.view(2, 3, 4, -1),
        "a transposed batch": lambda t: (
            t.view(4, 6, -1).transpose(0, 1).contiguous().transpose(0, 1)
        ),
        "spaced columns": spaced,
        "an odd pitch and address": lambda t: torch.nn.functional.pad(t, (1, 2))[:, 1:-2],
    }
    strided = settings | {name: spaced(settings[name]) for name in ("gate_up_bias", "down_bias")}
    for (name, view), _ in itertools.product(views.items(), range(3)):  # checked, then repeated
        x, ids, weights = map(view, tensors)
        result = octile.fused_moe(x, *experts, ids, weights, **strided)
        assert result.shape == x.shape and result.is_contiguous()
        assert_same_bits(result.view(24, -1), expected, name)
        if x.stride(-1) == 1:
            x = view(layer.x.clone())
            assert octile.fused_moe(x, *experts, ids, weights, **settings, out=x) is x
            assert_same_bits(x.reshape(24, -1), expected, f"{name}, in place")
    one = [
        octile.fused_moe(layer.x[at], *experts, layer.ids[at], layer.weights[at])
        for at in (0, slice(1))
    ]
    assert_same_bits(one[0], one[1][0])


def test_a_pre_cast_input_gives_the_same_bits(device):
    for tokens in (2, 70, 600):
        layer = MoeTensors(CASE.but(tokens=tokens).using(batch_invariant=True), device)
        x, ids, weights = (t.view(2, tokens // 2, -1) for t in (layer.x, layer.ids, layer.weights))
        arguments = octile.quantize(x), layer.gate_up, layer.down, ids, weights
        result = octile.fused_moe(*arguments, options=layer.case.options)
        assert_same_bits(result.view(tokens, -1), layer.run())


@pytest.mark.parametrize("inner", [80, 256])
def test_batch_invariant_tokens_do_not_depend_on_the_others(device, inner):
    case = CASE.but(inner=inner) if device == "cpu" else MoeCase(4100, 16, 2048, inner, 4)
    layer = MoeTensors(case.using(batch_invariant=True), device)
    whole = layer.run()
    layer.check()
    for count in (1, 2, 16, 17, 65, 300, 1500):
        part = slice(3, 3 + count)
        arguments = layer.x[part], layer.gate_up, layer.down, layer.ids[part], layer.weights[part]
        result = octile.fused_moe(*arguments, options=layer.case.options)
        assert_same_bits(result, whole[part], f"{count} tokens")


@pytest.mark.parametrize("tokens", [1, 16, 300, 2000])
def test_one_cuda_graph_serves_every_routing_and_nothing_synchronizes(tokens):
    layer = MoeTensors(CASE.but(tokens=tokens, experts=16), "cuda")
    graph = capture(layer.call)  # a first call, and a capture fails if anything synchronizes
    for routing in ROUTINGS:
        layer.ids.copy_(layer.draw_ids(routing))
        layer.reset()
        graph.replay()
        layer.check()
        assert_same_bits(bits(layer.out).clone(), bits(layer.run()), routing)


@pytest.mark.parametrize("tokens", [1, 16, 300, 2000])
def test_layers_in_a_row_wait_for_their_inputs(tokens):
    """Each takes the last one's result and workspace, and ids that were written just before."""
    layer = MoeTensors(
        MoeCase(tokens, 16, 512, 128, 4, out="x", activation=ACTIVATIONS["situ"]), "cuda"
    )
    routings = [layer.draw_ids("even") for _ in range(4)]

    def chain(between):
        layer.reset()
        for ids in routings:
            layer.ids.copy_(ids)
            for _ in range(2):
                layer.call()
                between()

    chain(torch.cuda.synchronize)
    expected, graph = layer.out.clone(), capture(lambda: chain(lambda: None))
    for _ in range(20):
        graph.replay()
        assert_same_bits(layer.out, expected)
