"""The sampler, on a simulated clock."""

import argparse
import dataclasses
import random
from itertools import islice

import pytest
from support.fake_cuda import FakeGpu

import octile
from benchmarks.cost_model import choices, sample
from benchmarks.cost_model import shapes as cost_shapes
from benchmarks.cost_model.shapes import random_shapes
from octile.tune import timing
from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import ExpertLayer, Shape


def test_shapes_cover_each_layout_and_leave_the_held_out_ones(monkeypatch):
    drawn = list(islice(random_shapes("gemm", "fp8", 0), 500))
    assert len(set(drawn)) == 500
    assert {shape.layout for shape in drawn} == {"dense", "offsets", "k_grouped"}
    monkeypatch.setattr(cost_shapes, "held_out", lambda: drawn[:10])
    assert list(islice(random_shapes("gemm", "fp8", 0), 490)) == drawn[10:]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_layers_of_few_and_of_many_tokens(format):
    layers = list(islice(random_shapes("layer", format, 0), 100))
    tokens = sorted(layer.tokens for layer in layers)
    assert {layer.format for layer in layers} == {format} and tokens[0] == 1 and tokens[-1] > 4096


def test_the_likeliest_choices_always_enter_and_hopeless_ones_never():
    estimates = {100 + i: 100.0 + i for i in range(200)} | {"unmodelled": 0}
    times = sorted(choices.promising(estimates, (30, 16), random.Random(0)))
    assert times[:30] == list(range(100, 130))
    assert len(times) == 46 and times[-1] <= 170


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["gemm", "layer"])
def test_each_choice_gets_its_own_time(kind, format, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    monkeypatch.setattr(timing, "COLD_BYTES", 0)

    def timed(*operands, options, **others):
        gpu.spend(len(options.kernel))

    for call in ("gemm", "quantized_linear", "fused_moe"):
        monkeypatch.setattr(octile, call, timed)
    layer = ExpertLayer(2, 8, 2, 256, 128, format=format)
    shape = Shape(8, 256, 512, format=format) if kind == "gemm" else layer
    trial = dataclasses.replace(sample.Trial.named(shape), zero_points=format == "int4")
    rules = sample.sample(trial, device="cpu")
    assert len({rule.choice for rule in rules}) == len(rules) > 5
    assert [round(rule.us) for rule in rules] == [len(rule.choice.kernel) for rule in rules]


def test_earlier_samples_are_not_overwritten(tmp_path):
    (path := tmp_path / "h100.samples").write_text("earlier")
    sample.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(ValueError, match="name a new file"):
        sample.run(parser.parse_args([str(path)]))
    assert path.read_text() == "earlier"
