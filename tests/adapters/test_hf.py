"""transformers' models on Octile: loading, converting and saving."""

import copy
import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import (
    CAST_ERROR,
    FAMILIES,
    FP8_ERROR,
    assert_same_tensors,
    load_plain,
    logits,
    tensors_in,
    tiny_model,
    write_checkpoints,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import finegrained_fp8

import octile
from octile.nn import Experts, Linear

PUBLISHED = [
    *((family, "block") for family in FAMILIES if family != "gpt_oss"),
    *(
        (family, layout)
        for family in ("llama", "qwen3_moe")
        for layout in ("per_row", "mxfp8", "mxfp4")
    ),
    ("mixtral", "per_tensor"),
    ("gpt_oss", "gpt_oss"),
]


def load(folder, device="cpu", **keywords):
    return octile.hf.from_pretrained(folder, device_map=device, **keywords)


def left_unquantized(model):
    """The last parts of the names of its high-precision matrices."""
    wide = (n for n, p in model.named_parameters() if p.dim() > 1 and type(p) is torch.nn.Parameter)
    return {name.removesuffix(".weight").rpartition(".")[2] for name in wide if "bias" not in name}


@pytest.mark.parametrize(("family", "layout"), PUBLISHED)
def test_a_published_checkpoint_runs_and_is_saved_as_it_came(device, family, layout, tmp_path):
    quantized, wide = write_checkpoints(tiny_model(family), layout, tmp_path)
    model, report = load(quantized, device, output_loading_info=True)
    assert not any(report.values())
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"} if layout == "gpt_oss" else set()
    kept = {"embed_tokens", "lm_head", "gate", "router", "shared_expert_gate", *attention}
    assert left_unquantized(model) <= kept
    model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tmp_path / "again", quantized)
    assert_same_bits(logits(load(tmp_path / "again", device)), logits(model))


def test_no_quantized_weight_is_ever_held_wide(device, tmp_path):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for each in tree_leaves(result):
                if type(each) is torch.Tensor and each.dtype == torch.bfloat16 and not each.is_meta:
                    self.elements = max(self.elements, each.numel())
            return result

    quantized, _ = write_checkpoints(tiny_model("qwen3_moe", vocab_size=64), "block", tmp_path)
    with Largest() as largest:
        load(quantized, device)
    assert largest.elements <= 64 * 256


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unquantized_checkpoint_is_converted_and_generates(device, family, tmp_path):
    (original := tiny_model(family)).save_pretrained(tmp_path)
    model = load(tmp_path, device)
    assert relative_error(logits(model), logits(original)) < FP8_ERROR
    assert left_unquantized(model) <= {
        "embed_tokens",
        "lm_head",
        "gate",
        "router",
        "shared_expert_gate",
    }
    assert type(model.lm_head) is torch.nn.Linear
    prompt = torch.tensor([[5, 6, 7]], device=device)
    assert model.generate(prompt, min_new_tokens=2, max_new_tokens=2).shape == (1, 5)


SAVED = [
    *((family, "block") for family in FAMILIES),
    *(
        (family, format)
        for family in ("llama", "qwen3_moe")
        for format in ("per_row", "per_tensor", "mxfp8", "mxfp4")
    ),
    ("gpt_oss", "mxfp4"),
]


@pytest.mark.parametrize(("family", "format"), SAVED)
def test_what_convert_saves_loads_in_octile_and_transformers(family, format, tmp_path):
    if format != "block" and family != "gpt_oss":
        pytest.importorskip("compressed_tensors")
    model = octile.nn.convert(tiny_model(family), format=format)
    model.save_pretrained(tmp_path)
    expected = logits(model)
    assert_same_bits(logits(load(tmp_path)), expected)
    quantized = [key for key, t in tensors_in(tmp_path).items() if t.element_size() == 1]
    wide_experts = [
        *((name, "block") for name in ("gpt_oss", "granitemoe", "qwen2_moe")),
        ("qwen3_moe", "mxfp8"),
    ]
    has_experts = family not in ("llama", "qwen2") and (family, format) not in wide_experts
    assert quantized and any(".experts" in key for key in quantized) == has_experts
    if torch.cuda.is_available():
        return  # with a GPU, transformers fetches kernels from a hub where it would dequantize
    assert relative_error(logits(load_plain(tmp_path)), expected) < CAST_ERROR


def test_the_saved_config_lists_all_that_was_left(tmp_path):
    model = tiny_model("qwen2_moe", moe_intermediate_size=128)
    octile.nn.convert(model, skip=["layers.1.self_attn.o_proj"])
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["activation_scheme"] == "dynamic" and config["weight_block_size"] == [128, 128]
    routers = [f"model.layers.{i}.mlp.{n}" for i in (0, 1) for n in ("gate", "shared_expert_gate")]
    left = ["lm_head", "model.embed_tokens", "model.layers.1.self_attn.o_proj", *routers]
    assert config["modules_to_not_convert"] == sorted(left)
    assert_same_bits(logits(load(tmp_path)), logits(model))
    assert_same_bits(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "mixtral"])
def test_convert_takes_layers_that_transformers_holds_in_fp8(device, family, tmp_path):
    quantized, _ = write_checkpoints(tiny_model(family), "block", tmp_path)
    ours = load(quantized, device)
    if device == "cuda":
        config = json.loads((quantized / "config.json").read_text())
        config["quantization_config"]["modules_to_not_convert"] = ["lm_head", "shared_expert_gate"]
        (quantized / "config.json").write_text(json.dumps(config))
        model = load_plain(quantized, device_map=device)
    else:  # without a GPU its loader dequantizes
        settings = transformers.FineGrainedFP8Config()
        skipped = ["lm_head", "shared_expert_gate"]
        model = finegrained_fp8.replace_with_fp8_linear(tiny_model(family), skipped, settings, True)
        state = ours.state_dict()
        for key in state:
            if key.endswith("gate_up_proj_scale_inv") and family == "qwen2_moe":
                state[key] = state[key][:, [0, 128, 192, 320]]
        for key, tensor in state.items():
            name, _, own = key.rpartition(".")
            setattr(model.get_submodule(name), own, torch.nn.Parameter(tensor, False))
    assert_same_bits(logits(octile.nn.convert(model)), logits(ours))
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(load(tmp_path / "again", device)), logits(ours))


def test_convert_leaves_routers_heads_and_adapters_and_lora_trains(device):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False)
    models = [peft.get_peft_model(tiny_model("qwen2_moe", device), settings) for _ in range(2)]
    octile.nn.convert(models[0])
    kinds = {n.rpartition(".")[2]: type(m) for n, m in models[0].named_modules()}
    assert kinds["experts"] is Experts and kinds["base_layer"] is kinds["o_proj"] is Linear
    assert {kinds[name] for name in ("lm_head", "shared_expert_gate", "default")} == {
        torch.nn.Linear
    }
    gradients = []
    for model in models:
        tokens = torch.arange(3, 43, device=device).view(2, 20)
        model(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert relative_error(*gradients) < 3 * FP8_ERROR


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_trainable_experts_keep_their_parameters_and_can_be_frozen_later(device, family):
    plain, model = tiny_model(family, device), tiny_model(family, device)
    parameters = list(model.parameters())
    octile.nn.convert(model, trainable=True)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    tokens = torch.arange(3, 43, device=device).view(2, 20)
    for each in (plain, model):
        each(tokens, labels=tokens).loss.backward()
    experts = [each.model.layers[0].mlp.experts for each in (model, plain)]
    assert "forward" in vars(experts[0])
    for ours, theirs in zip(*(each.parameters() for each in experts), strict=True):
        assert 0.01 < relative_error(ours.grad, theirs.grad) < 2 * FP8_ERROR
    assert type(octile.nn.convert(model).model.layers[0].mlp.experts) is Experts


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_state_of_the_first_release_loads(family):
    """It quantized every linear layer, and no experts."""
    released = tiny_model(family)
    for name, layer in list(released.named_modules()):
        if type(layer) is torch.nn.Linear:
            released.set_submodule(name, Linear.from_linear(layer))
    model = octile.nn.convert(tiny_model(family))
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.load_state_dict(released.state_dict())
    assert relative_error(logits(model), logits(released)) < CAST_ERROR


def test_a_dense_model_loads_what_it_saved_with_a_converted_head(tmp_path):
    model, other = (octile.nn.convert(tiny_model("llama")) for _ in range(2))
    model.save_pretrained(tmp_path)
    other.lm_head.weight_scale_inv.zero_()
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert type(other.lm_head) is Linear and relative_error(logits(other), logits(model)) < 0.01


def test_a_converted_head_keeps_the_plain_values_that_it_loads():
    source = octile.nn.convert(tiny_model("llama"), "lm_head", format="int4")
    model = octile.nn.convert(tiny_model("llama"), format="int4")
    model.load_state_dict(source.state_dict())
    assert_same_bits(logits(model), logits(source))


def test_experts_with_another_activation_are_dequantized_and_named(tmp_path, caplog):
    quantized, wide = write_checkpoints(tiny_model("mixtral", hidden_act="relu"), "block", tmp_path)
    with caplog.at_level(logging.WARNING, "octile.nn"):
        model = load(quantized)
    assert "model.layers.0.mlp.experts: its experts' activation" in caplog.text
    assert relative_error(logits(model), logits(load_plain(wide))) < CAST_ERROR
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(load(tmp_path / "again")), logits(model))


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"quant_method": "hqq"}, None, "quant_method is 'hqq'"),
        ({"weight_block_size": [64, 64]}, None, "weight_block_size is"),
        ({"transform_config": {"config_groups": {}}}, None, "rotates its weights"),
        ({}, lambda scale: None, "q_proj.weight is FP8, but has no scales"),
        ({}, lambda scale: scale.repeat(2, 2), "none of Octile's formats"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_refused(config, change, message, tmp_path):
    octile.nn.convert(tiny_model("llama"), ["lm_head"]).save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    values["quantization_config"] |= config
    (tmp_path / "config.json").write_text(json.dumps(values))
    if change:
        tensors, key = tensors_in(tmp_path), "model.layers.0.self_attn.q_proj.weight_scale_inv"
        tensors[key] = change(tensors[key])
        kept = {key: t.clone() for key, t in tensors.items() if t is not None}
        save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(octile.UnsupportedError, match=message):
        load(tmp_path)


def _declaring(weights, folder):
    """An MXFP4 checkpoint of compressed-tensors, with these fields in its weights' scheme."""
    quantized, _ = write_checkpoints(tiny_model("llama"), "mxfp4", folder)
    values = json.loads((quantized / "config.json").read_text())
    values["quantization_config"]["config_groups"]["group_0"]["weights"] |= weights
    (quantized / "config.json").write_text(json.dumps(values))
    return quantized


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"type": "int", "num_bits": 8}, "INT8 weights"),
        ({"num_bits": 6}, "FP6 weights"),
        ({"symmetric": False}, "zero points"),
        ({"actorder": "group"}, "actorder"),
        ({"actorder": True}, "actorder"),
    ],
)
def test_a_scheme_that_octile_lacks_is_named(weights, message, tmp_path):
    with pytest.raises(octile.UnsupportedError, match=f"group_0 has .*{message}"):
        load(_declaring(weights, tmp_path))


@pytest.mark.parametrize("order", [None, "weight", "static"])
def test_an_order_that_only_calibration_saw_is_no_obstacle(order, tmp_path):
    model = load(_declaring({"actorder": order}, tmp_path))
    assert relative_error(logits(model), logits(load_plain(tmp_path / "wide"))) < CAST_ERROR


def test_a_checkpoint_that_was_saved_uncompressed_is_refused(tmp_path):
    quantized, wide = write_checkpoints(tiny_model("llama"), "per_row", tmp_path)
    tensors = tensors_in(quantized) | tensors_in(wide)
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    (quantized / "config.json").replace(wide / "config.json")
    with pytest.raises(octile.UnsupportedError, match="save_compressed=True"):
        load(wide)
