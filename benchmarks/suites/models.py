"""The published sizes of the models that the engines run, on random weights."""

from typing import Any

_QWEN3: dict[str, Any] = {
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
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
PREFILL_TOKENS = 4096
