"""The tools that refit the cost model, against the library and the data that it ships with."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import octile
from benchmarks.cost_model import boosting, fit, sample
from benchmarks.suites.cases import CASES
from octile._native import library
from octile_gen.rules.built_in import MEASURED, default_rules
from octile_gen.rules.files import Choice, Rule, RuleFile, write_rules
from octile_gen.shapes.files import read_shape_file

H100 = "NVIDIA H100 80GB HBM3"


def test_the_named_shapes_are_those_of_the_rules_and_cover_the_benchmarks():
    named = read_shape_file(MEASURED / "named.csv")
    for name in ("h100.rules", "h200.rules"):
        assert sorted(named) == sorted(rule.shape for rule in default_rules()[name].rules)
    assert {case.shape for cases in CASES.values() for case in cases} <= set(named)


def library_estimates(shape):
    """Each modelled instance under each schedule, with the library's estimate as its time."""
    sizes = {"m": shape.m, "n": shape.n, "k": shape.k}
    if shape.layout != "dense":
        sizes["k" if shape.layout == "k_grouped" else "m"] *= shape.groups
    problem = {"granularity": shape.granularity, "batch": shape.groups, "layout": shape.layout}
    schedules = [("data_parallel", 1), ("split_k", 2), ("stream_k", 3)]
    names = [kernel.name for kernel in octile.kernels() if kernel.family in ("tuned", "gemv")]
    for name, (schedule, splits) in itertools.product(names, schedules):
        try:
            plan = octile.explain(
                **sizes, **problem, options=octile.Options(name, schedule, splits)
            )
        except octile.OctileError:
            continue
        yield Rule(shape, Choice(name, schedule, splits), plan.estimated_us)


@pytest.mark.skipif(torch.cuda.is_available(), reason="plans would be for this card, not an H100")
def test_the_fit_predicts_what_the_library_estimates(tmp_path, monkeypatch):
    monkeypatch.setitem(fit.PEAK_BYTES_PER_US, H100, 3.35e6)  # as the library plans without a GPU
    shapes = list(itertools.islice(sample.shapes(seed=1), 80))
    rules = [rule for shape in shapes for rule in library_estimates(shape)]
    assert {rule.shape.layout for rule in rules} == {"dense", "offsets", "k_grouped"}
    assert {rule.choice.schedule for rule in rules} == {"data_parallel", "split_k", "stream_k"}
    assert any(rule.choice.kernel.startswith("gemv") for rule in rules)
    write_rules(path := tmp_path / "h100.samples", RuleFile(H100, 132, "0", tuple(rules)))

    samples = fit.read_samples([path], library.find_prebuilt().path.parent)
    weights, trees = fit.read_model()
    estimates = [rule.us for rule in rules]
    np.testing.assert_allclose(samples.corrected(weights, trees), estimates, rtol=1e-5)
    assert not np.allclose(samples.estimates(weights), estimates, rtol=0.05)


def made_up_samples(factor):
    """Eight choices for each of 100 shapes, which take `factor(features)` times their terms."""
    draw = np.random.default_rng(0)
    terms, features = draw.uniform(1, 1.3, (800, 3)), draw.uniform(0, 1, (800, 4))
    kernels = np.tile(["a", "b"], 400)
    us = np.where(kernels == "a", terms @ [2, 0, 1], terms @ [1, 0, 2]) * factor(features)
    return fit.Samples(np.arange(800) // 8, kernels, us, terms, features)


def test_each_instance_gets_its_own_weights_and_none_is_negative():
    weights = fit.fit(made_up_samples(lambda features: 1))
    np.testing.assert_allclose([weights["a"], weights["b"]], [[2, 0, 1], [1, 0, 2]], atol=0.02)
    assert min(each.min() for each in weights.values()) >= 0


def test_mx_samples_alone_change_only_their_own_instances():
    samples, (weights, trees) = made_up_samples(lambda features: 1), fit.read_model()
    samples = dataclasses.replace(samples, kernels=np.char.add(samples.kernels, "_mxfp4"))
    fitted = fit.fit(samples)
    np.testing.assert_allclose(fitted["a_mxfp4"], [2, 0, 1], atol=0.02)
    assert all((fitted[name] == weights[name]).all() for name in weights)
    assert fit.fit_trees(samples, fitted) == trees


def test_the_trees_learn_what_the_terms_miss_and_survive_their_file(tmp_path):
    samples = made_up_samples(lambda features: np.where(features[:, 2] > 0.5, 1.5, 1))
    weights = fit.fit(samples)
    trees = fit.fit_trees(samples, weights)
    assert {tuple(map(len, tree)) for tree in trees} == {(63, 63, 64)}
    assert max(fit.losses(samples, weights, [])) > 1.3
    assert max(fit.losses(samples, weights, trees)) < 1.05
    fit.write_model(weights, trees, tmp_path / "weights.json")
    read = fit.read_model(tmp_path / "weights.json")
    assert (samples.corrected(*read) == samples.corrected(weights, trees)).all()


def test_the_trees_ignore_an_error_that_a_whole_shape_shares():
    shapes = np.arange(400) // 20
    rows = shapes[:, None].astype(float)
    trees = boosting.fit(rows, np.sin(shapes), np.ones(400), shapes, count=20)
    assert len(trees) == 20 and not boosting.predict(trees, rows).any()
