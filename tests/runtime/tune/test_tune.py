"""The tuner, on a simulated clock that makes one choice the fastest."""

import dataclasses
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from support.fake_cuda import FakeGpu
from support.gemm_instances import gemm_instances

import octile
from octile._native.library import load
from octile.tune import layer_problem, layer_search, problems, timing, timing_in_model
from octile.tune.__main__ import main
from octile.tune.layer_search import workspace_allowance
from octile.tune.rounds import fastest, options_of
from octile.tune.search import legal_choices, scores
from octile_gen import search
from octile_gen.rules.files import LayerChoice, read_rules
from octile_gen.shapes import FOLDED_FROM_ROWS, ExpertLayer, Shape

CARD = SimpleNamespace(name="NVIDIA H100 80GB HBM3", multi_processor_count=132)


@pytest.fixture
def card(monkeypatch):
    """`winner` is fastest, under stream-K. Instances in `broken` give zeros."""
    gpu, gemm = FakeGpu(monkeypatch), octile.gemm
    winner = next(each.name for each in gemm_instances() if "128x128_block_e4m3" in each.name)
    card = SimpleNamespace(gpu=gpu, winner=winner, broken=(), shapes=set(), stop_at=None)
    products = {}

    def timed(a, b, *, out, options, accumulate):
        if len(out) == card.stop_at:
            raise KeyboardInterrupt
        card.shapes.add(len(out))
        gpu.spend(500 if (options.kernel, options.schedule) == (winner, "stream_k") else 900)
        if len(out) not in products:
            products[len(out)] = gemm(a, b)
        return out.copy_(products[len(out)] * (options.kernel not in card.broken))

    monkeypatch.setattr(octile, "gemm", timed)
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    monkeypatch.setattr(problems, "Problem", functools.partial(problems.Problem, device="cpu"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARD)
    return card


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n5,136,256\n70,136,256\n")
    flags = ["--shapes", str(tmp_path / "shapes.csv"), "--out", str(tmp_path / "my.rules")]
    return lambda *more: main([*flags, *more])


def test_the_fastest_choice_becomes_the_rule(card, tune, tmp_path):
    assert tune("--samples", str(tmp_path / "samples")) == 0
    file = read_rules(tmp_path / "my.rules")
    assert (file.card, file.sms) == (CARD.name, 132) and octile.__version__ in file.library
    found = [(rule.shape.m, rule.choice.kernel, rule.choice.schedule) for rule in file.rules]
    assert found == [(5, card.winner, "stream_k"), (70, card.winner, "stream_k")]
    tried = {rule.choice.kernel for rule in read_rules(tmp_path / "samples").rules}
    assert {kernel.family for kernel in octile.kernels() if kernel.name in tried} == {
        "tuned",
        "gemv",
        "collective",
    }


def test_an_mxfp8_shape_gets_a_rule_that_the_library_follows(card, tune, tmp_path):
    format = "mxfp8"
    rows = FOLDED_FROM_ROWS - 1, FOLDED_FROM_ROWS
    lines = ["m,n,k,granularity", *(f"{m},136,256,{format}" for m in rows)]
    (tmp_path / "shapes.csv").write_text("\n".join(lines))
    assert tune("--within", "1.1", "--samples", str(tmp_path / "samples")) == 0
    for rule in read_rules(tmp_path / "samples").rules:
        assert rule.choice.kernel.endswith(format) == (rule.shape.m < FOLDED_FROM_ROWS)
    octile.load_rules(tmp_path / "my.rules")
    try:
        plans = [octile.explain(m, 136, 256, b_format=format) for m in rows]
    finally:
        octile.load_rules(None)
    assert all("my.rules" in plan.rule for plan in plans)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_an_mx_layer_passes_its_check_and_plans_its_own_instances(format, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    problem = layer_problem.LayerProblem(ExpertLayer(33, 4, 2, 160, 96, format=format), "cpu")
    assert problem.error(problem.call()) < 1e-2 and 0.05 < problem.call()(0).std() < 20
    assert problem.plan().kernel.endswith(format) and problem.plan().down_kernel.endswith(format)


def test_a_wrong_result_never_wins(card, tune, tmp_path, capsys):
    card.broken = [card.winner]
    assert tune() == 1
    assert "gave a wrong result" in capsys.readouterr().err
    assert card.winner not in (tmp_path / "my.rules").read_text()


def test_an_interrupted_run_continues(card, tune, tmp_path):
    card.stop_at = 70
    assert tune() == 1
    assert [rule.shape.m for rule in read_rules(tmp_path / "my.rules").rules] == [5]
    card.stop_at, card.shapes = None, set()
    assert tune() == 0
    assert card.shapes == {70} and len(read_rules(tmp_path / "my.rules").rules) == 2


def test_a_continued_file_keeps_its_comments_and_its_mode(card, tune, tmp_path):
    path = tmp_path / "my.rules"
    rule = f"gemm dense 1 5 136 256 1x128 {card.winner} data_parallel 1 heuristic 0 3.125"
    text = f"# Gr\xf6\xdfen\noctile-rules 1\ncard {CARD.name}\nsms 132\n{rule} # mine\n#{rule}\n"
    path.write_text(text, "cp1252")
    path.chmod(0o600)
    assert tune() == 0
    assert path.read_text("cp1252").startswith(text.replace("rules 1", "rules 2"))
    assert path.stat().st_mode & 0o777 == 0o600
    assert [rule.shape.m for rule in read_rules(path).rules] == [5, 70]


def rule_line(m, kernel, comment=""):
    return f"gemm dense 1 {m} 136 256 1x128 {kernel} data_parallel 1 heuristic 0 3.125{comment}"


HEAD = ["octile-rules 2", f"card {CARD.name}", "sms 132"]
OTHER = "tuned_64x64_block_e4m3_c1x1_r2"


@pytest.mark.parametrize("flags", [(), ("--retune",)])
def test_a_rule_for_an_instance_that_the_library_lacks_stays_first(card, tune, tmp_path, flags):
    path, mine = tmp_path / "my.rules", rule_line(5, "tuned_128x176_block_e4m3_c1x1_r1", " # x")
    path.write_bytes("\r\n".join([*HEAD, mine]).encode())
    assert tune("--within", "1.01", *flags) == 0
    lines = path.read_bytes().decode().split("\r\n")
    assert lines[:4] == [*HEAD, mine] and [line.split()[3] for line in lines[4:-1]] == ["5", "70"]


def test_edits_during_a_run_are_kept(card, tune, tmp_path, monkeypatch):
    path, gemm = tmp_path / "my.rules", octile.gemm
    edits = ["# a note", rule_line(9, OTHER), "gemm dense 1 half writt"]

    def editing(a, b, **others):
        if len(others["out"]) == 70 and edits[0] not in (text := path.read_text()):
            path.write_text(text + "\n".join(edits))
        return gemm(a, b, **others)

    monkeypatch.setattr(octile, "gemm", editing)
    assert tune("--within", "1.01") == 0
    *_, first, a, b, c, second = path.read_text().splitlines()
    assert [a, b, c] == edits and (first.split()[3], second.split()[3]) == ("5", "70")


def test_retuning_replaces_rules_in_place_and_keeps_their_comments(card, tune, tmp_path):
    path = tmp_path / "my.rules"
    path.write_text("\n".join([*HEAD, rule_line(5, OTHER, " # why"), rule_line(9, OTHER), ""]))
    assert tune("--retune") == 0
    assert path.read_text().splitlines()[4:6] == ["# why", rule_line(9, OTHER)]
    found = [(rule.shape.m, rule.choice.kernel) for rule in read_rules(path).rules]
    assert found == [(5, card.winner), (9, OTHER), (70, card.winner)]


def test_a_shapes_file_may_ask_for_its_own_groups_back_to_back(card, tune, tmp_path, monkeypatch):
    ends, grouped_gemm = set(), octile.grouped_gemm

    def timed(a, b, groups, *, out, expected_m, options):
        ends.add(tuple(groups.ends.tolist()))
        card.gpu.spend(500)
        return grouped_gemm(a, b, groups, out=out)

    monkeypatch.setattr(octile, "grouped_gemm", timed)
    monkeypatch.delattr(timing_in_model.Feed, "write")
    header = "m,n,k,groups,tune_group_sizes,tune_timing"
    (tmp_path / "shapes.csv").write_text(f"{header}\n8,64,128,3,9 2 13,Back to back\n")
    assert tune("--within", "1.01") == 0 and ends == {(9, 11, 24)}


@pytest.mark.parametrize(
    ("in_model", "back_to_back", "wins"), [(96.0, 106, False), (96.5, 104, True), (94, 106, True)]
)
def test_a_small_gain_does_not_pay_for_a_loss_back_to_back(in_model, back_to_back, wins):
    times = scores(
        {"own": 100, "rival": in_model + 0.2}, {"own": 100, "rival": back_to_back}, "own"
    )
    assert (fastest(times, "own") == "rival") == wins


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my notes\n", "my.rules:1"),
        ("octile-rules 4\n", "update Octile"),
        ("octile-rules 1\ncard Other\nsms 132\n", "was measured on Other"),
    ],
)
def test_a_file_that_cannot_be_continued_is_left_alone(card, tune, tmp_path, capsys, text, message):
    (tmp_path / "my.rules").write_text(text)
    assert tune() == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "my.rules").read_text() == text and not card.shapes


def test_two_tuners_do_not_share_a_file(card, tune, tmp_path, capsys):
    with FileLock(tmp_path / "my.rules.lock"):
        assert tune() == 1
    assert "another tuner" in capsys.readouterr().err


def test_without_a_gpu_it_says_so(tune, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert tune() == 1
    assert "needs a Hopper GPU" in capsys.readouterr().err


@pytest.fixture
def built(monkeypatch):
    """Stands for the build of `--search`: the names in this set count as beyond the menu."""
    names, path = set(), Path(load()._name)
    monkeypatch.setenv("OCTILE_LIBRARY", str(path))
    monkeypatch.setattr(search, "build_candidates", lambda *arguments: (path, names))
    return names


def test_a_search_keeps_the_menus_best_behind_a_new_winner(card, tune, built, tmp_path, capsys):
    built.add(card.winner)
    flags = ("--search", "--build-dir", str(tmp_path / "build"))
    assert tune(*flags) == 0
    printed = capsys.readouterr().out
    gains = [float(gain) for gain in re.findall(r"(\S+)x the menu's best", printed)]
    assert gains == pytest.approx([900 / 500] * 2, rel=0.05) and "pass --rules" in printed
    rules = read_rules(tmp_path / "my.rules").rules
    assert [rule.choice.kernel == card.winner for rule in rules] == [True, False] * 2
    card.shapes = set()
    assert tune(*flags) == 0 and not card.shapes


def test_a_search_keeps_the_rules_that_it_outranks(card, tune, built, tmp_path):
    built.add(card.winner)
    path = tmp_path / "my.rules"
    path.write_text("\n".join([*HEAD, rule_line(5, OTHER), ""]))
    assert tune("--search", "--build-dir", str(tmp_path / "build")) == 0
    lines = path.read_text().splitlines()
    assert card.winner in lines[3] and lines[5] == rule_line(5, OTHER)


def test_a_search_that_gains_nothing_keeps_to_the_menu(card, tune, built, tmp_path, capsys):
    built.update(each.name for each in gemm_instances() if "swapped" in each.name)
    assert tune("--search", "--build-dir", str(tmp_path / "build"), "--within", "9") == 0
    assert "pass --rules" not in capsys.readouterr().out
    assert [r.choice.kernel for r in read_rules(tmp_path / "my.rules").rules] == [card.winner] * 2


def test_a_search_refuses_a_library_without_its_instances(card, tune, built, tmp_path, capsys):
    built.add("tuned_128x176_block_e4m3_c1x1_r1")
    assert tune("--search", "--build-dir", str(tmp_path / "build")) == 1
    assert "has loaded another" in capsys.readouterr().err and not card.shapes


@pytest.mark.parametrize(
    ("shape", "schedules"),
    [
        (Shape(256, 1024, 4096), {"data_parallel", "split_k", "stream_k"}),
        (Shape(5, 256, 512, layout="offsets", groups=3), {"data_parallel", "split_k"}),
    ],
)
def test_a_gemm_tries_its_schedules_and_no_layers_instance(card, shape, schedules):
    choices = dict(legal_choices(problems.Problem(shape)))
    assert {choice.schedule for choice in choices} == schedules
    assert not [each for each in choices if each.kernel.endswith(("_gated", "_gather"))]


FIRST, SECOND = "tuned_64x64_block_e4m3_c1x1_r2", "tuned_16x64_swapped_e4m3_c1x1_r3"
LAYER = ExpertLayer(tokens=24, experts=4, top_k=3, hidden=256, inner=256)


@pytest.fixture
def layers(card, monkeypatch, tmp_path):
    """Each part of `card.plan` that a call's options share saves time. `broken` writes nothing."""
    card.plan, card.tried, results = LayerChoice(FIRST, 2, SECOND, 2), set(), {}

    def timed(x, *operands, out, options):
        choice = LayerChoice(
            options.kernel, options.splits, options.down_kernel, options.down_splits
        )
        card.tried.add(choice)
        ours, best = (dataclasses.astuple(each) for each in (choice, card.plan))
        card.gpu.spend(900 - 200 * (ours[:2] == best[:2]) - 200 * (ours[2:] == best[2:]))
        if (key := (x.shape, operands[1].data.shape, float(x[0, :8].float().sum()))) not in results:
            results[key] = octile.reference.fused_moe(x, *operands)
        return out if set(choice.kernels) & set(card.broken) else out.copy_(results[key])

    def name(*layers):
        rows = [
            f"{each.tokens},{each.experts},{each.top_k},{each.hidden},{each.inner},1x{each.granularity[1]}"
            for each in layers
        ]
        header = "tokens,experts,top_k,hidden,inner,granularity"
        (tmp_path / "shapes.csv").write_text("\n".join([header, *rows]))

    monkeypatch.setattr(octile, "fused_moe", timed)
    monkeypatch.setattr(layer_search, "_ROUND_MS", 5000)
    on_cpu = functools.partial(layer_problem.LayerProblem, device="cpu")
    monkeypatch.setattr(layer_problem, "LayerProblem", on_cpu)
    return name


def test_a_layer_gets_the_best_of_each_gemm_without_trying_every_pair(card, tune, layers, tmp_path):
    path = tmp_path / "my.rules"
    assert tune() == 0
    before = path.read_text()
    layers(LAYER)
    assert tune() == 0
    assert path.read_text().startswith(before)
    rule = read_rules(path).rules[-1]
    assert (rule.shape, rule.choice) == (LAYER, card.plan)
    assert rule.us == pytest.approx(500, rel=0.01) and len(card.tried) < 4 * len(gemm_instances())
    card.tried = set()
    assert tune() == 0 and not card.tried


def test_a_few_tokens_may_run_direct_and_share_weights(card, tune, layers, tmp_path):
    card.plan = LayerChoice("direct_moe", 1, "direct_moe", 1)
    wanted = [
        ExpertLayer(tokens, 2, 3, 128, inner, (1, 1)) for tokens in (1, 2) for inner in (48, 64)
    ]
    layers(*wanted)
    layer_problem.weight_copies.cache_clear()
    assert tune("--within", "1.01") == 0
    found = {rule.shape: rule.choice for rule in read_rules(tmp_path / "my.rules").rules}
    assert found == dict.fromkeys(wanted, card.plan)
    assert layer_problem.weight_copies.cache_info().misses == 2


def test_a_layers_wrong_result_never_wins(card, tune, layers, tmp_path, capsys):
    layers(LAYER)
    card.broken = [FIRST]
    assert tune() == 1 and "gave a wrong result" in capsys.readouterr().err
    (rule,) = read_rules(tmp_path / "my.rules").rules
    assert rule.choice.kernel != FIRST and rule.choice.down_kernel == SECOND


def test_a_layer_keeps_within_the_dispatchers_workspace(card, tune, layers, tmp_path):
    layer = ExpertLayer(tokens=1024, experts=2, top_k=2, hidden=128, inner=256)
    layers(layer)
    assert tune() == 0
    problem = layer_problem.LayerProblem(layer)
    used = [problem.plan(options_of(each)).workspace_bytes for each in card.tried]
    unfused = problem.plan(octile.Options(kernel=FIRST)).workspace_bytes
    assert len(used) > 5 and max(used) <= workspace_allowance(layer) < unfused


def test_a_layer_that_no_plan_fits_is_still_tuned(card, tune, layers, tmp_path):
    layer = ExpertLayer(tokens=1024, experts=2, top_k=2, hidden=128, inner=240)
    card.plan = LayerChoice(FIRST, 1, FIRST, 1)
    layers(layer)
    assert layer_problem.LayerProblem(layer).plan().workspace_bytes > workspace_allowance(layer)
    assert tune() == 0
    assert read_rules(tmp_path / "my.rules").rules[0].choice == card.plan


def test_a_search_keeps_a_layers_menu_plan_behind_the_winner(card, tune, layers, built, tmp_path):
    layers(LAYER)
    built.update([FIRST, SECOND])
    assert tune("--search", "--build-dir", str(tmp_path / "build")) == 0
    winner, follower = read_rules(tmp_path / "my.rules").rules
    assert winner.choice == card.plan and not built & set(follower.choice.kernels)
