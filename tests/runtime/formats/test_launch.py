"""What the runtime tells the library of each format, checked without a GPU."""

import subprocess
import sys

import pytest
import torch
from support.emulated_library import emulate
from support.format_instances import mx_cases, mx_layer_case, per_row_cases
from support.formats import FORMAT_BLOCKS
from support.gemm_cases import Case, GemmTensors, check_all
from support.gemm_fuzz import random_format_case
from support.gemm_instances import gemm_instances, mx_instances
from support.moe_cases import MoeCase, MoeTensors
from support.moe_instances import random_moe_case, with_random_formats
from support.tensors import assert_same_bits

import octile
from octile import deep_gemm
from octile.ops.gemm import launch


@pytest.fixture
def launches(monkeypatch):
    return emulate(monkeypatch)


def test_structs_describe_random_problems(launches):
    cases = [random_format_case(seed) for seed in range(40)]
    check_all([case.but(m=case.m % 200, n=case.n % 300) for case in cases], "cpu")
    assert len(launches) == 40


def test_structs_describe_random_layers(launches):
    for seed in range(20):
        case = with_random_formats(random_moe_case(seed))
        case = case.but(tokens=case.tokens % 20, experts=min(case.experts, 3), hidden=160)
        layer = MoeTensors(case, "cpu")
        assert_same_bits(layer.run().double(), layer.step_by_step(), case)


@pytest.mark.parametrize("name", FORMAT_BLOCKS)
def test_a_repeated_call_skips_its_checks(launches, monkeypatch, name):
    case = Case(5, 40, 288, formats=("per_tensor", name), packed=True)
    case.check("cpu")
    monkeypatch.delattr(launch, "check_call")
    case.but(seed=1).check("cpu")
    assert len(launches) == 2


@pytest.mark.parametrize("name", ["per_row", "per_tensor", "mxfp8"])
def test_leading_dimensions_that_do_not_merge(launches, name):
    problem = GemmTensors(Case(24, 16, 288, formats=(name, "mxfp4")), "cpu")
    data, scale = (
        t.unflatten(0, (2, 3, 4)).transpose(0, 1) if len(t) > 1 else t for t in problem.a
    )
    for each in [scale, torch.rand(3, 2)] if name == "per_tensor" else [scale]:
        a = data, each
        assert_same_bits(octile.gemm(a, problem.b), octile.reference.gemm(a, problem.b))


@pytest.mark.parametrize("rows", [1, 40, 1025])
@pytest.mark.parametrize("name", ["per_row", "per_tensor", "mxfp8", "mxfp4"])
def test_explain_gives_the_plan_of_the_call(launches, name, rows):
    a_format = name.replace("fp4", "fp8")
    layouts = ("row_major", "row_major")
    GemmTensors(Case(rows, 256, 512, formats=(a_format, name), scales=layouts), "cpu").run()
    plan = octile.explain(rows, 256, 512, a_format=a_format, b_format=name)
    assert plan == octile.dispatch.ask_plan(launches[0])
    assert plan.kernel.endswith(name) == (name.startswith("mx") and rows <= 1024)


def test_formats_are_named_from_a_shell():
    command = [sys.executable, "-m", "octile", "explain", "16", "2880", "2880", "--b-format=mxfp4"]
    for layer in ([], ["--experts=32", "--top-k=4"]):
        assert "_mxfp4" in subprocess.check_output([*command, *layer], text=True)
    with pytest.raises(octile.ArgumentError, match="a_format is 'mxfp4'"):
        octile.explain(1, 1, 32, a_format="mxfp4")
    with pytest.raises(octile.ArgumentError, match="weight_format is 'int3'"):
        octile.explain_moe(1, 1, 32, 32, 1, weight_format=("mxfp4", "int3"))


def test_the_library_accepts_the_forced_cases():
    """On CPU tensors it plans them, and the reference runs."""
    kernel = mx_instances()[0]
    check_all([*mx_cases(kernel), mx_layer_case(kernel)], "cpu")
    kernel = next(each for each in gemm_instances() if each.manifest.get("form") == "block")
    check_all(per_row_cases(kernel), "cpu")


def test_an_instance_of_another_format_is_refused():
    for name in (None, "mxfp8"):
        kernel = gemm_instances(("mxfp4",))[0].name
        with pytest.raises(octile.UnsupportedError, match=kernel):
            Case(5, 40, 288, formats=(None, name)).using(kernel=kernel).check("cpu")


def test_mx_weights_need_sizes_that_are_multiples_of_32():
    with pytest.raises(octile.ArgumentError, match=r"I = 48, .* multiple of 32"):
        MoeCase(3, 2, 64, 48, 1, formats=("mxfp4", None)).check("cpu")


@pytest.mark.parametrize("name", FORMAT_BLOCKS)
def test_deep_gemms_calls_take_only_its_own_formats(name):
    problem = GemmTensors(Case(5, 40, 288, formats=(None, name)), "cpu")
    with pytest.raises(octile.OctileError, match="b's scale"):
        deep_gemm.fp8_gemm_nt(problem.a, problem.b, problem.out)
