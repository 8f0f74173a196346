"""The expert layer's plans, which need no GPU."""

import itertools

import pytest
from support.moe_instances import (
    DIRECT,
    direct_cases,
    gathers,
    is_gated,
    layer_instance_cases,
    layer_instances,
)

import octile
from octile import Options
from octile.__main__ import main
from octile._native.abi import MOE_CHUNK_TOKENS

# Experts, H, I and top-k.
MODELS = [(128, 2048, 768, 8), (256, 7168, 256, 8), (32, 7168, 2048, 8), (128, 2880, 2880, 4)]
MODELS += [(1024, 512, 80, 2)]
TOKENS = (1, 2, 16, 128, 1024, 4096, MOE_CHUNK_TOKENS)


def test_a_layer_takes_at_most_five_launches_of_the_librarys_instances():
    names = {kernel.name for kernel in octile.kernels()}
    for tokens, model in itertools.product(TOKENS, MODELS):
        plan = octile.explain_moe(tokens, *model)
        assert {plan.kernel, plan.down_kernel} <= names and plan.rule and plan.estimated_us > 0
        assert 2 <= plan.launches <= 5, (tokens, model, plan)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_the_workspace_is_little_more_than_the_intermediates_and_stops_growing(model):
    _, hidden, inner, top_k = model
    for tokens in TOKENS[3:]:
        intermediates = tokens * top_k * (2 * hidden + inner) + tokens * hidden
        assert octile.explain_moe(tokens, *model).workspace_bytes <= 1.1 * intermediates, tokens
    whole = octile.explain_moe(MOE_CHUNK_TOKENS, *model)
    for tokens in (MOE_CHUNK_TOKENS + 1, 10**6):
        plan = octile.explain_moe(tokens, *model)
        assert plan.workspace_bytes <= whole.workspace_bytes
        assert plan.chunk_tokens <= MOE_CHUNK_TOKENS and plan.launches > whole.launches


def test_a_joined_shared_expert_keeps_the_routed_experts_rule():
    routed, joined, other = (
        octile.explain_moe(4096, experts, 7168, 256, top_k)
        for experts, top_k in ((256, 8), (257, 9), (257, 8))
    )
    assert routed.rule.startswith("measured") and not other.rule.startswith("measured")
    assert (joined.rule, joined.kernel) == (routed.rule, routed.kernel)


def test_batch_invariant_plans_never_split_k():
    for tokens, model in itertools.product(TOKENS, MODELS):
        plan = octile.explain_moe(tokens, *model, options=Options(batch_invariant=True))
        assert (plan.splits, plan.down_splits) == (1, 1) and plan.kernel != DIRECT


@pytest.mark.parametrize(
    ("tokens", "weight_format", "is_direct"),
    [(1, ("mxfp4", "block"), True), (10, ("mxfp4", "block"), False), (1, "mxfp8", False)],
)
def test_a_few_tokens_on_mxfp4_skip_the_sort(tokens, weight_format, is_direct):
    plan = octile.explain_moe(tokens, 256, 4096, 256, 6, weight_format=weight_format)
    assert (plan.kernel == DIRECT) == is_direct


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(4, 16, 4), (10, 16, 2), (19, 16, 1)])
def test_several_tokens_on_small_fp8_experts_skip_the_sort(tokens, experts, top_k):
    assert octile.explain_moe(tokens, experts, 1536, 192, top_k).kernel == "direct_moe"


def test_every_forced_case_runs_its_instance():
    assert layer_instances()
    for kernel in layer_instances():
        for case in layer_instance_cases(kernel):
            plan = case.plan()
            assert (plan.kernel, plan.gathers) == (kernel.name, gathers(kernel)), case
            assert plan.fuses_activation == is_gated(kernel), case
    assert {(case.plan().kernel, case.plan().down_kernel) for case in direct_cases()} == {
        (DIRECT,) * 2
    }


def test_instances_refuse_what_they_cannot_run():
    for kernel in layer_instances():
        options = Options(kernel=kernel.name)
        with pytest.raises(octile.UnsupportedError, match=kernel.name):
            octile.explain(256, 512, 512, options=options)
        unfit = {"inner": 80} if is_gated(kernel) else {"inner": 64, "weights_on_input": True}
        with pytest.raises(octile.UnsupportedError, match=kernel.name):
            octile.explain_moe(64, 8, 512, top_k=2, options=options, **unfit)
    with pytest.raises(octile.UnsupportedError, match=DIRECT):
        octile.explain_moe(1000, *MODELS[0], options=Options(kernel=DIRECT))


def test_no_tokens_take_no_launch():
    plan = octile.explain_moe(0, *MODELS[0])
    assert (plan.kernel, plan.launches, plan.workspace_bytes) == ("", 0, 0)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("tokens is -1", {"tokens": -1}),
        ("top_k must be an int", {"top_k": 2.0}),
        ("multiples? of 16", {"inner": 100}),
        ("x_dtype is 'int8'", {"x_dtype": "int8"}),
        ("block_rows is 64", {"block_rows": 64}),
        ("activation must be", {"activation": "gelu"}),
    ],
)
def test_bad_questions_are_named(message, changes):
    sizes = {"tokens": 4, "experts": 8, "hidden": 512, "inner": 128, "top_k": 2}
    with pytest.raises(octile.OctileError, match=message):
        octile.explain_moe(**sizes | changes)


def test_the_command_shows_a_layers_plan(capsys):
    flags = "--experts 128 --top-k 8 --all-experts 256 --down-splits 2"
    assert main(f"explain 16 2048 768 {flags}".split()) == 0
    plan = octile.explain_moe(16, *MODELS[0], all_experts=256, options=Options(down_splits=2))
    assert capsys.readouterr().out == f"{plan}\n" and plan.down_splits == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--experts 8", "needs --top-k"),
        ("--top-k 2", "--top-k needs --experts"),
        ("--experts 8 --top-k 2 --layout masked", "--layout is for a GEMM"),
        ("--experts 8 --top-k 2 --granularity 128x128", "1x128 or 1x1"),
    ],
)
def test_the_command_refuses_flags_that_it_would_ignore(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(f"explain 16 2048 768 {flags}".split())
    assert message in capsys.readouterr().err
