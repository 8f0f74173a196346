"""The generator's reader and writer of rules files, and the rules that Octile ships."""

import ast
import dataclasses
import os
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import octile
from octile_gen import space
from octile_gen.build.render import render_project
from octile_gen.catalog.families.tuned import FALLBACKS
from octile_gen.cli import main
from octile_gen.rules import files
from octile_gen.rules.built_in import default_rules, instances_for, rules_source
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import (
    Choice,
    LayerChoice,
    Rule,
    RuleFile,
    RulesError,
    read_rules,
)
from octile_gen.rules.writing import add_rules, append_samples, earlier_rules
from octile_gen.shapes import ExpertLayer, Shape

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
LAYER_LINES = """\
#   experts top_k tokens hidden inner granularity kernel splits down_kernel down_splits us
moe 128 8 16 2048 768 1x128 tuned_a 2 tuned_b 3 140.50
moe 128 8 1 2048 768 1x1 direct_moe 1 direct_moe 1 15.00
"""
FORMAT_2 = FORMAT_1.replace("octile-rules 1", "octile-rules 2") + LAYER_LINES
LAYER = ExpertLayer(tokens=16, experts=128, top_k=8, hidden=2048, inner=768)
LAYER_RULES = (
    Rule(LAYER, LayerChoice("tuned_a", 2, "tuned_b", 3), 140.5),
    Rule(
        ExpertLayer(1, 128, 8, 2048, 768, (1, 1)), LayerChoice("direct_moe", 1, "direct_moe", 1), 15
    ),
)


def parse_rules(text, origin):
    return files.parse_rules(text.encode(errors="surrogatepass"), origin)


def kept_gemms(shape, rules=None):
    kept = instances_for([shape], space.legal(), rules)
    return {each.name for each in kept if each.family in ("tuned", "collective")}


def test_both_formats_read_and_the_second_is_written():
    file = dataclasses.replace(FILE, rules=RULES + LAYER_RULES)
    assert parse_rules(FORMAT_1, "x") == FILE and parse_rules(FORMAT_2, "x") == file
    assert parse_rules(str(file), "x") == file and str(FILE).startswith("octile-rules 2\n")


def test_adding_rules_changes_only_the_version_and_the_library(tmp_path):
    text = "\ufeff# mine, of 2026\n" + FORMAT_1.replace("rules 1", "rules 1  # 1 card")
    (path := tmp_path / "my.rules").write_text(text.replace("89ab", "89ab # old"))
    add_rules(path, RuleFile(FILE.card, 132, "new", LAYER_RULES))
    kept = text.replace("rules 1", "rules 2").replace(FILE.library, "new # old")
    assert path.read_text() == kept + LAYER_LINES.partition("\n")[2]


def test_an_edit_just_before_the_file_is_replaced_is_kept(tmp_path, monkeypatch):
    (path := tmp_path / "my.rules").write_text(FORMAT_2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: path.write_text(f"{FORMAT_2}# late\n"))
    add_rules(path, FILE)
    assert "# late\ngemm" in path.read_text()


def test_samples_are_appended_up_to_the_limit(tmp_path):
    (path := tmp_path / "samples").write_text(FORMAT_2 + "# no line end")
    append_samples(path, FILE)
    assert read_rules(path).rules == RULES + LAYER_RULES + RULES
    os.truncate(path, files.MOST_BYTES - 1)
    with pytest.raises(RulesError, match="over 16 MB, the limit"):
        append_samples(path, FILE)


@pytest.mark.parametrize("card", ["H100 #2", "H100\nsms 1", " H100"])
def test_a_card_whose_name_a_file_cannot_hold_is_refused(tmp_path, card):
    with pytest.raises(RulesError, match="can't hold the card's name"):
        earlier_rules(tmp_path / "my.rules", RuleFile(card, 132, ""))


def test_a_cards_name_reads_as_the_library_reads_it():
    assert parse_rules(FORMAT_1.replace("A H200", "A  H200 "), "x").card == "NVIDIA  H200"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "rules 2",
            "rules 1",
            "x:9: an expert layer needs a file that starts with 'octile-rules 2'",
        ),
        ("rules 2", "rules 4", "update Octile"),
        (" tuned_b 3", "", "x:9: a layer's rule has the columns"),
        ("768 1x128", "768 128x128", "x:9: granularity is '128x128'"),
        ("direct_moe 1 15", "tuned_b 1 15", "x:10: an instance for the whole layer must be both"),
    ],
)
def test_a_bad_layer_rule_is_refused(old, new, message):
    with pytest.raises(RulesError, match=message):
        parse_rules(FORMAT_2.replace(old, new), "x")


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_an_editor_may_change_the_white_space(end):
    edited = "\ufeff" + FORMAT_1.replace("gemm ", "\n  gemm\t").replace("\n", f" # note{end}")
    assert parse_rules(edited, "x") == FILE


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 119), st.text(max_size=6) | st.integers(-2, 2**33).map(str))
def test_a_damaged_file_is_refused_by_name_or_reads_back_the_same(position, word):
    words = FORMAT_2.replace("\n", " \n ").split(" ")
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

    add_rules(tmp_path / "my.rules", FILE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RulesError, match="No space left"):
        add_rules(tmp_path / "my.rules", FILE)
    assert read_rules(tmp_path / "my.rules") == FILE
    assert [path.name for path in Path(tmp_path).iterdir()] == ["my.rules"]


def test_built_in_rules_stay_on_their_lines(tmp_path):
    text = FORMAT_1.replace("tuned_b", FALLBACKS[0]).replace("gemm offsets", "# a\n\ngemm offsets")
    (tmp_path / "my.rules").write_text(text)
    _, lines, _ = rules_source(space.legal(), tmp_path / "my.rules").context["files"][0]
    assert [rule.choice.kernel for rule in parse_rules("".join(lines), "x").rules] == [FALLBACKS[0]]
    assert lines[8] == text.splitlines(keepends=True)[8]


def test_the_shipped_measurements_are_of_the_default_profile():
    ruled = {name for file in default_rules().values() for name in file.kernels}
    weighted = set(Costs.read().weights)
    assert ruled and ruled | set(FALLBACKS) <= NAMES
    # An instance that left the menu keeps its weights, for builds that construct it.
    assert weighted and all(map(space.from_name, weighted - NAMES))


def test_a_measured_shape_gets_its_winner_and_the_fallbacks():
    files = list(default_rules().values())
    shape = next(rule.shape for f in files for rule in f.rules if isinstance(rule.shape, Shape))
    winners = {rule.choice.kernel for file in files for rule in file.rules if rule.shape == shape}
    assert kept_gemms(shape) == winners | set(FALLBACKS)


def test_a_layers_rule_is_built_in_with_both_instances_or_not_at_all(tmp_path, capsys):
    names = ["tuned_64x256_block_e4m3_c2x1_r1_gated", "tuned_128x176_block_e4m3_c1x1_r1"]
    path = tmp_path / "my.rules"
    rule = "moe 128 8 16 2048 768 1x128 {} 1 {} 1 9.00\n".format(*names)
    path.write_text(f"octile-rules 2\ncard Mine\nsms 132\n{rule}")
    assert main(["--list", "--rules", str(path)]) == 0
    assert set(names) <= set(capsys.readouterr().out.split())

    def built(names):
        _, lines, _ = rules_source([space.from_name(n) for n in names], path).context["files"][0]
        return parse_rules("".join(lines), "x").kernels

    assert built(names) == names and built(names[:1]) == []
    assert f"ignoring the rules for '{names[1]}'" in capsys.readouterr().err


def test_a_layer_keeps_what_can_run_it(tmp_path):
    kept = {each.name for each in instances_for([LAYER], space.legal())}
    assert {name for name in NAMES if name.startswith("direct") or "_gated" in name} < kept < NAMES
    assert all(kept_gemms(gemm) <= kept for gemm in LAYER.gemms())
    first, second, *_ = sorted(name for name in NAMES - kept if "_block_e4m3" in name)
    path = tmp_path / "my.rules"
    add_rules(path, RuleFile("Mine", 132, "", (Rule(LAYER, LayerChoice(first, 1, second, 1), 9),)))
    assert {first, second} <= kept_gemms(LAYER, path)
    assert {first, second} <= kept_gemms(dataclasses.replace(LAYER, tokens=17), path)


def test_only_a_layers_instance_borrows_weights_from_one():
    stem = "tuned_128x128_block_e4m3_c1x1_r1"
    weights = {"tuned_64x16_block_e4m3_c1x1_r2": [100], f"{stem}_gather": [200]}
    names = [stem, "tuned_128x96_block_e4m3_c1x1_r1_gather"]
    costs = Costs(weights, [], {})
    assert [costs.weights_of(space.from_name(name)) for name in names] == [[102], [204]]


@pytest.mark.parametrize(
    ("name", "kin"),
    [
        ("gemv_8x16_b3_w16", "gemv_8x16_b2_w16"),
        ("gemv_8x32_b1_w4", "gemv_8x16_b1_w4"),
        ("gemv_16x16_b1_w8", "gemv_8x16_b1_w8"),
        ("gemv_24x16_b1_w16_mxfp4", "gemv_16x16_b1_w16_mxfp4"),
    ],
)
def test_a_gemv_instance_borrows_weights_from_the_nearest_of_its_family(name, kin):
    costs = Costs.read()
    borrowed = [1.02 * weight for weight in costs.weights[kin]]
    assert costs.weights_of(space.from_name(name)) == pytest.approx(borrowed, abs=1e-4)


HEAD = b"octile-rules 2\ncard Mine\nsms 132\n"
GEMM_RULE = b"gemm dense 1 1 16 16 1x1 k%d data_parallel 1 heuristic 0 1\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: b"\n" * 15_000_000, "over 400000 lines, the limit"),
        (lambda: b"\r" * 400_000, "over 400000 lines, the limit"),
        (lambda: b"#" * 2**24, "over 16 MB, the limit"),
        (lambda: b"library " + b"a " * 8_000_000, ":4: the line has over 1000 characters"),
        (lambda: b"".join(GEMM_RULE % i for i in range(2001)), "over 2000 instances, the limit"),
        (lambda: "# saved as Unicode".encode("utf-16"), "is binary or UTF-16"),
    ],
)
@pytest.mark.parametrize("read", [read_rules, octile.load_rules])
def test_both_readers_refuse_a_file_past_a_limit_within_a_second(tmp_path, read, body, message):
    (path := tmp_path / "my.rules").write_bytes(HEAD + body())
    start = time.process_time()
    with pytest.raises((RulesError, octile.OctileError), match=message):
        read(path)
    assert time.process_time() - start < 1


def test_a_files_name_and_card_stay_text_in_the_rendered_source(tmp_path):
    text = b'a"); system("x"); //??/ */ \\ \xe9'
    path = tmp_path / os.fsdecode(text.replace(b"/", b"|") + b"\n.rules")
    path.write_bytes(HEAD.replace(b"Mine", text))
    source = render_project([], path).files["src/rules.cpp"].decode("ascii")
    literals = re.findall(r'"(?:[^"\\\n]|\\.)*"', source)
    found = [ast.literal_eval(f"b{each}") for each in literals]
    assert os.fsencode(path.name) in found and b"card " + text + b"\n" in found
    assert "??" not in source and source.count("system") == "".join(literals).count("system")
