"""Rules that are loaded at run time, and the library's reader of their files."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.emulated_library import emulate
from support.gemm_cases import Case
from support.gemm_instances import gemm_instances, granularities
from support.gpu import why_no_gpu

import octile
from octile_gen.rules.files import LayerChoice, Rule, read_rules
from octile_gen.shapes import ExpertLayer

SHAPE = (24, 400, 4112)  # one that no built-in rule covers


@pytest.fixture
def kernel():
    """An instance that can run SHAPE, but that the dispatcher does not choose."""
    return next(
        each.name
        for each in gemm_instances()
        if (each.family, each.manifest["a_dtype"]) == ("tuned", "e4m3")
        and (1, 128) in granularities(each)
        and each.name != octile.explain(*SHAPE).kernel
    )


@pytest.fixture
def rules(kernel, tmp_path):
    card, sms = "NVIDIA H100 80GB HBM3", 132
    if not why_no_gpu():
        properties = torch.cuda.get_device_properties()
        card, sms = properties.name, properties.multi_processor_count
    rule = f"gemm dense 1 24 400 4112 1x128 {kernel} stream_k 4 heuristic 0 5.5"
    path = tmp_path / "my rules é.txt"
    path.write_text(f"octile-rules 1\ncard {card}\nsms {sms}\n{rule}\n")
    yield path
    octile.load_rules(None)


def test_rules_apply_until_they_are_dropped(rules, kernel):
    before = octile.explain(*SHAPE)
    octile.load_rules(rules)
    plan = octile.explain(*SHAPE)
    assert (plan.kernel, plan.schedule) == (kernel, "stream_k")
    octile.load_rules(None)
    assert octile.explain(*SHAPE) == before


@pytest.mark.parametrize("block_rows", [1, 128])
def test_a_layers_rule_as_the_tuner_writes_it_steers_the_plan(rules, kernel, block_rows):
    def plan(tokens):
        return octile.explain_moe(tokens, 12, 1024, 512, 3, block_rows=(block_rows, block_rows))

    choice = LayerChoice(
        "tuned_16x64_swapped_e4m3_c1x1_r2", 3, "tuned_8x64_swapped_e4m3_c1x1_r3", 2
    )
    rule, file = (
        Rule(ExpertLayer(40, 12, 3, 1024, 512, (1, block_rows)), choice, 9),
        read_rules(rules),
    )
    rules.write_text(str(dataclasses.replace(file, rules=(*file.rules, rule))))
    octile.load_rules(rules)
    found = plan(40)
    assert LayerChoice(found.kernel, found.splits, found.down_kernel, found.down_splits) == choice
    assert [rules.name in plan(tokens).rule for tokens in (20, 21, 41)] == [False, True, False]
    assert octile.explain(*SHAPE).kernel == kernel


def test_a_repeated_call_gets_the_workspace_of_the_new_rules(rules, monkeypatch):
    launches = emulate(monkeypatch)
    Case(*SHAPE).check("cpu")
    octile.load_rules(rules)
    Case(*SHAPE).check("cpu")
    assert launches[0].workspace_bytes != launches[1].workspace_bytes
    assert launches[1].workspace_bytes == octile.explain(*SHAPE).workspace_bytes


@pytest.mark.parametrize(("old", "new"), [("card ", "card Other "), ("tuned_", "gone_")])
def test_rules_that_cannot_apply_are_ignored_with_a_warning(rules, old, new):
    before = octile.explain(*SHAPE)
    rules.write_text(rules.read_text().replace(old, new))
    with pytest.warns(RuntimeWarning, match=f"ignoring .*{new.split()[-1]}"):
        octile.load_rules(rules)
    assert octile.explain(*SHAPE) == before


def test_a_bad_path_changes_nothing(rules, kernel):
    octile.load_rules(str(rules))
    for path in (rules.with_name("missing"), rules.parent, "", 3, f"{rules}\0x"):
        with pytest.raises(octile.OctileError):
            octile.load_rules(path)
    assert octile.explain(*SHAPE).kernel == kernel


def test_the_environment_names_a_file(rules, kernel):
    def explain():
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OCTILE_RULES": rules}
        command = [sys.executable, "-c", f"import octile; print(octile.explain{SHAPE})"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert kernel in explain().stdout
    rules.write_text(rules.read_text().replace("card ", "card Other "))
    assert "RuntimeWarning: ignoring" in explain().stderr
    rules.write_text("nonsense")
    assert f"ArgumentError: OCTILE_RULES: {rules}:1" in explain().stderr


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, 30), st.binary(max_size=6) | st.integers(-2, 2**33).map(b"%d".__mod__))
def test_a_damaged_file_is_refused_by_name_or_gives_a_legal_plan(rules, position, word):
    words = rules.read_bytes().replace(b"\n", b" \n ").split(b" ")
    words[position % len(words)] = word
    damaged = rules.with_name("damaged.txt")
    damaged.write_bytes(b" ".join(words))
    try:
        octile.load_rules(damaged)
    except (octile.ArgumentError, octile.UnsupportedError) as refusal:
        assert "damaged.txt" in str(refusal)
    plan = octile.explain(*SHAPE)
    assert plan.kernel in [each.name for each in gemm_instances()]
    assert plan.workspace_bytes < 32_000_000


def test_a_long_file_name_leaves_room_for_the_line(rules):
    octile.load_rules(rules.rename(rules.with_name("long" * 30)))
    assert octile.explain(*SHAPE).rule.endswith("...:4")
