"""The rules that are derived from samples of 4-bit shapes."""

import argparse
import dataclasses

import pytest

from benchmarks.cost_model import rules
from octile._native import library
from octile_gen.rules.files import Choice, Rule, RuleFile, read_rules
from octile_gen.shapes import Shape

SHAPE = Shape(4096, 7168, 5120, format="int4")
# The cost model prefers the first of each pair.
UNCAST = "mixed_128x256_uncast_r1_int4", "mixed_64x64_uncast_r1_int4"
CAST = "mixed_256x128_e4m3_r1_int4", "mixed_64x128_e4m3_r1_int4"
WIDENED = "tuned_128x128_block_e4m3_c1x1_r1"
CARD = RuleFile("NVIDIA H200", 132, "0")


@pytest.fixture(scope="module")
def compiled():
    return rules.compile_probe(library.find_prebuilt().path.parent)


@pytest.fixture
def derive(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "compile_probe", lambda build: compiled)
    samples, shapes, out = (tmp_path / name for name in ("a.samples", "a.csv", "a.rules"))
    shapes.write_text("m,n,k,granularity\n4096,7168,5120,int4\n")
    rules.add_arguments(parser := argparse.ArgumentParser())

    def kernels(times):
        own = tuple(Rule(SHAPE, Choice(name), us) for name, us in times.items())
        samples.write_text(str(dataclasses.replace(CARD, rules=own)))
        rules.run(parser.parse_args([str(samples), f"--shapes={shapes}", f"--out={out}"]))
        return [rule.choice.kernel for rule in read_rules(out).rules]

    return kernels


def test_only_a_clear_gain_replaces_the_models_choice(derive):
    assert derive({UNCAST[0]: 100, UNCAST[1]: 99}) == [UNCAST[0]]
    assert derive({UNCAST[0]: 100, UNCAST[1]: 95}) == [UNCAST[1]]


def test_a_cast_gets_a_rule_before_the_uncast_one_only_if_it_wins(derive):
    assert derive({UNCAST[0]: 100, CAST[0]: 80, CAST[1]: 90}) == [CAST[0], UNCAST[0]]
    assert derive({UNCAST[0]: 100, CAST[0]: 110}) == [UNCAST[0]]
    assert derive({UNCAST[0]: 100, CAST[0]: 80, WIDENED: 70}) == [UNCAST[0]]


def test_samples_of_other_shapes_are_refused(derive):
    with pytest.raises(ValueError, match="has no samples of"):
        derive({})
