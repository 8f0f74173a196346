"""Models at their real sizes, as transformers' configs, in the formats in which they are served."""

from typing import Any

Config = dict[str, Any]
_COMMON: Config = {
    "dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
_QWEN3: Config = _COMMON | {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
QWEN3_30B_A3B = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_8B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
}
_QWEN3_14B = QWEN3_8B | {"hidden_size": 5120, "num_attention_heads": 40, "intermediate_size": 17408}
_GPT_OSS_20B = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "max_position_embeddings": 131072,
    "hidden_size": 2880,
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "swiglu_limit": 7.0,
}
# What one of eight tensor-parallel ranks holds, with experts in every layer.
_DEEPSEEK_V3 = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
}
_KIMI_K2_5 = _DEEPSEEK_V3 | {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
}


def block_fp8(layers: int) -> Config:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{index}.mlp.gate" for index in range(layers)],
    }


def _compressed(format: str, weights: Config, inputs: Config | None, *ignored: str) -> Config:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"all": group},
        "ignore": ["lm_head", r"re:.*mlp\.gate$", *ignored],
    }


_E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
_PER_CHANNEL = _compressed(
    "float-quantized",
    _E4M3 | {"strategy": "channel", "dynamic": False},
    _E4M3 | {"strategy": "token", "dynamic": True},
)
_INT4_EXPERTS = _compressed(
    "pack-quantized",
    {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32},
    None,
    *("re:.*self_attn.*", "re:.*shared_experts.*"),
)
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "ignore": ["lm_head", "*mlp.gate"],
}
SMALL_VOCABULARY = 4096


def _first_layers(model: Config, layers: int, quantization: Config) -> Config:
    sizes = {"num_hidden_layers": layers, "vocab_size": SMALL_VOCABULARY}
    return model | sizes | {"quantization_config": quantization}


SERVED = {
    "deepseek-v3-fp8": _first_layers(_DEEPSEEK_V3, 4, block_fp8(4)),
    "kimi-k2.5-int4": _first_layers(_KIMI_K2_5, 4, _INT4_EXPERTS),
    "gpt-oss-20b-mxfp4": _first_layers(_GPT_OSS_20B, 8, {"quant_method": "mxfp4"}),
    "qwen3-30b-a3b-nvfp4": _first_layers(QWEN3_30B_A3B, 8, _NVFP4),
    "qwen3-30b-a3b-fp8": _first_layers(QWEN3_30B_A3B, 8, block_fp8(8)),
    "qwen3-30b-a3b-fp8-per-channel": _first_layers(QWEN3_30B_A3B, 8, _PER_CHANNEL),
    "qwen3-14b-fp8": _first_layers(_QWEN3_14B, 8, block_fp8(8)),
    "qwen3-14b-awq": _first_layers(_QWEN3_14B, 8, _AWQ),
}
