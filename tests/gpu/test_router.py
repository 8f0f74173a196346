"""`select_experts` and `rms_norm_select_experts`."""

import math

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.fenced import FENCES
from support.gemm_cases import check_all
from support.gpu import capture
from support.router_cases import (
    DEEPSEEK,
    GPT_OSS,
    QWEN,
    SCORINGS,
    RouterCase,
    RouterTensors,
    random_router_case,
)
from support.tensors import assert_same_bits

import octile

device = also_emulated
MODELS = {"qwen": QWEN, "deepseek": DEEPSEEK, "gpt_oss": GPT_OSS}
# The first has a CTA choose for each token, and the second a warp.
both_ways = pytest.mark.parametrize("batch_invariant", [False, True])


def select_by(logits, top_k, **settings):
    """The router is the identity, so these are the logits exactly."""
    experts = logits.shape[-1]
    x = torch.nn.functional.pad(logits, (0, -experts % 8))
    router = torch.eye(experts, x.shape[-1], device=x.device, dtype=x.dtype)
    return octile.select_experts(x, router, top_k, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_models(device, name):
    counts = (1, 5) if device == "cpu" else (1, 5, 8, 9, 16, 33, 64, 200, 1000, 4100, 6000)
    cases = [MODELS[name].but(tokens=tokens) for tokens in counts]
    check_all(cases + [case.but(norm="bfloat16", residual=True) for case in cases], device)


@both_ways
@pytest.mark.parametrize("count", [1, 32])
def test_shared_experts_follow_the_choices(device, batch_invariant, count):
    logits, is_padding = torch.randn(21, 40, device=device), torch.arange(21, device=device) >= 19
    settings = {"scale": 2.5, "is_padding": is_padding, "batch_invariant": batch_invariant}
    ids, weights = select_by(logits, 3, shared_experts=count, **settings)
    assert_same_results((ids[:, :3], weights[:, :3]), select_by(logits, 3, **settings))
    assert ids[:, 3:].tolist() == [[*range(40, 40 + count)]] * 19 + [[-1] * count] * 2
    assert weights[:, 3:].tolist() == [[1] * count] * 19 + [[0] * count] * 2
    with pytest.raises(octile.ArgumentError, match="shared_experts"):
        select_by(logits, 3, shared_experts=33)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_norm_runs_alone_as_before_a_router(device, dtype, has_residual):
    x, weight, start = torch.randn(3, 37, 1160, dtype=dtype, device=device)
    for _ in range(2):  # the second launch is a cached one
        ours, theirs = (start.clone() if has_residual else None for _ in range(2))
        normed = octile.rms_norm_select_experts(x, weight[0], x[:0], 0, eps=1e-5, residual=ours)[0]
        settings = {"eps": 1e-5, "residual": theirs, "batch_invariant": True}
        assert_same_bits(normed, octile.rms_norm_select_experts(x, weight[0], x, 1, **settings)[0])
        assert not has_residual or torch.equal(ours, theirs)


def test_every_instance():
    cases = []
    for kernel in (each for each in octile.kernels() if each.family == "router"):
        traits = kernel.manifest
        case = RouterCase(
            1, 70, 1160, 5, traits["dtype"], traits["router_dtype"], kernel=kernel.name
        )
        case = case.but(norm="bfloat16", residual=True) if traits["fuses_norm"] else case
        cases += [case.but(tokens=tokens) for tokens in (1, 8, 13, 70, 300)]
        cases += [case.but(tokens=3, experts=5, hidden=8), case.but(experts=900, hidden=9000)]
    assert cases
    check_all(cases, "cuda")


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_cases(first):
    check_all([random_router_case(seed) for seed in range(first, first + 100)], "cuda")


def test_small_random_cases(device):
    cases = [random_router_case(seed) for seed in range(400, 430)]
    check_all([case.but(tokens=3, hidden=case.hidden % 200 + 8) for case in cases], device)


def test_every_tile():
    """These sizes take one to four warpgroups, in one wave and in several."""
    counts = (700, 4096, 5555, 8200, 11000, 17000, 33000)
    check_all([RouterCase(n, experts, 1024, 8) for n in counts for experts in (100, 384)], "cuda")


def test_the_limits():
    case = RouterCase(3, 16384, 64, 1024, scoring="sigmoid")
    cases = [case, case.but(top_k=7, groups=512, top_groups=9, norm="bfloat16", tokens=40)]
    cases += [
        RouterCase(70000, 8, 16, 2),
        RouterCase(2, 8, 70000, 8, norm="bfloat16", residual=True),
    ]
    check_all([*cases, RouterCase(2, 1024, 64, 32, groups=1024, top_groups=50)], "cuda")


@pytest.mark.parametrize("fence", FENCES)
def test_no_access_strays(fence):
    case = RouterCase(3, 21, 136, 3, bias="float16", selection_bias="float32", residual=True)
    for tokens in (3, 600):
        for norm, router_dtype in (("bfloat16", "bfloat16"), ("float32", "float32")):
            case.but(tokens=tokens, norm=norm, router_dtype=router_dtype).check("cuda", fence)


@both_ways
@pytest.mark.parametrize("scoring", SCORINGS)
def test_equal_scores_go_to_the_lower_id(device, scoring, batch_invariant):
    torch.manual_seed(0)
    settings = {"scoring": scoring, "batch_invariant": batch_invariant}
    for experts, top_k in ((5, 5), (200, 8), (200, 40)):
        logits = torch.randint(-1, 2, (12, experts), device=device).bfloat16()
        logits[0], logits[1, ::2] = 0, -0.0
        expected = (logits.cpu().float() + 0.0).argsort(descending=True, stable=True)[:, :top_k]
        assert select_by(logits, top_k, **settings)[0].tolist() == expected.tolist()
    for selection_bias in (None, torch.zeros(200, device=device)):
        grouping = {"groups": 10, "top_groups": 2, "selection_bias": selection_bias}
        assert select_by(logits[:1], 30, **grouping, **settings)[0].tolist() == [[*range(30)]]


@both_ways
def test_a_group_counts_by_its_best_score_or_with_a_bias_by_two(device, batch_invariant):
    logits = torch.tensor([[2.0, -9, 1, 1, -9, -9]], device=device)
    settings = {"scoring": "sigmoid", "groups": 3, "top_groups": 1}
    settings["batch_invariant"] = batch_invariant
    assert select_by(logits, 2, **settings)[0].tolist() == [[0, 1]]
    bias = torch.tensor([-5, -5, -5, -4.9, -5, -5], device=device)
    ids, weights = select_by(logits, 2, selection_bias=bias, scale=3.0, **settings)
    assert ids.tolist() == [[3, 2]] and weights[0].tolist() == pytest.approx([1.5, 1.5])


@both_ways
@pytest.mark.parametrize("scoring", SCORINGS)
def test_ids_are_distinct_and_in_range_for_any_token(device, scoring, batch_invariant):
    case = RouterCase(6, 96, 256, 7, scoring=scoring, batch_invariant=batch_invariant)
    grouped = case.but(groups=6, top_groups=1, selection_bias="float32")
    for each in (case, grouped, grouped.but(norm="bfloat16")):
        problem = RouterTensors(each, device)
        clean = problem.call()
        problem.x[0], problem.x[1, 5], problem.x[2], problem.x[3] = math.nan, math.inf, 0, -3e38
        *_, ids, weights = results = problem.call()
        assert all(len({*row} & {*range(96)}) == 7 for row in ids.tolist())
        assert weights[0].isnan().all() and weights[2].isfinite().all()
        assert_same_results([each[4:] for each in results], [each[4:] for each in clean])


@both_ways
def test_extreme_logits(device, batch_invariant):
    logits = torch.tensor([[-500.0, 300, -400, 299], [-200, -300, -250, -260]], device=device)
    ids, weights = select_by(logits, 3, batch_invariant=batch_invariant)
    assert ids.tolist() == [[1, 3, 2], [0, 2, 3]]
    torch.testing.assert_close(weights, logits.softmax(-1).gather(-1, ids.long()))
    ids, weights = select_by(logits, 2, scoring="sigmoid", batch_invariant=batch_invariant)
    assert ids.tolist() == [[1, 3], [0, 1]] and weights.tolist() == [[0.5, 0.5], [0, 0]]


@pytest.mark.parametrize("router_dtype", ["bfloat16", "float32"])
def test_batch_invariant(router_dtype):
    case = DEEPSEEK.but(
        tokens=3000, norm="bfloat16", router_dtype=router_dtype, batch_invariant=True
    )
    problem = RouterTensors(case, "cuda")
    whole, x = problem.call(), problem.x
    for some in (slice(0, 1), slice(5, 21), slice(100, 170), slice(2000, 2999)):
        problem.x = x[some]
        assert_same_results(problem.call(), [each[some] for each in whole])


@pytest.mark.parametrize("tokens", [1, 16, 100, 2000])
def test_graphs_of_dependent_calls(tokens):
    """Each call reads what the one before it wrote, and they share their workspace's memory."""
    problem = RouterTensors(DEEPSEEK.but(tokens=tokens, norm="bfloat16", residual=True), "cuda")
    x, residual, results = problem.x, problem.residual.clone(), []

    def chain(between=lambda: None):
        problem.x = x
        problem.residual.copy_(residual)
        for _ in range(6):
            results.append(problem.call())
            problem.x = results[-1][0]
            between()

    chain(torch.cuda.synchronize)
    graph = capture(chain)
    for _ in range(30):
        graph.replay()
        assert_same_results(results[6:], results[:6])


def test_any_layout(device):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 2, 3, 64, device=device).bfloat16()
    weight, router = x[0, 0] + 1, torch.randn(12, 64, device=device).bfloat16()
    flat = residual.flatten(0, 1).clone()
    expected = octile.rms_norm_select_experts(x.flatten(0, 1), weight, router, 2, residual=flat)
    turned = [each.mT.contiguous().mT for each in (x, router, residual)]
    for rows, matrix, given in ((x, router, residual), turned):
        results = octile.rms_norm_select_experts(rows, weight, matrix, 2, residual=given)
        assert_same_results(results, [each.unflatten(0, (2, 3)) for each in expected])
        assert_same_bits(given, flat.view(2, 3, 64))
    assert octile.select_experts(x[:0], router, 2)[0].shape == (0, 3, 2)
    assert octile.select_experts(x[0, 0], router, 2)[1].shape == (2,)
    RouterCase(3, 5, 13, 2, norm="float32", residual=True).check(device)
