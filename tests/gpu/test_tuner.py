"""The tuner and the cost model's sampler on a real card."""

import os
import sys

import pytest
from support.installed import run

import octile
from benchmarks.cost_model import sample as sample_costs
from octile.tune.__main__ import main
from octile_gen.build.toolchain import find_toolchain
from octile_gen.errors import GeneratorError
from octile_gen.rules.files import read_rules
from octile_gen.shapes import Shape


def test_tuned_rules_steer_dispatch(tmp_path):
    shapes, rules = tmp_path / "shapes.csv", tmp_path / "my.rules"
    shapes.write_text("m,n,k\n24,4000,4112\n")
    assert main(["--shapes", str(shapes), "--out", str(rules), "--within", "1.2"]) == 0
    (rule,) = read_rules(rules).rules
    octile.load_rules(rules)
    try:
        plan = octile.explain(24, 4000, 4112)
    finally:
        octile.load_rules(None)
    assert (plan.kernel, plan.schedule) == (rule.choice.kernel, rule.choice.schedule)
    assert "my.rules" in plan.rule


def test_tuned_rules_steer_a_layer(tmp_path):
    shapes, rules = tmp_path / "layers.csv", tmp_path / "my.rules"
    shapes.write_text("tokens,experts,top_k,hidden,inner\n2,12,3,1024,384\n300,12,3,1024,384\n")
    assert main(["--shapes", str(shapes), "--out", str(rules), "--within", "1.1"]) == 0
    octile.load_rules(rules)
    try:
        plans = [octile.explain_moe(tokens, 12, 1024, 384, 3) for tokens in (2, 300)]
    finally:
        octile.load_rules(None)
    for plan, rule in zip(plans, read_rules(rules).rules, strict=True):
        assert (plan.kernel, plan.down_kernel) == rule.choice.kernels
        assert "my.rules" in plan.rule and 2 < rule.us < 500


def test_mx_weights_are_tuned_on_their_own_instances(tmp_path):
    shapes, rules = tmp_path / "shapes.csv", tmp_path / "my.rules"
    gemms = "m,n,k,granularity\n24,1000,2080,mxfp4\n24,1000,2080,mxfp8\n"
    shapes.write_text(
        f"{gemms}tokens,experts,top_k,hidden,inner,granularity\n9,12,3,1024,384,mxfp4"
    )
    assert main(["--shapes", str(shapes), "--out", str(rules), "--within", "1.1"]) == 0
    found = read_rules(rules).rules
    assert len(found) == 3
    assert all(rule.choice.kernel.endswith((rule.shape.format, "direct_moe")) for rule in found)


def test_the_sampler_gives_each_choice_a_time():
    rules = sample_costs.sample(sample_costs.Trial(Shape(200, 1024, 2048)))
    assert len({rule.choice for rule in rules}) == len(rules) > 30
    assert all(rule.us > 1 for rule in rules)


def test_a_search_times_instances_beyond_the_menu(tmp_path):
    """In a process of its own, since it loads the library that it builds."""
    try:
        find_toolchain()
    except GeneratorError as error:
        pytest.skip(f"cannot build the library: {error}")
    (tmp_path / "shapes.csv").write_text("1408x2112x4096\n")
    flags = "--search --tiles 1 --within 1.5 --shapes shapes.csv --samples all --build-dir build"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    run(sys.executable, "-m", "octile.tune", *flags.split(), cwd=tmp_path, env=environment)
    timed = {rule.choice.kernel for rule in read_rules(tmp_path / "all").rules}
    assert timed - {kernel.name for kernel in octile.kernels()}
