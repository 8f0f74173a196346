"""The generator's reader and writer of rules files, and the rules that Octile ships."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octile_gen import space
from octile_gen.families.tuned import FALLBACKS
from octile_gen.rules.built_in import COST_WEIGHTS, default_rules, instances_for, rules_source
from octile_gen.rules.files import (
    Choice,
    Rule,
    RuleFile,
    RulesError,
    parse_rules,
    read_rules,
    write_rules,
)
from octile_gen.shapes import Shape

# As the first release wrote it. Every later one must read it the same.
FORMAT_1 = """octile-rules 1
card NVIDIA H200
sms 132
library 0.1.0 0123456789ab
#    layout groups m n k granularity kernel schedule splits raster swizzle us
gemm dense 1 16 576 7168 1x128 tuned_a split_k 8 heuristic 0 4.25
gemm offsets 32 20 4096 4096 1x128 tuned_b data_parallel 1 along_n 8 130.00
"""
RULES = (
    Rule(Shape(16, 576, 7168), Choice("tuned_a", "split_k", 8), 4.25),
    Rule(
        Shape(20, 4096, 4096, layout="offsets", groups=32),
        Choice("tuned_b", raster="along_n", swizzle=8),
        130,
    ),
)
FILE = RuleFile("NVIDIA H200", 132, "0.1.0 0123456789ab", RULES)
NAMES = {instance.name for instance in space.legal()}


def test_format_1_reads_and_writes_back():
    assert parse_rules(FORMAT_1, "x") == FILE and str(FILE) == FORMAT_1


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_an_editor_may_change_the_white_space(end):
    edited = "\ufeff" + FORMAT_1.replace("gemm ", "\n  gemm\t").replace("\n", f" # note{end}")
    assert parse_rules(edited, "x") == FILE


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.text(max_size=6) | st.integers(-2, 2**33).map(str))
def test_a_damaged_file_is_refused_by_name_or_reads_back_the_same(position, word):
    words = FORMAT_1.replace("\n", " \n ").split(" ")
    words[position % len(words)] = word
    try:
        file = parse_rules(" ".join(words), "my.rules")
    except RulesError as refusal:
        assert "my.rules" in str(refusal)
    else:
        assert parse_rules(str(file), "again") == file


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_rules(tmp_path / "my.rules", FILE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RulesError, match="No space left"):
        write_rules(tmp_path / "my.rules", RuleFile("Other", 1, ""))
    assert read_rules(tmp_path / "my.rules") == FILE
    assert [path.name for path in Path(tmp_path).iterdir()] == ["my.rules"]


def test_built_in_rules_stay_on_their_lines(tmp_path):
    text = FORMAT_1.replace("tuned_b", FALLBACKS[0]).replace("gemm offsets", "# a\n\ngemm offsets")
    (tmp_path / "my.rules").write_text(text)
    _, lines, _ = rules_source(space.legal(), tmp_path / "my.rules").context["files"][0]
    assert [rule.choice.kernel for rule in parse_rules("".join(lines), "x").rules] == [FALLBACKS[0]]
    assert lines[8] == text.splitlines(keepends=True)[8]


def test_the_shipped_measurements_are_of_the_default_profile():
    ruled = {rule.choice.kernel for file in default_rules().values() for rule in file.rules}
    weighted = set(json.loads(COST_WEIGHTS.read_text())) - {"unmeasured"}
    assert ruled and weighted and ruled | weighted | set(FALLBACKS) <= NAMES


def test_a_measured_shape_gets_its_winner_and_the_fallbacks():
    files = list(default_rules().values())
    shape = files[0].rules[0].shape
    winners = {rule.choice.kernel for file in files for rule in file.rules if rule.shape == shape}
    kept = {each.name for each in instances_for([shape], space.legal()) if each.family != "cast"}
    assert kept == winners | set(FALLBACKS)
