"""`octile.route` against a plain loop, and through the grouped GEMM."""

import itertools
import math

import pytest
import torch
from support.routing import check_combine, check_route, choices
from support.tensors import assert_same_bits, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import octile
from octile._native.abi import MOST_EXPERTS
from octile.ops.route import reference as reference_routing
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


def rows_by_loop(ids, experts, capacity):
    """For each expert, the choices of each of its rows. `capacity` None is the masked default."""
    members = [[] for _ in range(experts)]
    for token, slot in itertools.product(*map(range, ids.shape)):
        if 0 <= int(ids[token, slot]) < experts:
            members[int(ids[token, slot])].append((token, slot))
    for chosen in members:
        if capacity is None and len(chosen) > len(ids):
            yield [list(same) for _, same in itertools.groupby(chosen, lambda choice: choice[0])]
        else:
            yield [[choice] for choice in chosen[:capacity]]


@every_layout
def test_rows_and_groups_match_a_plain_loop(device, layout, settings):
    sizes = [(0, 2, 4), (1, 1, 1), (1, 8, 300), (70, 2, 3), (129, 1, 1), (50, 4, 40), (9, 0, 2)]
    sizes += [(6, 3, 1), (20, 6, 5)]  # with repeats, some experts have more choices than tokens
    for seed, (tokens, top_k, experts) in enumerate(sizes):
        ids = choices(tokens, top_k, experts, seed).to(torch.int32 if seed % 2 else torch.int64)
        groups, row_tokens, rows = octile.route(ids.to(device), experts, layout, **settings)
        capacity = settings.get("capacity") if layout == "masked" else ids.numel()
        expected_rows, start = torch.full(ids.shape, -1), 0
        expected_tokens = [0] * row_tokens.numel()
        owners, ends, counts = [-1] * row_tokens.numel(), [], []
        for expert, members in enumerate(rows_by_loop(ids, experts, capacity)):
            for row, sharing in enumerate(members, start):
                for token, slot in sharing:
                    expected_rows[token, slot] = row
                expected_tokens[row], owners[row] = token, expert
            ends.append(start + len(members))
            counts.append(len(members))
            if layout == "masked":
                start += capacity or tokens
            else:
                start = round_up(ends[-1], groups.alignment)
        assert start <= row_tokens.numel()
        assert rows.tolist() == expected_rows.tolist()
        assert row_tokens.flatten().tolist() == expected_tokens
        assert groups[0].dtype == torch.int32
        assert groups[0].tolist() == {"offsets": ends, "indices": owners, "masked": counts}[layout]


@every_layout
def test_the_routing_kernel_gives_the_references_results(layout, settings):
    sizes = [(4, 8, 256), (33, 1, 7), (128, 8, 128), (1025, 6, 1500), (3000, 3, 2), (70, 40, 33)]
    sizes += [(20_000, 8, 64), (300, 4, MOST_EXPERTS), (5, 2, MOST_EXPERTS + 1)]
    for seed, size in enumerate(sizes):
        check_route(*size, layout, settings, seed)


def test_the_combining_kernel_gives_the_references_results():
    for seed in range(60):
        check_combine(seed)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", ["offsets", "masked"])
def test_gradients_pass_through_combine(device, layout, compiled):
    routing = octile.route(choices(9, 4, 2).to(device), 2, layout)  # with drops and repeats
    y = torch.randn(*routing.tokens.shape, 24, device=device, requires_grad=True)
    weights = (
        torch.rand(9, 4, device=device).masked_fill(routing.rows < 0, math.nan).requires_grad_()
    )
    combine = routing.combine
    if compiled:
        torch.compiler.reset()
        combine = torch.compile(combine, backend="aot_eager", fullgraph=True, dynamic=False)
    results = combine(y, weights), reference_routing.combine(y, routing.rows, weights)
    dy = torch.randn(9, 24, device=device)
    actual, expected = (
        torch.autograd.grad(each, (y, weights), dy, create_graph=not compiled) for each in results
    )
    torch.testing.assert_close(actual, expected)
    if not compiled:
        second = [torch.autograd.grad(each[1].square().sum(), y) for each in (actual, expected)]
        torch.testing.assert_close(*second)


def test_transforms_and_tracers_see_route_and_combine(device):
    def average(y, ids):
        return octile.route(ids, 3).combine(y, torch.full(ids.shape, 0.5, device=device))

    y, ids = torch.randn(12, 8, device=device), torch.arange(12, device=device).view(6, 2) % 3
    assert torch.func.grad(lambda y: average(y, ids).sum())(y).eq(0.5).all()
    torch.testing.assert_close(make_fx(average)(y, ids)(-y, ids.flip(0)), average(-y, ids.flip(0)))


@every_layout
def test_route_compiles_with_static_sizes(device, layout, settings):
    torch.compiler.reset()
    compiled = torch.compile(octile.route, backend="aot_eager", fullgraph=True, dynamic=False)
    ids = choices(20, 4, 6).to(device)
    routings = [route(ids, 6, layout, **settings) for route in (compiled, octile.route)]
    torch.testing.assert_close(*map(tree_leaves, routings))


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
        (
            lambda ids: octile.route(ids, 4).combine(torch.ones(6, 8, device="meta"), ids.float()),
            "y is on meta",
        ),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises(octile.OctileError, match=message):
        call(torch.zeros(3, 2, dtype=torch.int64, device=device))
