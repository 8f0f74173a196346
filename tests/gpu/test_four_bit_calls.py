"""Linears and expert layers on 4-bit weights, as the dispatcher runs them."""

import math

import pytest
import torch
from support.calls import also_emulated, not_emulated
from support.four_bit import KINDS, LAYER_ERROR, LINEAR_ERROR, random_weight
from support.four_bit_cases import (
    layer,
    layer_cases,
    linear_cases,
    random_layer_case,
    random_linear_case,
)
from support.gemm_cases import check_all
from support.gpu import capture
from support.linear_cases import LinearCase, LinearTensors
from support.moe_cases import ACTIVATIONS, MoeTensors
from support.tensors import assert_same_bits, bits, relative_error

import octile
from octile import Options

device = also_emulated
ONE_OF_EACH = ("mxfp4", "nvfp4_row", "int4_64_zeros")
every_format = pytest.mark.parametrize("kind", ONE_OF_EACH)
every_setting = pytest.mark.parametrize("cast_input", [None, False, True])


@pytest.mark.parametrize("kind", KINDS)
def test_linears(device, kind):
    sizes = [(1, None), (16, None), (48, False), (300, None), (5, True), (300, True)]
    for m, cast_input in sizes if device == "cuda" else sizes[1:2]:
        check_all(linear_cases(kind, m, Options(cast_input=cast_input)), device)


@pytest.mark.parametrize("kind", KINDS)
def test_layers(device, kind):
    sizes = [(1, None), (20, False), (500, None), (500, True)]
    for tokens, cast_input in sizes if device == "cuda" else [(3, None)]:
        cases = layer_cases(kind, tokens, Options(cast_input=cast_input))
        check_all(cases if device == "cuda" else cases[2::3], device)


@every_format
def test_every_activation(device, kind):
    counts = (2, 150) if device == "cuda" else (2,)
    cases = [layer(count, 2, 128, 64, 2, kind, biases=("bfloat16", None)) for count in counts]
    check_all([c.but(activation=each) for c in cases for each in ACTIVATIONS.values()], device)


def test_a_layers_weights_may_differ_in_format(device):
    pairs = zip(ONE_OF_EACH, (*ONE_OF_EACH[1:], "mxfp4"), strict=True)
    check_all([layer(n, 3, 192, 128, 2, *pair) for pair in pairs for n in (1, 70)], device)


def test_random_linears(device):
    cases = [random_linear_case(seed) for seed in range(200 if device == "cuda" else 20)]
    small = [case.but(m=case.m % 40 + 1, n=case.n % 200 + 1) for case in cases]
    check_all(cases if device == "cuda" else small, device)


def test_random_layers(device):
    cases = [random_layer_case(seed) for seed in range(60 if device == "cuda" else 10)]
    small = [case.but(tokens=case.tokens % 20, experts=min(case.experts, 3)) for case in cases]
    check_all(cases if device == "cuda" else small, device)


def test_more_tokens_than_a_layer_takes_at_a_time():
    case = layer(16384 + 77, 4, 128, 128, 2, "int4_32")
    check_all([case, case.using(cast_input=True)], "cuda")


@every_format
def test_inputs_of_any_layout_and_type(device, kind):
    case = LinearCase(6, 40, 256, kind, bias="float32", options=Options(cast_input=False))
    plain = LinearTensors(case, device)
    x, expected = plain.x, plain.run()
    for layout in ("padded", "unaligned", "columns"):
        assert_same_bits(case.but(x=layout).check(device), expected, layout)

    def linear(x):
        return octile.quantized_linear(x, plain.weight, plain.bias, options=case.options)

    swapped = x.view(2, 3, -1).transpose(0, 1)
    assert_same_bits(linear(swapped).transpose(0, 1).flatten(0, 1), expected)
    assert linear(x[0]).shape == (40,) and linear(x[:0]).shape == (0, 40)
    for _ in range(2):  # the second launch is a cached one
        wide = linear(x.float())
        assert wide.dtype == torch.float32 and relative_error(wide, expected) < LINEAR_ERROR
        assert_same_bits(linear(x), expected)
        if x.is_cuda == (device == "cuda"):  # the emulation has no autocast
            with torch.autocast(device, torch.float16):
                narrow = linear(x)
            assert narrow.dtype == torch.float16 and relative_error(narrow, expected) < LINEAR_ERROR
    experts = layer(3, 2, 128, 64, 2, kind, out="new", options=case.options)
    check_all([experts.but(x_dtype=each) for each in ("float32", "bfloat16", "float32")], device)


@every_format
@every_setting
def test_a_rows_bits_do_not_depend_on_the_others(device, kind, cast_input):
    rows = 1100 if device == "cuda" else 40
    options = Options(batch_invariant=True, cast_input=cast_input)
    linear = LinearTensors(LinearCase(rows, 264, 2048, kind, options=options), device)
    experts = MoeTensors(layer(rows, 4, 512, 128, 2, kind, options=options), device)
    whole = [problem.run().clone() for problem in (linear, experts)]
    linear.check(), experts.check()
    for count in (1, 8, 16, 17, 40, 300):
        some = slice(count % 7, count % 7 + count)
        part = octile.quantized_linear(linear.x[some], linear.weight, options=options)
        assert_same_bits(part, whole[0][some], f"rows {some}")
        x, ids, weights = (each[some] for each in (experts.x, experts.ids, experts.weights))
        part = octile.fused_moe(x, experts.gate_up, experts.down, ids, weights, options=options)
        assert_same_bits(part, whole[1][some], f"tokens {some}")


@every_format
@every_setting
def test_a_nan_stays_with_its_token_or_its_expert(device, kind, cast_input):
    for tokens in (4, 200) if device == "cuda" else (4,):
        problem = MoeTensors(
            layer(tokens, 4, 272, 128, 1, kind).using(cast_input=cast_input), device
        )
        problem.ids.copy_(torch.arange(tokens)[:, None] % 4)
        clean = problem.run().clone()
        problem.x[1, -1] = math.nan
        published = problem.gate_up.unpack()
        bits(published.scale)[2, 5, 0] = -1
        problem.gate_up = octile.pack(published)
        spoiled = (problem.ids[:, 0] == 2) | (torch.arange(tokens, device=device) == 1)
        result = problem.run()
        assert torch.equal(result.isnan(), spoiled[:, None].expand_as(result)), problem.case
        assert_same_bits(result[~spoiled], clean[~spoiled], problem.case)


@every_format
@pytest.mark.parametrize("rows", [2, 90, 600])
def test_a_graph_packs_and_multiplies_new_values(kind, rows):
    """Each product directly follows the kernel that writes its weight."""
    shapes = (264, 512), (4, 256, 512), (4, 512, 128)
    weights = [random_weight(kind, shape, "cuda") for shape in shapes]
    x = torch.randn(rows, 512, dtype=torch.bfloat16, device="cuda")
    scores, ids = torch.rand(rows, 4, device="cuda").topk(2)

    def calls():
        results = [octile.dequantize(octile.pack(weights[0]))]
        for options in (None, Options(cast_input=True)):
            results.append(octile.quantized_linear(x, octile.pack(weights[0]), options=options))
            experts = map(octile.pack, weights[1:])
            results.append(octile.fused_moe(x, *experts, ids, scores, options=options))
        return results

    captured = []
    graph = capture(lambda: captured.extend(calls()))
    for seed in (1, 2):
        for weight, shape in zip(weights, shapes, strict=True):
            for old, new in zip(weight, random_weight(kind, shape, "cuda", seed), strict=True):
                bits(old).copy_(bits(new))
        x.normal_(), ids.random_(-1, 4)
        graph.replay()
        for index, (replayed, eager) in enumerate(zip(captured, calls(), strict=True)):
            assert_same_bits(replayed, eager, f"result {index}")


@not_emulated
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int4_row_zeros"])
def test_calls_compile_for_any_number_of_tokens(device, kind):
    options = Options(cast_input=False)
    experts = MoeTensors(layer(9, 2, 80, 48, 2, kind, options=options), device)
    weight = random_weight(kind, (24, experts.case.hidden), device)
    packed = octile.pack(weight)

    def calls(x, ids, weights):
        y = octile.fused_moe(x, experts.gate_up, experts.down, ids, weights, options=options)
        first = octile.quantized_linear(y, packed, options=options)
        return first, octile.quantized_linear(x, octile.pack(weight), options=options)

    torch.compiler.reset()
    compiled = torch.compile(calls, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (9, 4):
        given = [each[:count].clone() for each in (experts.x, experts.ids, experts.weights)]
        for actual, expected in zip(compiled(*given), calls(*given), strict=True):
            assert_same_bits(actual, expected)


@every_format
def test_gradients_reach_the_input(device, kind):
    weight = random_weight(kind, (40, 128), device)
    x = torch.randn(5, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    y = octile.quantized_linear(x, octile.pack(weight), options=Options(cast_input=False))
    (gradient,) = torch.autograd.grad(y, x, y.detach())
    assert (
        relative_error(gradient, y.detach().double() @ weight.values(torch.float64)) < LAYER_ERROR
    )


@every_format
def test_what_needs_fp8_or_packing_is_refused_with_the_remedy(device, kind):
    options = Options(cast_input=False)
    gate_up, down = (random_weight(kind, (2, rows, 128), device) for rows in (256, 128))
    x = torch.ones(3, 128, dtype=torch.bfloat16, device=device)
    routing = torch.zeros(3, 1, dtype=torch.int32, device=device), x[:, :1]
    fp8, cast, matrix = octile.quantize(down.values()), octile.quantize(x), down.matrices()[0]
    refused = {
        "use octile.quantized_linear": lambda: octile.gemm(cast, matrix, options=options),
        "pass x in bfloat16": lambda: octile.fused_moe(
            cast, gate_up, down, *routing, options=options
        ),
        "give both weights 4 bits": lambda: octile.fused_moe(
            x, gate_up, fp8, *routing, options=options
        ),
    }
    if x.is_cuda:
        refused[r"pack\(weight\)"] = lambda: octile.quantized_linear(x, matrix, options=options)
        refused[r"pack\(down\)"] = lambda: octile.fused_moe(
            x, octile.pack(gate_up), down, *routing, options=options
        )
    for remedy, call in refused.items():
        with pytest.raises(octile.UnsupportedError, match=remedy):
            call()
