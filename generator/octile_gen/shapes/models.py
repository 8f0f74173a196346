"""The GEMMs and expert layers that serve a model, from its Hugging Face config.json.

Layers are fused and split as vLLM and SGLang do it. Embeddings, the output head and routers are
left out, since FP8 checkpoints keep them in high precision.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from octile_gen.shapes import AnyShape, ExpertLayer, Shape, ShapeError, located
from octile_gen.shapes.fields import whole_number
from octile_gen.shapes.user_files import excerpt, parse_json, read_text

TOKENS = tuple(2**power for power in range(15))


class _Layer(NamedTuple):
    name: str
    n: int
    k: int
    experts: int = 0
    experts_per_token: int = 0

    def shape(self, tokens: int) -> Shape:
        if not self.experts:
            return Shape(tokens, self.n, self.k)
        rows = -(-tokens * self.experts_per_token // self.experts)
        return Shape(rows, self.n, self.k, layout="offsets", groups=self.experts)


class _FusedExperts(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    name: str = "fused expert"

    def shape(self, tokens: int) -> ExpertLayer:
        return ExpertLayer(tokens, self.experts, self.top_k, self.hidden, self.inner)


_Layers = Iterator[_Layer | _FusedExperts]


@dataclass(frozen=True)
class _Config:
    values: dict[str, Any]
    tp: int

    def optional(self, key: str, default: int = 0) -> int:
        return default if self.values.get(key) is None else whole_number(key, self.values[key])

    def size(self, key: str) -> int:
        if not (size := self.optional(key)):
            raise ShapeError(f"{key} is missing or 0, and this kind of model needs it")
        return size

    def split(self, key: str, factor: int = 1) -> int:
        """One GPU's part of a size."""
        size = self.size(key) * factor
        if size % self.tp:
            raise ShapeError(f"--tp {self.tp} does not divide {key}, which is {self.size(key)}")
        return size // self.tp


def read_model_shapes(path: Path, tp: int = 1) -> list[AnyShape]:
    """One GPU's shapes at each count of `TOKENS`. `path` is the config.json or its folder."""
    path = path / "config.json" if path.is_dir() else path
    with located(str(path)):
        values = parse_json(read_text(path))
        kind = values.get("model_type") if isinstance(values, dict) else None
        if not isinstance(kind, str) or kind not in _MODELS:
            raise ShapeError(
                f"model_type is {excerpt(kind) if kind else 'missing'}; "
                f"use one of {', '.join(_MODELS)}, or list the model's shapes with --shapes"
            )
        shapes: list[AnyShape] = []
        for layer in _MODELS[kind](_Config(values, tp)):
            with located(f"the {layer.name} layer at --tp {tp}"):
                shapes += [layer.shape(tokens) for tokens in TOKENS]
        return list(dict.fromkeys(shapes))


def _dense_model(config: _Config) -> Iterator[_Layer]:
    yield from _attention(config)
    yield from _mlp(config, "MLP", config.split("intermediate_size"))


def _qwen3_moe(config: _Config) -> _Layers:
    yield from _attention(config)
    if config.values.get("mlp_only_layers") or config.optional("decoder_sparse_step") > 1:
        yield from _mlp(config, "MLP", config.split("intermediate_size"))
    yield from _experts(config, config.optional("num_local_experts") or config.size("num_experts"))


def _deepseek_v3(config: _Config) -> _Layers:
    yield from _latent_attention(config)
    if config.optional("first_k_dense_replace") or config.optional("moe_layer_freq") > 1:
        yield from _mlp(config, "MLP", config.split("intermediate_size"))
    if shared := config.optional("n_shared_experts"):
        yield from _mlp(config, "shared expert", config.split("moe_intermediate_size", shared))
    yield from _experts(config, config.size("n_routed_experts"))


def _attention(config: _Config) -> Iterator[_Layer]:
    hidden, all_heads = config.size("hidden_size"), config.size("num_attention_heads")
    heads, head_size = config.split("num_attention_heads"), config.optional("head_dim")
    head_size = head_size or hidden // all_heads
    if not (all_kv_heads := config.optional("num_key_value_heads")):
        kv_heads = heads
    elif config.tp % all_kv_heads == 0:
        kv_heads = 1  # replicated
    else:
        kv_heads = config.split("num_key_value_heads")
    yield _Layer("QKV", (heads + 2 * kv_heads) * head_size, hidden)
    yield _Layer("attention output", hidden, heads * head_size)


def _latent_attention(config: _Config) -> Iterator[_Layer]:
    hidden, heads = config.size("hidden_size"), config.split("num_attention_heads")
    q_rank, kv_rank = config.optional("q_lora_rank"), config.size("kv_lora_rank")
    rotary, plain = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    value = config.size("v_head_dim")
    yield _Layer("Q and KV compression", q_rank + kv_rank + rotary, hidden)
    yield _Layer("Q", heads * (plain + rotary), q_rank or hidden)
    yield _Layer("KV expansion", heads * (plain + value), kv_rank)
    yield _Layer("attention output", hidden, heads * value)


def _experts(config: _Config, count: int) -> _Layers:
    """Both ways to run them: as two grouped GEMMs, and as one call."""
    inner, top_k = config.split("moe_intermediate_size"), config.size("num_experts_per_tok")
    for layer in _mlp(config, "expert", inner):
        yield layer._replace(experts=count, experts_per_token=top_k)
    yield _FusedExperts(count, top_k, config.size("hidden_size"), inner)


def _mlp(config: _Config, name: str, width: int) -> Iterator[_Layer]:
    yield _Layer(f"{name} gate and up", 2 * width, config.size("hidden_size"))
    yield _Layer(f"{name} down", config.size("hidden_size"), width)


_MODELS: dict[str, Callable[[_Config], _Layers]] = {
    "deepseek_v3": _deepseek_v3,
    "llama": _dense_model,
    "qwen3": _dense_model,
    "qwen3_moe": _qwen3_moe,
}
