"""`octile.route` against a plain loop, and through the grouped GEMM."""

import itertools
import math

import pytest
import torch
from support.tensors import assert_same_bits, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import octile
from octile.scaled import round_up

LAYOUTS = {
    "unpadded": ("offsets", {}),
    "psum": ("offsets", {"alignment": 64}),
    "indices": ("indices", {}),
    "indices_16": ("indices", {"alignment": 16}),
    "masked": ("masked", {}),
    "overflowing": ("masked", {"capacity": 3}),
}
every_layout = pytest.mark.parametrize(("layout", "settings"), LAYOUTS.values(), ids=LAYOUTS)


def choices(tokens, top_k, experts, seed=0):
    """Skewed ids, with repeats, and a few out of range on either side."""
    draws = torch.rand(tokens, top_k, generator=torch.Generator().manual_seed(seed))
    return ((draws ** (1 + seed % 3)) * (experts + 2)).long() - 1


def members_by_loop(ids, experts, capacity):
    members = [[] for _ in range(experts)]
    for token, slot in itertools.product(*map(range, ids.shape)):
        expert = int(ids[token, slot])
        if 0 <= expert < experts and len(members[expert]) < capacity:
            members[expert].append((token, slot))
    return members


@every_layout
def test_rows_and_groups_match_a_plain_loop(device, layout, settings):
    sizes = [(0, 2, 4), (1, 1, 1), (1, 8, 300), (70, 2, 3), (129, 1, 1), (50, 4, 40), (9, 0, 2)]
    for seed, (tokens, top_k, experts) in enumerate(sizes):
        ids = choices(tokens, top_k, experts, seed).to(torch.int32 if seed % 2 else torch.int64)
        groups, row_tokens, rows = octile.route(ids.to(device), experts, layout, **settings)
        capacity = settings.get("capacity", tokens) if layout == "masked" else math.inf
        expected_rows, start = torch.full(ids.shape, -1), 0
        expected_tokens = [0] * row_tokens.numel()
        owners, ends, counts = [-1] * row_tokens.numel(), [], []
        for expert, members in enumerate(members_by_loop(ids, experts, capacity)):
            for row, (token, slot) in enumerate(members, start):
                expected_rows[token, slot], expected_tokens[row], owners[row] = row, token, expert
            ends.append(start + len(members))
            counts.append(len(members))
            start = start + capacity if layout == "masked" else round_up(ends[-1], groups.alignment)
        assert start <= row_tokens.numel()
        assert rows.tolist() == expected_rows.tolist()
        assert row_tokens.flatten().tolist() == expected_tokens
        assert groups[0].dtype == torch.int32
        assert groups[0].tolist() == {"offsets": ends, "indices": owners, "masked": counts}[layout]


def experts_layer(x, ids, weights, b, layout, settings):
    routing = octile.route(ids, b.data.shape[0], layout, **settings)
    out = x.new_full((*routing.tokens.shape, b.data.shape[1]), math.nan)
    octile.grouped_gemm(octile.quantize(x[routing.tokens]), b, routing.groups, out=out)
    return routing.combine(out, weights), routing.rows


def layer_inputs(device, seed, tokens=45):
    torch.manual_seed(seed)
    x, weights = torch.randn(tokens, 256, device=device), torch.rand(tokens, 3, device=device)
    b = octile.quantize(torch.randn(5, 128, 256, device=device), (128, 128))
    return x, choices(tokens, 3, 5, seed).to(device), weights, b


@every_layout
def test_combine_sums_the_kept_choices_and_ignores_padding(device, layout, settings):
    x, ids, weights, b = layer_inputs(device, seed=0)
    actual, rows = experts_layer(x, ids, weights, b, layout, settings)
    a, w = (octile.dequantize(q, torch.float32).double() for q in (octile.quantize(x), b))
    kept = weights.double() * (rows >= 0)
    expected = torch.einsum("tk,tsnk,ts->tn", a, w[ids.clamp(0, 4)], kept)
    assert relative_error(actual, expected) < 1e-3


@every_layout
def test_one_cuda_graph_serves_every_routing(layout, settings):
    x, ids, weights, b = layer_inputs("cuda", seed=0)
    graph = torch.cuda.CUDAGraph()
    experts_layer(x, ids, weights, b, layout, settings)
    with torch.cuda.graph(graph):
        captured, _ = experts_layer(x, ids, weights, b, layout, settings)
    for routed in (choices(45, 3, 5, seed=1), torch.full_like(ids, 4), torch.full_like(ids, -1)):
        ids.copy_(routed)
        graph.replay()
        assert_same_bits(captured, experts_layer(x, ids, weights, b, layout, settings)[0])


@pytest.mark.parametrize("layout", ["offsets", "indices", "masked"])
def test_one_compiled_graph_serves_every_token_count(device, layout):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(experts_layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (45, 46, 200):
        arguments = (*layer_inputs(device, 0, tokens), layout, {})
        results = tree_leaves(compiled(*arguments)), tree_leaves(experts_layer(*arguments))
        for actual, expected in zip(*results, strict=True):
            assert_same_bits(actual, expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ids: octile.route(ids.float(), 4), "expert_ids is torch.float32"),
        (lambda ids: octile.route(ids[0], 4), r"\[tokens, top_k\]"),
        (lambda ids: octile.route(ids, 0), "num_experts is 0"),
        (lambda ids: octile.route(ids, 4, "psum"), "layout is 'psum'"),
        (lambda ids: octile.route(ids, 4, alignment=0), "alignment is 0"),
        (lambda ids: octile.route(ids, 4, capacity=8), "has no capacity"),
        (lambda ids: octile.route(ids, 4, "masked", alignment=16), "has no alignment"),
        (lambda ids: octile.route(ids, 4).combine(ids.float(), ids.float()), "routing has"),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(octile.OctileError, match=message):
        call(torch.zeros(3, 2, dtype=torch.int64, device=device))
