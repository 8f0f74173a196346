"""The tuner on 4-bit weights, with a simulated clock on which casting instances are the fastest."""

import functools
from types import SimpleNamespace

import pytest
import torch
from support.fake_cuda import FakeGpu

import octile
from octile import Options
from octile.tune import layer_problem, linear_problem, timing
from octile.tune.__main__ import main
from octile.tune.rounds import casts_input
from octile_gen.rules.files import read_rules

CARD = SimpleNamespace(name="NVIDIA H100 80GB HBM3", multi_processor_count=132)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Tunes one shape, loads its rules, and returns them."""
    gpu, results = FakeGpu(monkeypatch), {}

    def timed(function):
        def call(*operands, options, out=None):
            names = options.kernel + (options.down_kernel or "")
            gpu.spend(900 - 200 * names.count("e4m3"))
            if (key := float(operands[0][0, 0])) not in results:
                results[key] = function(*operands)
            return results[key].clone() if out is None else out.copy_(results[key])

        return call

    for name in ("quantized_linear", "fused_moe"):
        monkeypatch.setattr(octile, name, timed(getattr(octile, name)))
    for module, name in ((linear_problem, "LinearProblem"), (layer_problem, "LayerProblem")):
        monkeypatch.setattr(module, name, functools.partial(getattr(module, name), device="cpu"))
    monkeypatch.setattr(timing, "COLD_BYTES", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARD)

    def run(text):
        shapes, rules = tmp_path / "shapes.csv", tmp_path / "my.rules"
        shapes.write_text(text)
        assert main(["--shapes", str(shapes), "--out", str(rules)]) == 0
        octile.load_rules(rules)
        return read_rules(rules).rules

    yield run
    octile.load_rules(None)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_a_linear_gets_one_rule_that_casts_and_one_for_calls_that_must_not(tune, format):
    cast, uncast = (rule.choice.kernel for rule in tune(f"m,n,k,granularity\n9,72,128,{format}"))
    assert "e4m3" in cast and "e4m3" not in uncast
    for cast_input, kernel in ((True, cast), (None, uncast), (False, uncast)):
        options = Options(cast_input=cast_input)
        plan = octile.explain(9, 72, 128, a_dtype="float16", b_format=format, options=options)
        assert plan.kernel == kernel and "my.rules" in plan.rule


def test_a_layer_does_too(tune):
    rules = tune("tokens,experts,top_k,hidden,inner,granularity\n3,4,2,128,64,int4")
    for cast_input, rule in zip((True, None), rules, strict=True):
        options = Options(cast_input=cast_input)
        plan = octile.explain_moe(3, 4, 128, 64, 2, weight_format="int4", options=options)
        assert (plan.kernel, plan.down_kernel) == rule.choice.kernels and "my.rules" in plan.rule
        assert casts_input(rule.choice) == bool(cast_input)
