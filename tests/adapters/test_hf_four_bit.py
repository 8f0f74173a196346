"""Checkpoints in INT4 and NVFP4: every published layout loads, and is saved as it came."""

import json

import pytest
import torch
import transformers
from support.published import FOUR_BIT_CONFIGS
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import (
    assert_same_model,
    assert_same_tensors,
    dequantized_twin,
    edited_config,
    load_plain,
    logits,
    rewrite,
    tensors_in,
    tiny_model,
    write_checkpoints,
)

import octile
from octile.nn import Experts, Linear, QuantizedWeight

load = octile.hf.from_pretrained
UNCAST_ERROR = 0.02  # of the logits; the twin rounds each weight, and each product, to bfloat16
Q, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.2.up_proj"


def checkpoints(layout, folder, family="qwen3_moe"):
    return write_checkpoints(tiny_model(family, num_hidden_layers=1), layout, folder)


def described(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("layout", FOUR_BIT_CONFIGS)
def test_a_published_layout_loads_and_is_saved_as_it_came(layout, device, tmp_path):
    quantized, wide = checkpoints(layout, tmp_path)
    model, report = load(quantized, device_map=device, output_loading_info=True)
    assert not any(report.values())
    plain = load_plain(wide)
    weights = {n: p for n, p in model.named_parameters() if isinstance(p, QuantizedWeight)}
    for name, weight in weights.items():
        assert torch.equal(weight.dequantize().cpu(), plain.get_parameter(name)), name
    stored = sum(t.nbytes for key, t in tensors_in(quantized).items() if "_proj" in key)
    assert len(weights) == 6 and sum(each.nbytes for each in weights.values()) <= 1.05 * stored
    assert relative_error(logits(model), logits(plain)) < UNCAST_ERROR
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)
    model.save_pretrained(tmp_path / "from state", state_dict=model.state_dict())
    assert_same_tensors(tmp_path / "from state", quantized)
    assert_same_bits(logits(load(tmp_path / "again", device_map=device)), logits(model))


def test_modelopts_nvfp4_may_be_described_only_in_its_own_file(tmp_path):
    quantized, _ = checkpoints("modelopt_nvfp4", tmp_path)
    expected = load(quantized)
    with edited_config(quantized) as config:
        del config["quantization_config"]
    scheme = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    assert_same_model(load(quantized), expected)


def test_zero_points_that_say_nothing_are_not_held(tmp_path):
    model = load(checkpoints("gptq_symmetric", tmp_path)[0])
    assert not [name for name in model.state_dict() if "zero_point" in name]


def test_the_zero_biases_of_autogptq_are_kept_for_saving(tmp_path):
    quantized, _ = checkpoints("gptq", tmp_path, "llama")
    rewrite(quantized, lambda tensors: tensors.update({f"{Q}.bias": torch.zeros(256)}))
    load(quantized).save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)


def without(key):
    return lambda tensors: tensors.pop(key)


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("int4", without(f"{EXPERT}.weight_scale"), "weight_packed is packed .* has no scales"),
        ("int4", changed(f"{Q}.weight_g_idx", lambda _: torch.arange(256)), "g_idx beside"),
        ("int4", changed(f"{Q}.weight_shape", lambda t: t - 8), "weight_shape is"),
        ("int4_zero_points", without(f"{EXPERT}.weight_zero_point"), "has zero points, but"),
        ("gptq", without(f"{Q}.qzeros"), "no qzeros"),
        ("gptq", without(f"{EXPERT}.scales"), "qweight is packed .* has no scales"),
        ("gptq", without(f"{Q}.qweight"), "q_proj.* is (packed|missing)"),
        ("gptq", changed(f"{EXPERT}.g_idx", lambda t: t.flip(0)), "g_idx reorders"),
        ("gptq", changed(f"{Q}.bias", lambda _: torch.ones(256)), "bias beside"),
        ("awq", changed("model.layers.0.mlp.act.scales", lambda _: torch.ones(256)), "act.scales"),
        ("nvfp4", without(f"{EXPERT}.weight_global_scale"), "needs one global scale"),
        ("modelopt_nvfp4", without(f"{Q}.weight_scale_2"), "needs one global scale"),
        ("modelopt_nvfp4", changed(f"{Q}.pre_quant_scale", lambda _: torch.ones(256)), "pre_quant"),
    ],
)
def test_a_weight_that_is_not_whole_or_in_order_is_refused(layout, change, message, tmp_path):
    quantized, _ = checkpoints(layout, tmp_path)
    rewrite(quantized, change)
    with pytest.raises(octile.OctileError, match=message):
        load(quantized)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gptq", {"desc_act": True}, "desc_act"),
        ("gptq", {"bits": 8}, "8 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq", {"version": "GEMV"}, "gemv"),
        (
            "int4",
            {"config_groups": {"g": {"weights": {"actorder": "group", "num_bits": 4}}}},
            "actorder",
        ),
    ],
)
def test_a_variant_that_cannot_run_is_named(layout, change, message, tmp_path):
    config = tiny_model("llama", num_hidden_layers=1).config
    config.quantization_config = FOUR_BIT_CONFIGS[layout] | change
    config.save_pretrained(tmp_path)
    with pytest.raises(octile.UnsupportedError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_a_converted_model_is_saved_whole_and_never_misread(family, format, tmp_path):
    """For INT4, down_proj's 192 columns take smaller groups than the other layers' 256."""
    tiny_model(family, num_hidden_layers=1, intermediate_size=192).save_pretrained(tmp_path)
    model = load(tmp_path, format=format, options=(options := octile.Options(cast_input=False)))
    layers = [each for each in model.modules() if isinstance(each, (Linear, Experts))]
    assert layers and all(each.options == options for each in layers)
    model.save_pretrained(saved := tmp_path / "saved")
    assert_same_model(load(saved), model)
    assert tensors_in(saved)[f"{Q}.weight_scale"].dim() == 2
    if described(saved)["quant_method"] == "modelopt":
        with pytest.raises(RuntimeError):
            transformers.AutoModelForCausalLM.from_pretrained(saved)
    else:
        pytest.importorskip("compressed_tensors")
        theirs, twin = load_plain(saved), dequantized_twin(model)
        assert relative_error(logits(theirs), logits(twin)) < UNCAST_ERROR


@pytest.mark.parametrize("layout", ["gptq", "awq", "nvfp4"])
def test_a_layer_that_was_merged_and_quantized_again_is_saved_whole(layout, tmp_path):
    model = load(checkpoints(layout, tmp_path, "llama")[0])
    model.get_submodule(Q).weight.mul_(1.3)
    octile.nn.convert(model, ["lm_head"], format="nvfp4" if layout == "nvfp4" else "int4")
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), model)


def test_transformers_reads_saved_nvfp4_experts_as_it_reads_their_source(tmp_path):
    pytest.importorskip("compressed_tensors")
    source, _ = checkpoints("nvfp4", tmp_path)
    load(source).save_pretrained(saved := tmp_path / "again")
    read = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_bits(logits(read(saved)), logits(read(source)))


@pytest.mark.parametrize("lacks", ["checkpoint_format", "all"])
def test_gptq_may_be_described_in_its_own_file(lacks, tmp_path):
    source, _ = checkpoints("gptq_v2", tmp_path, "llama")
    expected, own = load(source), source / "quantize_config.json"
    own.write_text(json.dumps(described(source)))
    with edited_config(source) as config:
        config["quantization_config"]["checkpoint_format"] = "gptq"
    with pytest.raises(octile.UnsupportedError, match="correct the one that is wrong"):
        load(source)
    with edited_config(source) as config:
        del config["quantization_config"]["checkpoint_format"]
        if lacks == "all":
            del config["quantization_config"]
    load(source).save_pretrained(source)
    assert not own.exists()
    assert_same_model(load(source), expected)


def test_symmetric_gptq_is_read_in_the_version_that_its_zero_points_show(tmp_path):
    source, _ = checkpoints("gptq_symmetric", tmp_path, "llama")
    expected = load(source)
    rewrite(source, lambda all: all.update({k: all[k] + 0x11111111 for k in all if "qzeros" in k}))
    load(source).save_pretrained(source)
    assert_same_model(load(source), expected)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "gptqmodel"])
def test_a_gptq_model_loads_its_own_folders_tensors(layout, tmp_path):
    source, _ = checkpoints(layout, tmp_path, "llama")
    (model := load(source)).load_state_dict(tensors_in(source))
    assert_same_bits(logits(model), logits(load(source)))
