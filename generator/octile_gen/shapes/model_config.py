"""A decoder's sizes in its Hugging Face config.json, under the names that models give them."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octile_gen.shapes import ShapeError
from octile_gen.shapes.fields import whole_number
from octile_gen.shapes.user_files import parse_json, read_text

_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_OF_ATTENTION = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_ALSO_NAMED = {
    "hidden_size": ("d_model", "n_embd", "n_embed", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "num_attention_groups"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner"),
    "dense_intermediate_size": ("intermediate_size_mlp",),
    "moe_intermediate_size": ("expert_ffn_hidden_size", "expert_intermediate_size"),
    "num_local_experts": ("n_routed_experts", "num_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared_intermediate_size": (
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
    ),
    "hidden_act": ("hidden_activation", "activation_function", "mlp_hidden_act", "activation"),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index", "n_dense_layers"),
    "moe_layer_freq": (
        "decoder_sparse_step",
        "moe_layer_interval",
        "interleave_moe_layer_step",
        "expert_layer_period",
    ),
}


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]  # the decoder's own, over those of the model around it
    tp: int

    @classmethod
    def read(cls, path: Path, tp: int) -> "Config":
        values = parse_json(read_text(path))
        if not isinstance(values, dict):
            raise ShapeError("it holds no model's config; list the model's shapes with --shapes")
        decoder = values
        while key := next((key for key in _NESTED if isinstance(decoder.get(key), dict)), None):
            decoder = decoder[key]
        if decoder is not values:
            outer = {key: value for key, value in values.items() if key.endswith("_config")}
            decoder = outer | _defaults(decoder.get("model_type")) | decoder
        return cls(decoder, tp)

    def name_of(self, key: str) -> str:
        names = (key, *_ALSO_NAMED.get(key, ()))
        return next((name for name in names if self.values.get(name) is not None), key)

    def get(self, key: str) -> Any:
        return self.values.get(self.name_of(key))

    def all_of(self, key: str) -> list[int]:
        """A size may be listed for each layer. Each different one that is not 0."""
        given = self.get(key)
        sizes = given if isinstance(given, list) else [given]
        return list(dict.fromkeys(whole_number(self.name_of(key), size) for size in sizes if size))

    def optional(self, key: str, default: int = 0) -> int:
        return next(iter(self.all_of(key)), default)

    def size(self, key: str) -> int:
        if not (size := self.optional(key)):
            raise ShapeError(
                f"{key} is missing or 0, and this kind of model needs it; "
                "add it, or list the model's shapes with --shapes"
            )
        return size

    def split(self, key: str, factor: int = 1) -> int:
        """One GPU's part of a size."""
        size = self.size(key) * factor
        if size % self.tp:
            raise ShapeError(
                f"--tp {self.tp} does not divide {self.name_of(key)}, which is {self.size(key)}"
            )
        return size // self.tp

    def having(self, **values: Any) -> "Config":
        return Config(self.values | values, self.tp)

    def kinds_of_layer(self) -> list["Config"]:
        """Itself, and each set of sizes that some layers have in place of its own."""
        listed = self.get("per_layer_config")
        changes = [*listed.values()] if isinstance(listed, dict) else []
        for pattern in ("swa_{}", "global_{}"):
            names = {pattern.format(key): key for key in _OF_ATTENTION}
            names |= (
                {"num_global_key_value_heads": "num_key_value_heads"} if "global" in pattern else {}
            )
            changes.append({key: self.get(name) for name, key in names.items() if self.get(name)})
        return [self, *(self.having(**each) for each in changes if each and isinstance(each, dict))]


def _defaults(model_type: object) -> dict[str, Any]:
    """A nested config leaves out the values that equal its class's defaults."""
    with contextlib.suppress(ImportError, ValueError, TypeError):
        from transformers import AutoConfig

        defaults: dict[str, Any] = AutoConfig.for_model(str(model_type)).to_dict()
        # Lists describe the default's layers, and its head size may follow from its other sizes.
        follows = defaults.get("head_dim", 0) * defaults.get("num_attention_heads", 0)
        if follows == defaults.get("hidden_size"):
            del defaults["head_dim"]
        return {key: value for key, value in defaults.items() if not isinstance(value, list)}
    return {}
