"""The `four-bit` suite on the CPU, with a simulated clock and stand-ins for the peers."""

import re

import pytest
import torch

import octile
from benchmarks.contenders import humming, pytorch, vllm_experts, vllm_four_bit
from benchmarks.report import tables
from benchmarks.suites import layers
from benchmarks.workloads.layers import FOUR_BIT_FORMATS, Experts, ExpertsCase, LinearCase, Model

GPT_OSS = Model(4, 160, 96, 2, gpt_oss=True)
HUMMING_US = {"bfloat16": 300, "per-128": 200, "per-token": 150}
CALLS = {name: getattr(octile, name) for name in ("quantized_linear", "fused_moe")}


@pytest.fixture
def run(gpu, in_process, measured, monkeypatch):
    """Octile takes 100 us, or 50 with `cast_input=True`. It casts 4,096 rows on MXFP4 anyway."""

    def peer(us):
        return lambda layer: lambda _: gpu.spend(us) or layer.expected.clone()

    def timed(call):
        def ours(x, weight, *arguments, options, **settings):
            gpu.spend(50 if options and options.cast_input else 100)
            if len(x) == 4096 and isinstance(weight, octile.Packed):
                options = octile.Options(cast_input=True)
            return call(x, weight, *arguments, options=options, **settings)

        return ours

    for name, call in CALLS.items():
        monkeypatch.setattr(octile, name, timed(call))
    for name in ("_linear", "_experts"):
        monkeypatch.setattr(humming, name, lambda mode, _, layer: peer(HUMMING_US[mode])(layer))
    for name, us in {"_marlin": 280, "_machete": 250, "_w4a8": 75, "_triton_kernels": 220}.items():
        monkeypatch.setattr(vllm_four_bit, name, peer(us))
    monkeypatch.setattr(pytorch, "_bfloat16", peer(400))
    monkeypatch.setattr(Experts, "plan", lambda layer, ours: {})

    def rows_of(*cases, **settings):
        monkeypatch.setattr(layers.TABLES["four-bit"], "cases", cases)
        return measured("four-bit", **settings)

    return rows_of


def summary(rows, label):
    """The cells of the summary's line, rounded to one decimal."""
    (line,) = (line for line in tables.render("four-bit", rows).splitlines() if label in line)
    return [
        [round(float(x), 1) for x in re.findall(r"([\d.]+)x", c)] for c in line.split("|")[2:-1]
    ]


def test_an_uncast_call_meets_the_uncast_peers_and_a_cast_one_all(run):
    rows = run(
        *(LinearCase("mxfp4", tokens, 16, 128) for tokens in (1, 4096)),
        *(LinearCase("int4", 4096, 16, 256, group=group) for group in (32, 128)),
    )
    assert [row["failures"] for row in rows] == [{}] * 4
    assert ["Octile" in row["cast_by"] for row in rows] == [False, True, False, False]
    assert summary(rows, "up to 16 rows") == [[2.8, 2.8], []]
    assert summary(rows, "4,096 rows or tokens") == [[1.5, 1.5], [2.6, 2.5]]
    assert summary(rows, "uncast peers") == [[5.6, 5.6], [5.3, 5.0]]
    assert summary(rows, "all peers") == [[3.0, 3.0], [2.1, 1.5]]


def test_gpt_oss_passes_its_check_in_each_format(run):
    rows = run(*(ExpertsCase(GPT_OSS, 1, format=format) for format in FOUR_BIT_FORMATS))
    assert [row["failures"] for row in rows] == [{}] * 3
    assert summary(rows, "Experts, 1 token") == [[2.2, 2.2], [3.0, 3.0], [3.0, 3.0]]


def test_a_call_that_must_be_uncast_is_held_to_that_accuracy(run, monkeypatch):
    monkeypatch.setattr(vllm_four_bit, "_marlin", lambda layer: lambda _: layer.expected * 1.03)
    linear = octile.quantized_linear
    monkeypatch.setattr(octile, "quantized_linear", lambda *a, **k: linear(*a, **k) * 1.03)
    (row,) = run(LinearCase("nvfp4", 1, 16, 128), succeeds=False)
    assert set(row["failures"]) == {"Octile", "vLLM, Marlin"} and "Octile, cast_input" in row["us"]


@pytest.mark.parametrize("format", FOUR_BIT_FORMATS)
def test_vllm_gets_the_gate_and_up_of_gpt_oss_interleaved(format, gpu):
    layer = Experts(ExpertsCase(GPT_OSS, 1, format=format), "cpu")
    weight, bias = vllm_experts.as_loaded(layer)["w13"]
    ours = layer.weights.gate_up.values(), layer.weights.biases["gate_up_bias"]
    for loaded, halves in zip((weight.values(), bias), ours, strict=True):
        assert torch.equal(torch.cat([loaded[:, ::2], loaded[:, 1::2]], 1), halves)
