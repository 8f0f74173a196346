"""The tools that refit the cost model, against the library and the data that it ships with."""

import argparse
import itertools
import lzma
import random
import time

import numpy as np
import pytest
import torch

import octile
from benchmarks.cost_model import boosting, choices, fit, gemm_model, probe, samples
from benchmarks.cost_model.gemm_model import GemmModel
from benchmarks.cost_model.shapes import random_shapes
from benchmarks.suites.gemms import TABLES
from octile._native import library
from octile.tune import rounds
from octile.tune.problems import format_name, group_sizes, served_options
from octile_gen.catalog.formats import FORMATS
from octile_gen.rules import MEASURED
from octile_gen.rules.built_in import default_rules
from octile_gen.rules.costs import Costs
from octile_gen.rules.files import Choice, Rule, RuleFile
from octile_gen.shapes import Shape
from octile_gen.shapes.files import read_shape_file

H100 = "NVIDIA H100 80GB HBM3"
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="plans are for this card")


def test_the_named_shapes_are_those_of_the_rules_and_cover_the_benchmarks():
    named = {shape: shape for shape in read_shape_file(MEASURED / "named.csv")}
    ruled = {name: {rule.shape for rule in file.rules} for name, file in default_rules().items()}
    four_bit = set(read_shape_file(MEASURED / "named-4-bit.csv"))
    assert ruled["h100.rules"] - four_bit == set(named) and four_bit <= ruled["h200.rules"]
    assert {shape for shape in named if isinstance(shape, Shape)} <= ruled["h200.rules"]
    for case in itertools.chain(*(table.cases for table in TABLES.values())):
        for shape in getattr(case, "shapes", None) or [case.shape]:
            assert group_sizes(named[shape]) == group_sizes(shape)


@pytest.fixture(scope="module")
def compiled():
    return probe.compile_probe(library.find_prebuilt().path.parent)


@pytest.fixture(autouse=True)
def memory_rate_without_a_gpu(monkeypatch):
    monkeypatch.setitem(samples.PEAK_BYTES_PER_US, H100, 3.35e6)


def gemm_estimates(shape):
    """Each modelled instance under each schedule, with the library's estimate as its time."""
    sizes = {"m": shape.m, "n": shape.n, "k": shape.k, "b_format": format_name(shape.format)}
    if shape.layout != "dense":
        sizes["k" if shape.layout == "k_grouped" else "m"] *= shape.groups
    problem = {"granularity": shape.granularity, "batch": shape.groups, "layout": shape.layout}
    schedules = [("data_parallel", 1), ("split_k", 2), ("stream_k", 3)]
    problem |= {"a_dtype": "bfloat16"} if shape.is_uncast else {}
    names = [each.name for each in rounds.kernels_for(shape)]
    for name, (schedule, splits) in itertools.product(names, schedules):
        try:
            options = octile.Options(name, schedule, splits, cast_input=True)
            plan = octile.explain(**sizes, **problem, options=options)
        except octile.OctileError:
            continue
        if plan.estimated_us:
            yield Rule(shape, Choice(name, schedule, splits), plan.estimated_us)


def layer_estimates(layer):
    class Planned:
        def plan(self, options=None):
            sizes = layer.tokens, layer.experts, layer.hidden, layer.inner, layer.top_k
            rows, format = (layer.granularity[1],) * 2, format_name(layer.format)
            options = served_options(options, cast_input=True)
            return octile.explain_moe(
                *sizes, options=options, block_rows=rows, weight_format=format
            )

    (problem := Planned()).shape = layer
    for choice in choices.layer_choices(problem, random.Random(0)):
        yield Rule(layer, choice, problem.plan(rounds.options_of(choice)).estimated_us)


def estimated(kind, format, count):
    estimates = gemm_estimates if kind == "gemm" else layer_estimates
    shapes = itertools.islice(random_shapes(kind, format, 1), count)
    return RuleFile(H100, 132, "0", tuple(rule for shape in shapes for rule in estimates(shape)))


@without_a_gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["gemm", "layer"])
def test_the_fit_predicts_what_the_library_estimates(compiled, kind, format, monkeypatch):
    monkeypatch.setattr(fit, "compile_probe", lambda build: compiled)
    file = estimated(kind, format, 30 if kind == "gemm" else 8)
    models = dict(fit.models([file], None))
    # The direct kernels' part also has the other plans of the layers that those can run.
    shared = {rule.shape for rule in file.rules if rule.choice.kernel == "direct_moe"}
    twice = [r for r in file.rules if r.shape in shared and r.choice.kernel != "direct_moe"]
    assert sum(len(model.times.us) for model in models.values()) == len(file.rules) + len(twice)
    for model in models.values():
        np.testing.assert_allclose(model.estimates(Costs.read()), model.times.us, rtol=1e-5)


@without_a_gpu
@pytest.mark.parametrize(
    ("kind", "format", "constant"),
    [("layer", "mxfp8", "block_us_per_row"), ("gemm", "int4", "mixed_products_per_us")],
)
def test_the_command_mends_a_wrong_constant_and_leaves_the_other_parts(
    compiled, tmp_path, monkeypatch, kind, format, constant
):
    monkeypatch.setattr(fit, "compile_probe", lambda build: compiled)
    text = str(estimated(kind, format, 40))
    (tmp_path / "h100.samples.xz").write_bytes(lzma.compress(text.encode()))
    right, wrong = Costs.read(), Costs.read()
    wrong.layers[format][constant] *= 8
    wrong.write(tmp_path)
    fit.add_arguments(parser := argparse.ArgumentParser())
    assert fit.run(parser.parse_args([f"--data={tmp_path}", f"--out={tmp_path}"])) == 0
    found = Costs.read(tmp_path)
    assert found.layers[format][constant] == pytest.approx(right.layers[format][constant], rel=0.3)
    found.layers[format] = right.layers[format]
    assert found == right


def test_the_shipped_constants_choose_well_on_the_kept_samples(compiled, monkeypatch):
    monkeypatch.setattr(fit, "compile_probe", lambda build: compiled)
    files = [samples.read_samples(path) for path in fit.DATA.glob("*.samples.xz")]
    regrets = {
        name: model.times.regrets(model.estimates(Costs.read())).mean()
        for name, model in fit.models(files, None)
    }
    assert len(regrets) >= 6 and max(regrets.values()) < 1.045, regrets


def test_only_a_clear_gain_replaces_the_prior():
    old = np.tile([1.0, 1.1], 50)
    assert fit.is_clearly_better(np.ones(100), old)
    assert not fit.is_clearly_better(old[::-1] - 0.02, old)
    assert not fit.is_clearly_better(old - 0.005, old)
    assert not fit.is_clearly_better(np.append(np.ones(99), 1.3), old)


def test_the_shipped_constants_are_written_as_the_fit_writes_them(tmp_path):
    Costs.read().write(tmp_path)
    assert all(
        path.read_text() == (MEASURED / path.name).read_text() for path in tmp_path.iterdir()
    )


def test_samples_that_unpack_to_too_much_are_refused_quickly(tmp_path):
    (path := tmp_path / "big.xz").write_bytes(lzma.compress(b"\n" * 2**20, preset=0) * 4000)
    start = time.process_time()
    with pytest.raises(ValueError, match="over 16 MB, the limit"):
        samples.read_samples(path)
    assert time.process_time() - start < 1


A, B = "tuned_64x64_block_e4m3_c1x1_r1", "tuned_64x64_block_e4m3_c1x1_r2"
PRIOR = Costs({A: [1, 1, 1], B: [1, 1, 1]}, [], {})


def made_up(factor):
    """Eight choices for each of 200 shapes, which take `factor(features)` times their terms."""
    draw = np.random.default_rng(0)
    terms, features = draw.uniform(1, 1.3, (1600, 3)), draw.uniform(0, 1, (1600, 4))
    kernels = np.tile([A, B], 800)
    us = np.where(kernels == A, terms @ [2, 0, 1], terms @ [1, 0, 2]) * factor(features)
    return GemmModel(samples.Times(np.arange(1600) // 8, us), kernels, terms, features)


def test_each_instance_gets_its_own_weights_and_none_is_negative(monkeypatch):
    monkeypatch.setattr(gemm_model, "_MEASURED_PULL", 0.1)
    weights = made_up(lambda features: 1).fit(PRIOR, np.ones(1600, bool)).weights
    np.testing.assert_allclose([weights[A], weights[B]], [[2, 0, 1], [1, 0, 2]], atol=0.02)
    assert min(map(min, weights.values())) >= 0


def test_with_enough_shapes_the_trees_learn_what_the_terms_miss(monkeypatch):
    model = made_up(lambda features: np.where(features[:, 2] > 0.5, 1.5, 1))
    few = model.fit(PRIOR, np.ones(1600, bool))
    assert few.trees == [] and model.times.regrets(model.estimates(few)).max() > 1.3
    monkeypatch.setattr(gemm_model, "_FEWEST_SHAPES_FOR_TREES", 200)
    many = model.fit(PRIOR, np.ones(1600, bool))
    assert {tuple(map(len, tree)) for tree in many.trees} == {(63, 63, 64)}
    assert model.times.regrets(model.estimates(many)).max() < 1.1


def test_the_trees_ignore_an_error_that_a_whole_shape_shares():
    shapes = np.arange(400) // 20
    rows = shapes[:, None].astype(float)
    trees = boosting.fit(rows, np.sin(shapes), np.ones(400), shapes, count=20)
    assert len(trees) == 20 and not boosting.predict(trees, rows).any()
