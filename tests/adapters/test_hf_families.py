"""Model families that read their layers' weights, join them in the file, or have other towers."""

import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import (
    CAST_ERROR,
    CONFIGS,
    FP8_ERROR,
    assert_same_model,
    assert_same_tensors,
    dequantized_twin,
    load_plain,
    logits,
    tensors_in,
    tiny_model,
    tiny_qwen3_vl_moe,
    write_checkpoints,
)
from transformers import conversion_mapping
from transformers import core_model_loading as loading
from transformers.quantizers.quantizers_utils import should_convert_module

import octile
from octile.nn import Experts, Linear

load = octile.hf.from_pretrained
needs_joined_qkv = pytest.mark.skipif(
    "sarvam_moe" not in transformers.CONFIG_MAPPING, reason="this transformers lacks sarvam_moe"
)


def names_of(model, kinds):
    return {name for name, module in model.named_modules() if type(module) in kinds}


@pytest.mark.parametrize("family", ["falcon_mamba", "jamba"])
def test_a_state_space_model_converts_and_its_saved_config_is_true(family, tmp_path):
    original = tiny_model(family)
    original.save_pretrained(tmp_path / "wide")
    model = load(tmp_path / "wide")
    assert relative_error(logits(model), logits(original)) < FP8_ERROR
    model.save_pretrained(tmp_path / "fp8")
    assert_same_bits(logits(load(tmp_path / "fp8")), logits(model))
    config = json.loads((tmp_path / "fp8/config.json").read_text())["quantization_config"]
    taken = {
        name
        for name in names_of(model, [Linear, Experts, torch.nn.Linear])
        if should_convert_module(name, config["modules_to_not_convert"])
    }
    layers = names_of(model, [Linear, Experts])  # vLLM has no quantized Mamba layers
    assert taken == {n for n in layers if ".mamba." not in n and ".mixer." not in n} < layers


def test_a_quantized_layer_whose_weight_the_model_reads_gives_its_values(tmp_path):
    quantized, wide = write_checkpoints(tiny_model("falcon_mamba"), "block", tmp_path)
    model = load(quantized)
    assert type(model.backbone.layers[0].mixer.dt_proj) is Linear
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR


def test_flash_attention_is_not_told_to_cast_to_fp8():
    from transformers.integrations.flash_attention import get_target_dtype

    attention = octile.nn.convert(tiny_model("llama")).model.layers[0].self_attn
    assert get_target_dtype(torch.zeros(1), attention) == torch.bfloat16


@needs_joined_qkv
@pytest.mark.parametrize("layout", ["block", "per_row", "per_tensor", "mxfp4", "gptq", "nvfp4"])
def test_weights_that_the_file_joins_load_and_are_saved_as_they_came(layout, tmp_path):
    quantized, wide = write_checkpoints(tiny_model("sarvam_moe"), layout, tmp_path)
    model, report = load(quantized, output_loading_info=True)
    assert not any(report.values()) and type(model.model.layers[0].self_attn.k_proj) is Linear
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)


@needs_joined_qkv
@pytest.mark.parametrize(
    ("format", "skip", "dtype"),
    [
        ("per_row", [], torch.float8_e4m3fn),
        ("per_row", ["k_proj"], torch.bfloat16),
        ("block", [], torch.bfloat16),  # transformers would drop their scales
    ],
)
def test_weights_that_the_file_joins_are_saved_whole(format, skip, dtype, tmp_path):
    model = octile.nn.convert(tiny_model("sarvam_moe"), skip, format=format)
    model.save_pretrained(tmp_path)
    joined = tensors_in(tmp_path)["model.layers.0.attention.query_key_value.weight"]
    assert joined.dtype == dtype and len(joined) == 256 + 128 * model.config.num_key_value_heads
    assert_same_bits(logits(load(tmp_path)), logits(model))
    if format == "block":
        assert relative_error(logits(load_plain(tmp_path)), logits(model)) < CAST_ERROR


@pytest.mark.parametrize("how", ["interleaved", "apart"])
def test_stacked_experts_whose_rows_a_conversion_moves(how, tmp_path, monkeypatch):
    """As Inkling's and Step 3.7's files hold them."""
    if how == "apart":
        sources, move = (
            ["experts.gate_proj.weight", "experts.up_proj.weight"],
            loading.Concatenate(1),
        )
    else:
        sources, move = ["experts.gate_up_proj"], loading.Interleave(1)
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda name: (
            [loading.WeightConverter([*sources], "experts.gate_up_proj", [move])]
            if name == "qwen3_moe"
            else []
            if name == "legacy"
            else None
        ),
    )
    quantized, wide = write_checkpoints(tiny_model("qwen3_moe"), "per_row", tmp_path)
    model = load(quantized)
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)


def write_experts_one_by_one(model, folder):
    """As Llama 4's FP8 checkpoints do, for a class that holds them stacked and transposed."""
    model.save_pretrained(folder)
    tensors = tensors_in(folder)
    for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
        stem = key.removesuffix("gate_up_proj")
        stacks = (*tensors.pop(key).chunk(2, -1), tensors.pop(f"{stem}down_proj"))
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            for index, weight in enumerate(stack):
                own = f"{stem}{index}.{name}_proj.weight"
                pair = octile.quantize(weight.T.contiguous(), (1, -1))
                tensors[own], tensors[f"{own}_scale"] = pair.data, pair.scale.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = CONFIGS["per_row"]
    (folder / "config.json").write_text(json.dumps(config))


def test_llama_4s_experts_load_one_by_one(tmp_path):
    write_experts_one_by_one(original := tiny_model("llama4_text"), tmp_path)
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert type(model.model.layers[0].feed_forward.experts[3].up_proj) is Linear
    assert relative_error(logits(model), logits(original)) < FP8_ERROR


@pytest.mark.parametrize("format", ["block", "per_row"])
@pytest.mark.parametrize("family", ["llama4_text", "qwen3_5_moe_text", "qwen3_vl_moe"])
def test_transformers_own_loader_gets_the_values_of_stacked_experts(family, format, tmp_path):
    original = tiny_qwen3_vl_moe() if family == "qwen3_vl_moe" else tiny_model(family)
    original.save_pretrained(tmp_path, save_original_format=False)
    model = load(tmp_path, format=format)
    for folder in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(folder)
        theirs, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert relative_error(logits(theirs), logits(dequantized_twin(model))) < CAST_ERROR
        assert_same_model(again := load(folder), model)
        model = again
    assert_same_tensors(tmp_path / "second", tmp_path / "first")


def test_experts_that_fit_nowhere_are_refused_and_not_left_random(tmp_path):
    write_experts_one_by_one(tiny_model("gpt_oss"), tmp_path)
    with pytest.raises(octile.UnsupportedError, match=r"layers\.0\.mlp\.experts one by one"):
        load(tmp_path)


def test_tied_experts_stay_tied():
    model = tiny_model("mixtral")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    assert not names_of(octile.nn.convert(model), [Experts])


def test_only_the_language_model_of_a_multimodal_checkpoint_is_quantized(tmp_path):
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_model("llama").config)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    converted = names_of(load(tmp_path), [Linear])
    assert len(converted) == 14 and all("language_model" in name for name in converted)


def test_the_log_names_gpt2s_transposed_layers(caplog):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=64)
    with caplog.at_level(logging.WARNING, "octile.nn"):
        model = octile.nn.convert(transformers.GPT2Model(config))
    assert not names_of(model, [Linear])
    assert "Conv1D: h.0.attn.c_attn, h.0.attn.c_proj, h.0.mlp.c_fc, h.0.mlp.c_proj" in caplog.text


def test_a_weight_that_the_file_names_otherwise_is_saved_dequantized(tmp_path):
    """As the vision tower of Step 3.7 has `in_proj_weight`."""
    model = octile.nn.convert(tiny_model("llama", num_hidden_layers=1), format="per_row")
    model._weight_conversions = [loading.WeightRenaming("out_weight", "o_proj.weight")]
    model.save_pretrained(tmp_path)
    assert tensors_in(tmp_path)["model.layers.0.self_attn.out_weight"].dtype == torch.bfloat16
