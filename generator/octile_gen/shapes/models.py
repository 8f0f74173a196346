"""The GEMMs and expert layers that serve a model, from its Hugging Face config.json.

Layers are fused and split as vLLM and SGLang do it. Embeddings, the output head and routers are
left out, since FP8 checkpoints keep them in high precision.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octile_gen.catalog.formats import FORMATS
from octile_gen.shapes import AnyShape, ExpertLayer, Shape, ShapeError, located
from octile_gen.shapes.model_config import Config
from octile_gen.shapes.model_weights import Weight, missed_weights

TOKENS = tuple(2**power for power in range(15))
_MOST_WEIGHTS = 2000
# Fields that announce layers whose shapes are not derived here.
_UNACCOUNTED = {
    "state-space layers": r"mamba.*|ssm_.*|state_size",
    "convolution layers": r"conv_L_cache",
    "feed-forward layers of an adjusted width": r"block_auto_adjust_ff_dim",
    "recurrent layers": r"lru_width",
    "linear attention": r"linear_attn_config|linear_(num_heads|head_dim)|kda_.*",
    "the sparse attention's indexer": r"index(er)?_(n_|num_)?heads",
    "low-rank attention outputs and compressors": r"o_lora_rank|compress_(ratios|rates)",
    "projections for each layer's input": r"hidden_size_per_layer_input",
    "projections into the experts' latent space": r"moe_latent_size|routed_expert_hidden_size",
    "the vision encoder": r"vision_config",
    "the audio encoder": r"audio_config",
    "the encoder and cross-attention": r"is_encoder_decoder|cross_attention_layers",
}
_ACCOUNTED_TYPES = re.compile(r"((full|sliding|chunked|.*sparse.*|indexed)_)?attention|moe|mlp")


class _Layer(NamedTuple):
    name: str
    n: int
    k: int
    experts: int = 0
    top_k: int = 0
    format: str = "fp8"
    fused: bool = False  # the experts' down GEMM, standing for the one call that runs both

    def shape(self, tokens: int) -> AnyShape:
        if not self.experts:
            return Shape(tokens, self.n, self.k, format=self.format)
        if self.fused:
            return ExpertLayer(tokens, self.experts, self.top_k, self.n, self.k, format=self.format)
        rows = -(-tokens * self.top_k // self.experts)
        return Shape(
            rows, self.n, self.k, layout="offsets", groups=self.experts, format=self.format
        )


class ModelShapes(NamedTuple):
    shapes: list[AnyShape]
    unaccounted: list[str]  # the kinds of layer that the model has besides


def read_model_shapes(path: Path, tp: int = 1) -> ModelShapes:
    """One GPU's shapes at each count of `TOKENS`. `path` is the config.json or its folder."""
    path = path / "config.json" if path.is_dir() else path
    with located(str(path)):
        config = Config.read(path, tp)
        shapes: list[AnyShape] = []
        for layer in dict.fromkeys(_layers(config)):
            with located(f"the {layer.name} layer at --tp {tp}"):
                shapes += [layer.shape(tokens) for tokens in TOKENS]
        return ModelShapes(list(dict.fromkeys(shapes)), _unaccounted(config))


def _layers(config: Config) -> Iterator[_Layer]:
    kinds, format = config.kinds_of_layer(), _format_of_all_layers(config)
    layers = (layer for kind in kinds for part in (_mixers, _feed_forward) for layer in part(kind))
    for count, layer in enumerate(layers, 1):
        if count > _MOST_WEIGHTS:
            raise ShapeError(f"its kinds of layer have over {_MOST_WEIGHTS} weights, the limit")
        yield layer._replace(format=format) if format else layer


def _unaccounted(config: Config) -> list[str]:
    fields = [key for key, value in config.values.items() if value]
    found = [
        f"{what} ({key})"
        for what, pattern in _UNACCOUNTED.items()
        if (key := next((key for key in fields if re.fullmatch(pattern, key)), None))
    ]
    types = config.get("layer_types") or config.get("layers_block_type") or ()
    for kind in dict.fromkeys(map(str, types if isinstance(types, list) else ())):
        is_delta_net = kind == "linear_attention" and config.get("linear_num_value_heads")
        if not is_delta_net and not _ACCOUNTED_TYPES.fullmatch(kind):
            found.append(f"layers of type {kind}")
    if config.optional("num_local_experts") > 1 and not _is_gated(config):
        found.append("experts without a gate as one call, which fused_moe does not run")
    whole = _layers(Config(config.values | {"quantization_config": None}, tp=1))
    if missed := missed_weights(config, {Weight(each.n, each.k, each.experts) for each in whole}):
        found.append(f"these weights, as NxK before any split: {', '.join(missed)}")
    return found


def _mixers(config: Config) -> Iterator[_Layer]:
    """The layers that mix tokens: attention of each kind."""
    config.size("hidden_size")
    if config.optional("kv_lora_rank"):
        yield from _latent_attention(config)
    elif config.optional("o_lora_rank"):
        hidden, rank, size = map(config.size, ("hidden_size", "q_lora_rank", "head_dim"))
        yield _Layer("Q and KV compression", rank + size, hidden)
        yield _Layer("Q", config.split("num_attention_heads") * size, rank)
    else:
        for heads in config.all_of("num_attention_heads") or [0]:
            yield from _attention(config.having(num_attention_heads=heads))
    if config.optional("linear_num_value_heads"):
        yield from _delta_net(config)


def _attention(config: Config) -> Iterator[_Layer]:
    hidden, all_heads = config.size("hidden_size"), config.size("num_attention_heads")
    heads, head_size = config.split("num_attention_heads"), config.optional("head_dim")
    head_size = head_size or hidden // all_heads
    all_kv_heads = config.optional("num_key_value_heads")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        all_kv_heads = 1
    if not all_kv_heads:
        kv_heads = heads
    elif config.tp % all_kv_heads == 0:
        kv_heads = 1  # replicated
    else:
        kv_heads = config.split("num_key_value_heads")
    value_size = config.optional("v_head_dim", head_size)
    # The models with DeltaNet layers project a gate for the output beside each query.
    has_gate = config.values.get("attn_output_gate", config.get("linear_num_value_heads"))
    queries = heads * head_size * (2 if has_gate else 1)
    yield _Layer("QKV", queries + kv_heads * (head_size + value_size), hidden)
    yield _Layer("attention output", hidden, heads * value_size)


def _latent_attention(config: Config) -> Iterator[_Layer]:
    hidden, heads = config.size("hidden_size"), config.split("num_attention_heads")
    q_rank, kv_rank = config.optional("q_lora_rank"), config.size("kv_lora_rank")
    rotary, plain = config.optional("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    value = config.size("v_head_dim")
    yield _Layer("Q and KV compression", q_rank + kv_rank + rotary, hidden)
    yield _Layer("Q", heads * (plain + rotary), q_rank or hidden)
    yield _Layer("KV expansion", heads * (plain + value), kv_rank)
    yield _Layer("attention output", hidden, heads * value)


def _delta_net(config: Config) -> Iterator[_Layer]:
    keys = config.split("linear_num_key_heads") * config.size("linear_key_head_dim")
    values = config.split("linear_num_value_heads") * config.size("linear_value_head_dim")
    yield _Layer("linear attention QKV and gate", 2 * (keys + values), config.size("hidden_size"))
    yield _Layer("linear attention output", config.size("hidden_size"), values)


def _feed_forward(config: Config) -> Iterator[_Layer]:
    has_experts = config.optional("num_local_experts") > 1
    if not has_experts or _has_dense_layers(config):
        key = _width_key(config, "dense_intermediate_size")
        # Only models from before gated layers leave the width to be four times the hidden size.
        usual = [] if _is_gated(config) else [4 * config.size("hidden_size")]
        for width in config.all_of(key) or usual or [0]:
            yield from _mlp(config, "MLP", config.having(**{key: width}).split(key))
    if not has_experts:
        return
    inner = _width_key(config, "moe_intermediate_size")
    # Llama 4 has no field for its one shared expert.
    shared = config.optional("n_shared_experts", int(bool(config.get("intermediate_size_mlp"))))
    if config.optional("shared_intermediate_size"):
        yield from _mlp(config, "shared expert", config.split("shared_intermediate_size"))
    elif shared:
        yield from _mlp(config, "shared expert", config.split(inner, shared))
    yield from _experts(config, inner)


def _width_key(config: Config, own: str) -> str:
    return own if config.get(own) else "intermediate_size"


def _has_dense_layers(config: Config) -> bool:
    kinds, every = config.get("mlp_layer_types"), config.get("moe_layer_freq")
    if isinstance(kinds, list):
        return "dense" in kinds
    skips = 0 in every if isinstance(every, list) else config.optional("moe_layer_freq") > 1
    beside = ("mlp_only_layers", "enable_moe_block", "expert_ffn_hidden_size", "moe_layers_enum")
    return skips or any(map(config.get, ("first_k_dense_replace", *beside)))


def _experts(config: Config, inner_key: str) -> Iterator[_Layer]:
    """Both ways to run them: as two grouped GEMMs, and as one call."""
    count, top_k = config.size("num_local_experts"), config.size("num_experts_per_tok")
    hidden = config.optional("moe_latent_size") or config.optional("routed_expert_hidden_size")
    config = config.having(hidden_size=hidden or config.size("hidden_size"))
    format, inner = "mxfp4" if _has_mxfp4_experts(config) else "fp8", config.split(inner_key)
    inner += -inner % FORMATS[format].block_cols if format != "fp8" else 0  # as engines pad shards
    up, down = (
        layer._replace(experts=count, top_k=top_k, format=format)
        for layer in _mlp(config, "expert", inner)
    )
    if not _format_of_all_layers(config):  # no grouped GEMM takes those
        yield from (up, down)
    if _is_gated(config):
        yield down._replace(name="fused expert", fused=True)


def _format_of_all_layers(config: Config) -> str | None:
    """INT4 or NVFP4, as AWQ, GPTQ, compressed-tensors and ModelOpt describe them."""
    stored = config.get("quantization_config")
    if not isinstance(stored, dict):
        return None
    names = " ".join(
        str(stored.get(key)) for key in ("quant_method", "format", "quant_algo")
    ).lower()
    groups = stored.get("config_groups")
    schemes = groups.values() if isinstance(groups, dict) else ()
    weights = [each.get("weights") for each in schemes if isinstance(each, dict)]
    kinds = [
        (w.get("num_bits"), w.get("type"), w.get("group_size"))
        for w in weights
        if isinstance(w, dict)
    ]
    if "nvfp4" in names or (4, "float", 16) in kinds:
        return "nvfp4"
    is_awq_or_gptq = re.search("awq|gptq", names) and stored.get("bits", stored.get("w_bit")) == 4
    return "int4" if is_awq_or_gptq or any(kind[:2] == (4, "int") for kind in kinds) else None


def _has_mxfp4_experts(config: Config) -> bool:
    stored = config.get("quantization_config")
    if not isinstance(stored, dict):
        return False
    names = (stored.get(key) for key in ("quant_method", "format", "store_dtype", "expert_dtype"))
    return any(
        re.match("(mx)?fp4", str(name).strip().lower())
        for name in (*names, config.get("expert_dtype"))
    )


def _is_gated(config: Config) -> bool:
    """Gated layers came in with SiLU, and with RMS norms where a model kept GELU."""
    activation = str(config.get("hidden_act") or "")
    if activation:
        has_rms_norm = config.get("rms_norm_eps") and activation.startswith("gelu")
        return bool(has_rms_norm or re.search("si[lt]u|glu|swish", activation))
    return not config.get("layer_norm_epsilon")


def _mlp(config: Config, name: str, width: int) -> Iterator[_Layer]:
    hidden = config.size("hidden_size")
    if _is_gated(config):
        yield _Layer(f"{name} gate and up", 2 * width, hidden)
    else:
        yield _Layer(f"{name} up", width, hidden)
    yield _Layer(f"{name} down", hidden, width)
