"""Tiny language models of several families, and checkpoints of them in the published layouts.

The checkpoints are written here, tensor by tensor, and not by Octile's `save_pretrained`.
"""

import contextlib
import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import octile
from octile.scaled import FP4
from support.published import FOUR_BIT_CONFIGS, compressed, publish
from support.tensors import assert_same_bits

CAST_ERROR = 0.06  # of the logits, from casting the inputs of two decoder layers
FP8_ERROR = 0.09  # and their weights too
_SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Every token takes every expert, so that no rounding changes a choice.
_ALL = {"num_experts_per_tok": 4}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_moe": _ALL | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64},
    "qwen2_moe": _ALL
    | {"num_experts": 4, "moe_intermediate_size": 192, "shared_expert_intermediate_size": 128},
    "mixtral": _ALL | {"num_local_experts": 4},
    "deepseek_v3": _ALL
    | {"n_routed_experts": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "q_lora_rank": 128}
    | {"kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "granitemoe": _ALL | {"num_local_experts": 4, "intermediate_size": 128},
    "gpt_oss": _ALL | {"num_local_experts": 4, "intermediate_size": 160, "head_dim": 64},
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 128,
}
_WITH_SHARED_EXPERT = {
    "num_experts": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
# Each of these does something that those above don't.
_OTHERS = {
    "falcon_mamba": {"time_step_rank": 16},
    "jamba": _ALL
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"use_mamba_kernels": False},
    "sarvam_moe": _ALL
    | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64}
    | {"n_group": 1, "topk_group": 1},
    "qwen3_next": _ALL | _LINEAR_ATTENTION | _WITH_SHARED_EXPERT,
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_5_moe_text": _ALL | _LINEAR_ATTENTION | _WITH_SHARED_EXPERT,
    "phi3": {},
    "nemotron_h": _ALL
    | {"hybrid_override_pattern": "*E*E", "num_hidden_layers": 4, "head_dim": 64}
    | {"n_routed_experts": 4, "moe_intermediate_size": 256}
    | {"moe_shared_expert_intermediate_size": 256, "mamba_num_heads": 8, "ssm_state_size": 16},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mamba_kernels": False}
    | {"num_key_value_heads": 4},
    "llama4_text": _ALL | {"num_local_experts": 4, "intermediate_size_mlp": 256, "head_dim": 64},
}
_QUANTIZED = re.compile(
    r"(_proj\w*|\.w[123]|_linear|query_key_value)\.weight$|experts\.(gate_up|down)_proj$"
)


def tiny_model(family, device="cpu", **changes):
    sizes = _SIZES | (FAMILIES | _OTHERS)[family] | changes
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or parameter.dim() > 1:
            parameter.data.normal_(0, 1 if "embed" in name else 0.04)
        if "_proj" in name and parameter.dim() > 1:  # so that no scale passes for its neighbour's
            rows = torch.arange(parameter.shape[-2])[:, None]
            parameter.data *= 0.6 + (rows // 64 % 3) * 0.4
    return model.to(device).eval()


def tiny_qwen3_vl_moe():
    text = tiny_model("qwen3_moe", moe_intermediate_size=384, head_dim=128).config.to_dict()
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(
        text_config={key: value for key, value in text.items() if key != "model_type"},
        vision_config=vision | {"out_hidden_size": 256, "deepstack_visual_indexes": []},
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()


def dequantized_twin(model):
    """The model's own class, with the values that its layers hold."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    twin = type(model)._from_config(config, dtype=model.dtype)
    for name, parameter in twin.named_parameters():
        path, _, own = name.rpartition(".")
        layer, plain = model.get_submodule(path), twin.get_submodule(path)
        if isinstance(layer, octile.nn.Experts):
            values = getattr(layer, own)
            if not own.endswith("bias"):
                values = octile.dequantize(layer.quantized_weights()[own == "down_proj"])
            if own == "gate_up_proj" and not plain.is_concatenated:
                values = torch.stack(values.chunk(2, 1), 2).flatten(1, 2)
            values = values.mT if plain.is_transposed and values.dim() == 3 else values
        elif isinstance(layer, octile.nn.Linear) and own == "weight":
            values = layer.dequantize()
        else:
            values = getattr(layer, own)
        parameter.data.copy_(values)
    return twin.eval()


def load_plain(folder, **keywords):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **keywords
    )
    assert not any(report.values())
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 43).view(2, 20).to(model.device)).logits.float().cpu()


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CONFIGS = {
    "block": _FP8 | {"weight_block_size": [128, 128]},
    "per_tensor": _FP8 | {"activation_scheme": "static"},
    "per_row": compressed("float-quantized", {"num_bits": 8, "strategy": "channel"}),
    "mxfp8": _FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    "mxfp4": compressed("mxfp4-pack-quantized", {"num_bits": 4, "group_size": 32}),
    "gpt_oss": {"quant_method": "mxfp4"},
} | FOUR_BIT_CONFIGS


def _cast(weight, layout):
    """The pair, and its tensors in the file by their suffixes."""
    if layout == "per_tensor":
        scale = weight.float().abs().max() / 448
        pair = (weight.float() / scale).to(torch.float8_e4m3fn), scale
        return pair, {"": pair[0], "_scale": scale}
    if layout in ("block", "per_row"):
        data, scale = octile.quantize(weight, (128, 128) if layout == "block" else (1, -1))
        scale = scale if layout == "block" else scale.bfloat16()
        return (data, scale), {"": data, "_scale_inv" if layout == "block" else "_scale": scale}
    pair = octile.quantize(weight, (1, 32), dtype=torch.float8_e4m3fn if layout == "mxfp8" else FP4)
    data, scale = (each.view(torch.uint8) for each in pair)
    return pair, {
        "mxfp8": {"": pair.data, "_scale_inv": scale},
        "mxfp4": {"_packed": data, "_scale": scale},
        "gpt_oss": {"_blocks": data.unflatten(-1, (-1, 16)), "_scales": scale},
    }[layout]


def write_checkpoints(model, layout, folder):
    """A quantized checkpoint in two shards, and one of its values in bfloat16. Returns both."""
    quantized, wide = folder / layout, folder / "wide"
    model.save_pretrained(wide)
    tensors, stored = load_file(wide / "model.safetensors"), {}
    for key, tensor in tensors.items():
        if not _QUANTIZED.search(key) or (layout == "gpt_oss" and tensor.dim() < 3):
            stored[key] = tensor.float() if key.endswith("correction_bias") else tensor
            continue
        if layout in FOUR_BIT_CONFIGS:
            values, parts = publish(tensor, layout)
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
            tensors[key] = values.bfloat16()
            continue
        turn = (lambda t: t.mT.contiguous()) if layout == "gpt_oss" else (lambda t: t)
        pair, parts = _cast(turn(tensor), layout)
        stored |= {key + suffix: part.contiguous() for suffix, part in parts.items()}
        if layout == "per_tensor":
            stored[key.replace("weight", "input_scale")] = torch.tensor(0.5)
        tensors[key] = turn(octile.dequantize(pair))
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    quantized.mkdir()
    shards = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(stored)}
    for name in set(shards.values()):
        shard = {key: stored[key] for key in shards if shards[key] == name}
        save_file(shard, quantized / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    (quantized / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((wide / "config.json").read_text())
    (quantized / "config.json").write_text(
        json.dumps(config | {"quantization_config": CONFIGS[layout]})
    )
    return quantized, wide


def write_modelopt(model, algorithm, folder):
    """As `write_checkpoints`, with the format described only in ModelOpt's own file."""
    layouts = {"FP8": "per_tensor", "FP8_PER_CHANNEL_PER_TOKEN": "per_row", "FP8_PB_WO": "block"}
    quantized, wide = write_checkpoints(model, layouts.get(algorithm, "mxfp8"), folder)

    def as_modelopt_has_them(tensors):
        for key in [key for key in tensors if "weight_scale" in key]:
            scale = tensors.pop(key)
            if algorithm == "FP8_PB_WO":
                scale = scale[:, None, :, None]
            if algorithm == "FP8_PER_CHANNEL_PER_TOKEN":
                scale = scale.float().flatten()
            tensors[key.removesuffix("_inv")] = scale

    rewrite(quantized, as_modelopt_has_them)
    with edited_config(quantized) as config:
        del config["quantization_config"]
    scheme = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    described = {"producer": {"name": "modelopt", "version": "0.29.0"}, "quantization": scheme}
    (quantized / "hf_quant_config.json").write_text(json.dumps(described))
    return quantized, wide


def tensors_in(folder):
    return {key: t for path in folder.glob("*.safetensors") for key, t in load_file(path).items()}


def assert_same_tensors(folder, original):
    before, after = tensors_in(original), tensors_in(folder)
    assert after.keys() == before.keys()
    for key, tensor in before.items():
        assert_same_bits(after[key], tensor, key)


def rewrite(folder, change):
    """Replaces a checkpoint's tensors with what `change` leaves in their dictionary."""
    tensors = {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
    change(tensors)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@contextlib.contextmanager
def edited_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_model(actual, expected):
    """The same layers, with the same values."""
    kinds = [{n: type(m).__name__ for n, m in each.named_modules()} for each in (actual, expected)]
    assert kinds[0] == kinds[1]
    ours, theirs = (dequantized_twin(each).state_dict() for each in (actual, expected))
    for key, tensor in theirs.items():
        assert_same_bits(ours[key], tensor, key)
    assert_same_bits(logits(actual), logits(expected))
