"""Models larger than one card: several devices, offloading, and transformers' parallelism."""

import pytest
import torch
from support.model_ranks import CHECKS
from support.processes import collect_reports
from support.tensors import assert_same_bits
from support.tiny_models import assert_same_tensors, tiny_model, write_checkpoints

import octile
from octile.nn import Experts, Linear

load = octile.hf.from_pretrained
SOURCES = [("qwen3_moe", "wide"), ("qwen2", "block"), ("mixtral", "mxfp8"), ("gpt_oss", "gpt_oss")]


def logits_on(device, model):
    with torch.no_grad():
        return model(torch.arange(3, 43, device=device).view(2, 20)).logits.cpu()


def layers_of(model):
    return {name for name, module in model.named_modules() if type(module) in (Linear, Experts)}


def source_in(folder, family, layout):
    write_checkpoints(tiny_model(family), "block" if layout == "wide" else layout, folder)
    return folder / layout


@pytest.mark.parametrize("other", ["cpu", "disk"])
@pytest.mark.parametrize(("family", "layout"), SOURCES)
def test_a_map_of_two_places_gives_the_same_model(device, family, layout, other, tmp_path):
    source = source_in(tmp_path, family, layout)
    whole = load(source, device_map=device)
    # accelerate takes a torch.device for an accelerator, and then offloads to "cpu".
    first = 0 if device == "cuda" else torch.device("cpu") if other == "cpu" else "cpu"
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, first) | {"model.layers.1": other}
    model = load(source, device_map=places, offload_folder=tmp_path / "offloaded")
    assert layers_of(model) == layers_of(whole) and any(".1." in name for name in layers_of(model))
    assert all(parameter.is_meta for parameter in model.model.layers[1].parameters())
    expected = logits_on(device, whole)
    assert_same_bits(logits_on(device, model), expected)
    whole.save_pretrained(tmp_path / "whole")
    model.save_pretrained(source)
    assert_same_tensors(source, tmp_path / "whole")
    assert_same_bits(logits_on(device, model), expected)


@pytest.mark.parametrize("layout", ["wide", "block"])
def test_an_automatic_map_counts_the_quantized_sizes(device, layout, tmp_path):
    source, place = source_in(tmp_path, "qwen3_moe", layout), 0 if device == "cuda" else "cpu"
    expected = logits_on(device, load(source, device_map=device))
    wide = sum(parameter.nbytes for parameter in tiny_model("qwen3_moe").parameters())
    for share, fits in ((0.9, True), (0.45, False)):
        model = load(source, device_map="auto", max_memory={place: int(share * wide)})
        assert any(parameter.is_meta for parameter in model.parameters()) != fits
        assert_same_bits(logits_on(device, model), expected)


def test_all_of_a_model_can_lie_on_disk(tmp_path):
    source = source_in(tmp_path, "qwen2", "mxfp4")
    model = load(source, device_map={"": "disk"})
    assert_same_bits(logits_on("cpu", model), logits_on("cpu", load(source)))
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", source)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each of two CPU ranks found, and all that they printed. One start serves every check."""
    if torch.__version__ < "2.11":
        pytest.skip("PyTorch 2.8 unfreezes what it shards")
    folder = tmp_path_factory.mktemp("ranks")
    return collect_reports(["support.model_ranks"], "cpu", 2, folder, 300)


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks(reports, check):
    by_rank, output = reports
    for rank, faults in enumerate(by_rank):
        assert check in faults, f"rank {rank} ended early:\n{output}"
        assert not faults[check], f"rank {rank}:\n{faults[check]}"
