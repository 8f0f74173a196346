"""Loading accounts for every tensor in the files, and leaves heads able to train."""

import json

import pytest
import torch
import transformers
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import (
    CAST_ERROR,
    assert_same_model,
    assert_same_tensors,
    edited_config,
    load_plain,
    logits,
    rewrite,
    tensors_in,
    tiny_model,
    write_checkpoints,
    write_modelopt,
)

import octile
from octile.nn import Linear

load = octile.hf.from_pretrained
Q, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts.2.up_proj"


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        ("qwen3_moe", "FP8"),
        *(("llama", a) for a in ("FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")),
    ],
)
def test_modelopts_checkpoints_load_and_are_saved_as_they_came(device, family, algorithm, tmp_path):
    quantized, wide = write_modelopt(tiny_model(family), algorithm, tmp_path)
    model, report = load(quantized, device_map=device, output_loading_info=True)
    assert not any(report.values()) and type(model.get_submodule(Q)) is Linear
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR
    model.save_pretrained(again := tmp_path / "again")
    assert_same_tensors(again, quantized)
    before, after = (
        json.loads((f / "hf_quant_config.json").read_text()) for f in (quantized, again)
    )
    assert after == before
    assert_same_bits(logits(load(again, device_map=device)), logits(model))


@pytest.mark.parametrize(
    "describe",
    [
        lambda stored: {"compression_config": stored},
        lambda stored: {"compression_config": {"quantization_config": stored}},
        lambda _: {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
    ],
)
def test_the_format_is_read_wherever_the_config_has_it(describe, tmp_path):
    quantized, _ = write_checkpoints(tiny_model("llama"), "per_tensor", tmp_path)
    expected = load(quantized)
    with edited_config(quantized) as config:
        config |= describe(config.pop("quantization_config"))
    assert_same_bits(logits(load(quantized)), logits(expected))


def test_the_format_is_read_from_a_text_config(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=2, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    (expected := load(tmp_path)).save_pretrained(tmp_path)
    with edited_config(tmp_path) as config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    assert_same_bits(logits(load(tmp_path)), logits(expected))


@pytest.mark.parametrize("layout", ["block", "mxfp4"])
def test_quantized_tensors_that_no_config_explains_are_refused(layout, tmp_path):
    quantized, _ = write_checkpoints(tiny_model("llama"), layout, tmp_path)
    with edited_config(quantized) as config:
        del config["quantization_config"]
    with pytest.raises(octile.UnsupportedError, match="is quantized, but neither config"):
        load(quantized)


def without(*parts):
    return lambda tensors: [tensors.pop(k) for k in list(tensors) if k.startswith(parts)]


def renamed(old, new):
    return lambda t: t.update({k.replace(old, new): t.pop(k) for k in list(t) if old in k})


def beside(key):
    return lambda tensors: tensors.update({key: torch.full((), 2.0)})


def as_e5m2(tensors):
    tensors[f"{Q}.weight"] = tensors[f"{Q}.weight"].view(torch.float8_e5m2)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("block", without(f"{EXPERT}.weight_scale"), "2.up_proj.weight is FP8, but has no scales"),
        ("mxfp4", without(f"{Q}.weight_scale"), "weight_packed is packed .* has no scales"),
        ("mxfp4", without(f"{EXPERT}.weight_scale"), "weight_packed is packed .* has no scales"),
        ("mxfp4", without(f"{Q}.weight_packed"), "weight_scale, but its weight is missing"),
        ("mxfp4", renamed("q_proj.weight_packed", "q_proj.qweight"), "qweight is packed"),
        ("block", without(EXPERT), "experts.gate_up_proj .* files are whole"),
        ("block", without("model.layers.1.mlp.experts.2."), "experts.* files are whole"),
        ("block", renamed("q_proj", "query"), "nothing for .*q_proj.weight"),
        ("block", beside(f"{Q}.weight_scale_2"), "weight_scale_2 beside a quantized weight"),
        ("per_row", beside(f"{Q}.pre_quant_scale"), "pre_quant_scale beside a quantized weight"),
        ("per_row", beside(f"{EXPERT}.weight_zero_point"), "zero_point beside a quantized weight"),
        ("block", as_e5m2, "none of Octile's formats"),
    ],
)
def test_a_weight_that_is_not_whole_is_never_cast_or_drawn_anew(layout, change, message, tmp_path):
    quantized, _ = write_checkpoints(tiny_model("qwen3_moe"), layout, tmp_path)
    rewrite(quantized, change)
    with pytest.raises(octile.UnsupportedError, match=message):
        load(quantized)


def test_experts_of_which_one_is_unquantized_keep_their_values(tmp_path):
    quantized, wide = write_checkpoints(tiny_model("qwen3_moe"), "block", tmp_path)
    rewrite(quantized, without(f"{EXPERT}.weight_scale"))
    rewrite(
        quantized, lambda t: t.update({f"{EXPERT}.weight": tensors_in(wide)[f"{EXPERT}.weight"]})
    )
    ours, theirs = (m.model.layers[1].mlp.experts for m in (load(quantized), load_plain(wide)))
    assert_same_bits(ours.gate_up_proj.detach(), theirs.gate_up_proj.detach())


def test_pickled_files_are_accounted_for_too(tmp_path):
    quantized, _ = write_checkpoints(tiny_model("llama"), "block", tmp_path)
    expected = load(quantized)
    torch.save(
        {k: t.clone() for k, t in tensors_in(quantized).items()}, quantized / "pytorch_model.bin"
    )
    for path in quantized.glob("*.safetensors*"):
        path.unlink()
    assert_same_model(load(quantized), expected)


@pytest.mark.parametrize(("family", "format"), [("qwen2_moe", "block"), ("gpt_oss", "mxfp4")])
def test_quantizing_on_the_way_in_gives_what_convert_gives(family, format, tmp_path):
    (original := tiny_model(family)).save_pretrained(tmp_path)
    expected = octile.nn.convert(load_plain(tmp_path), format=format)
    assert_same_model(load(tmp_path, format=format), expected)
    assert original.dtype == expected.dtype != load(tmp_path, dtype=torch.float32).dtype


@pytest.mark.parametrize("layout", ["wide", "block"])
def test_a_new_head_can_train(layout, tmp_path):
    write_checkpoints(tiny_model("llama"), "block", tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    model, report = load(
        tmp_path / layout, model_class=kind, num_labels=16, output_loading_info=True
    )
    assert {*report["missing_keys"]} == {"score.weight"} and type(model.score) is torch.nn.Linear
    model(torch.arange(3, 43).view(2, 20), labels=torch.tensor([1, 5])).loss.backward()
    assert model.score.weight.grad.any()
    model.save_pretrained(tmp_path / "classifier")
    assert_same_bits(logits(load(tmp_path / "classifier")), logits(model))


def test_a_trained_head_stays_unquantized_and_can_change_its_size(tmp_path):
    transformers.LlamaForSequenceClassification(tiny_model("llama").config).save_pretrained(
        tmp_path
    )
    assert type(load(tmp_path).score) is torch.nn.Linear
    assert load(tmp_path, num_labels=16, ignore_mismatched_sizes=True).score.weight.requires_grad


@pytest.mark.parametrize("has_embeddings", [True, False])
def test_a_quantized_head_beside_tied_embeddings(has_embeddings, tmp_path):
    quantized, _ = write_checkpoints(tiny_model("qwen2"), "block", tmp_path)
    embeddings = tensors_in(quantized)["model.embed_tokens.weight"].clone()
    head = octile.quantize(embeddings, (128, 128))
    rewrite(
        quantized,
        lambda t: t.update(zip(("lm_head.weight", "lm_head.weight_scale_inv"), head, strict=True)),
    )
    if not has_embeddings:
        rewrite(quantized, without("model.embed_tokens"))
    model = load(quantized)
    model.tie_weights()
    values = octile.dequantize(head)
    assert_same_bits(model.lm_head.weight.detach() + 0, values + 0)
    assert_same_bits(
        model.model.embed_tokens.weight.detach(), embeddings if has_embeddings else values
    )
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(load(tmp_path / "again")), logits(model))
