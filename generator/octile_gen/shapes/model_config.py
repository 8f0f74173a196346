"""A decoder's sizes in its Hugging Face config.json, under the names that models give them."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octile_gen.shapes import MAX_SIZE, ShapeError
from octile_gen.shapes.fields import whole_number
from octile_gen.shapes.user_files import excerpt, parse_json, read_text

MOST_LAYERS = 1024
_LONGEST_KEY = 100  # no field has a longer name, on which the patterns below would be slow
_MOST_LABELS, _MOST_OF_ANYTHING = 2**16, 2**20
# Checked before transformers, which is slow to import, makes a list or a module for each thing.
_COUNTS = {
    r"(n|num|encoder|decoder)_?(\w+_)?layers?|(\w+_)?depth": MOST_LAYERS,
    r"(\w+_)?(hidden_size|intermediate_size|head_dim)": MAX_SIZE,
    "num_labels": _MOST_LABELS,
    r"(?!.*(pos|ctx|vocab|emb|param|token|step))(\w+_)?(n|num)_\w+": _MOST_OF_ANYTHING,
}
# The fields that may have an entry for each layer.
_PER_LAYER = re.compile(r".*(heads?|intermediate_size.*|ffn_\w+|n_inner)|per_layer_config")
# The fields whose values name one of a few choices.
_CHOICES = re.compile(r".*(_act|activation).*|model_type|.*layer_types|layers_block_type")
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_OF_ATTENTION = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
# The names that those sizes have in sliding-window layers, and in global ones.
_OTHER_ATTENTION = (
    {f"swa_{key}": key for key in _OF_ATTENTION},
    {f"global_{key}": key for key in _OF_ATTENTION}
    | {"num_global_key_value_heads": "num_key_value_heads"},
)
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
    values: dict[str, Any]  # the decoder's fields, and the sub-configs of the model around it
    tp: int

    @classmethod
    def read(cls, path: Path, tp: int) -> "Config":
        values = parse_json(read_text(path))
        if not isinstance(values, dict):
            raise ShapeError("it holds no model's config; list the model's shapes with --shapes")
        _check_and_normalize(values)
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
        """The different sizes other than 0, since a field may list one for each layer."""
        given = self.get(key)
        sizes = given if isinstance(given, list) else [given]
        different = {str(size): size for size in sizes if size}.values()
        return list(dict.fromkeys(whole_number(self.name_of(key), size) for size in different))

    def optional(self, key: str, default: int = 0) -> int:
        """The size, or of those that are listed the first that is not 0."""
        given = self.get(key)
        first = next(filter(None, given), 0) if isinstance(given, list) else given
        return whole_number(self.name_of(key), first) if first else default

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
        """This config, and one for each set of sizes that some layers have in place of its own."""
        listed = self.get("per_layer_config")
        changes = [*listed.values()] if isinstance(listed, dict) else []
        for names in _OTHER_ATTENTION:
            changes.append({key: self.get(name) for name, key in names.items() if self.get(name)})
        different = {str(each): each for each in changes if each and isinstance(each, dict)}
        return [self, *(Config(self.values | each, self.tp) for each in different.values())]


def _check_and_normalize(document: dict[str, Any]) -> None:
    """Refuses a count past its limit, and lowers the case of choices, in nested configs too."""
    pending = [document]
    while pending:
        values = pending.pop()
        for key, value in values.items():
            is_long = isinstance(value, (list, dict)) and len(value) > MOST_LAYERS
            if is_long and len(key) < _LONGEST_KEY and _PER_LAYER.fullmatch(key):
                raise ShapeError(f"{key} has {len(value)} entries; the limit is {MOST_LAYERS}")
            if isinstance(value, dict):
                pending.append(value)
            elif isinstance(value, (int, float)):
                for pattern, limit in _COUNTS.items():
                    if value > limit and len(key) < _LONGEST_KEY and re.fullmatch(pattern, key):
                        raise ShapeError(f"{key} is {excerpt(value)}; the limit is {limit}")
            elif len(key) < _LONGEST_KEY and _CHOICES.fullmatch(key):
                values[key] = [*map(_lower, value)] if isinstance(value, list) else _lower(value)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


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
