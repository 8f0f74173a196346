import argparse
import json
import re
import time

import pytest

from octile_gen.shapes import ExpertLayer, Shape, ShapeError, model_config
from octile_gen.shapes import flags as shape_flags
from octile_gen.shapes.models import TOKENS

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3 = LLAMA | {"model_type": "qwen3", "hidden_size": 2560, "head_dim": 128}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "mlp_only_layers": [],
}


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    shape_flags.add_arguments(parser)
    return shape_flags.read_shapes(parser.parse_args([str(flag) for flag in flags]))


@pytest.fixture
def read(tmp_path):
    def read(config, tp=1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return from_flags("--model", tmp_path, "--tp", tp)

    return read


def gemms(shapes, groups):
    return [shape for shape in shapes if isinstance(shape, Shape) and shape.groups == groups]


def weights(shapes, groups=1):
    return {(shape.n, shape.k) for shape in gemms(shapes, groups)}


def test_deepseek_v3(read):
    attention = {(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)}
    mlp, expert = {(36864, 7168), (7168, 18432)}, {(4096, 7168), (7168, 2048)}
    shapes = read(DEEPSEEK_V3)
    assert (weights(shapes), weights(shapes, 256)) == (attention | mlp | expert, expert)
    assert {shape.m for shape in gemms(shapes, 1)} == set(TOKENS)
    assert {shape.m for shape in gemms(shapes, 256)} == {2**p for p in range(10)}
    assert len(shapes) == len(set(shapes))


def test_latent_compression_is_not_split(read):
    assert weights(read(DEEPSEEK_V3, 8)) >= {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
    assert weights(read(DEEPSEEK_V3 | {"q_lora_rank": None})) >= {(576, 7168), (24576, 7168)}


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (LLAMA, 1, {(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)}),
        (LLAMA, 4, {(1536, 4096), (4096, 1024), (7168, 4096), (4096, 3584)}),
        (LLAMA, 16, {(512, 4096), (4096, 256), (1792, 4096), (4096, 896)}),
        (QWEN3, 1, {(6144, 2560), (2560, 4096), (28672, 2560), (2560, 14336)}),
        (QWEN3_MOE, 1, {(5120, 2048), (2048, 4096)}),
    ],
)
def test_dense_layers(read, config, tp, expected):
    assert weights(read(config, tp)) == expected


@pytest.mark.parametrize(
    ("config", "tp", "sizes"),
    [
        (DEEPSEEK_V3, 8, [(256, 8, 7168, 256)]),
        (QWEN3_MOE, 1, [(128, 8, 2048, 768)]),
        (LLAMA, 1, []),
    ],
)
def test_expert_layers(read, config, tp, sizes):
    layers = [shape for shape in read(config, tp) if isinstance(shape, ExpertLayer)]
    assert layers == [ExpertLayer(tokens, *each) for each in sizes for tokens in TOKENS]


def test_qwen3_experts(read):
    assert weights(read(QWEN3_MOE, 2), 128) == {(768, 2048), (2048, 384)}
    assert (28672, 2048) in weights(read(QWEN3_MOE | {"mlp_only_layers": [0]}))


@pytest.mark.parametrize(
    ("config", "tp", "message"),
    [
        (LLAMA, 3, "--tp 3 does not divide num_attention_heads, which is 32"),
        (LLAMA, 0, "--tp is 0"),
        (LLAMA | {"intermediate_size": 1000}, 1, "the MLP down layer at --tp 1: k is 1000"),
        (LLAMA | {"hidden_size": None}, 1, "hidden_size is missing"),
        (LLAMA | {"hidden_size": 10**12}, 1, "the limit is 16777216"),
        ({"model_type": "resnet"}, 1, "hidden_size is missing"),
        ([], 1, "it holds no model's config"),
    ],
)
def test_a_bad_config_is_refused(read, config, tp, message):
    with pytest.raises(ShapeError, match=re.escape(message)):
        read(config, tp)


def test_flags_combine(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "more.csv").write_text("5x16x16\n1x6144x4096\n")
    shapes = from_flags("--shapes", tmp_path / "more.csv", "--model", tmp_path / "config.json")
    assert shapes[0] == Shape(5, 16, 16) and len(shapes) == 1 + 4 * len(TOKENS)
    assert from_flags() == []
    with pytest.raises(ShapeError, match="needs --model"):
        from_flags("--tp", 2)


def test_a_model_is_read_by_its_fields_whatever_its_name(read, capsys):
    expected = read(DEEPSEEK_V3, 8)
    assert read(DEEPSEEK_V3 | {"model_type": "kimi_k2"}, 8) == expected
    assert not capsys.readouterr().err
    nested = {"model_type": "new", "text_config": DEEPSEEK_V3 | {"model_type": "kimi_k2"}}
    assert read(nested | {"vision_config": {"hidden_size": 1152}}, 8) == expected
    assert "could not account for the vision encoder (vision_config)" in capsys.readouterr().err


def test_mxfp4_experts_are_padded_to_whole_blocks(read):
    stored = {"quantization_config": {"quant_method": "mxfp4"}, "moe_intermediate_size": 2880}
    layers = [shape for shape in read(QWEN3_MOE | stored, 4) if isinstance(shape, ExpertLayer)]
    assert {(layer.inner, layer.format) for layer in layers} == {(736, "mxfp4")}


FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
]


def weights_in_transformers(config):
    """(N, K, experts) of a model's layers, fused as engines fuse them. Narrow ones are routers."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config.get_text_config())
    found = set()
    for module in model.layers.modules():
        if hasattr(module, "_apply_gate"):
            stacks = (
                w.mT if module.is_transposed else w for w in (module.gate_up_proj, module.down_proj)
            )
            found |= {(*each.shape[1:], len(each)) for each in stacks}
        sizes = {
            n: m.weight.shape for n, m in module.named_children() if type(m) is torch.nn.Linear
        }
        for names in (names for names in FUSED if sizes.keys() >= set(names)):
            parts = [sizes.pop(name) for name in names]
            sizes[names] = sum(n for n, _ in parts), parts[0][1]
        found |= {(n, k, 1) for n, k in sizes.values() if n > 128}
    return found


@pytest.mark.parametrize(
    "model_type",
    [
        "qwen2",
        "qwen2_moe",
        "qwen3_next",
        "qwen3_5_moe",
        "mixtral",
        "mistral3",
        "gemma3",
        "phi3",
        "gpt_oss",
        "glm4_moe",
        "minimax_m2",
        "ernie4_5_moe",
        "starcoder2",
    ],
)
def test_the_shapes_are_those_of_transformers_own_model(read, capsys, model_type):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type)
    shapes = read(json.loads(config.to_json_string()))
    ours = {(each.n, each.k, each.groups) for each in shapes if isinstance(each, Shape)}
    assert ours == weights_in_transformers(config)
    assert "these weights" not in capsys.readouterr().err


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    ("model_type", "missed"),
    [("jetmoe", "self_attention.kv_proj (4096x2048)"), ("ctrl", "ffn.0 (8192x1280)")],
)
def test_it_names_the_weights_that_no_shape_covers(read, capsys, model_type, missed, tp):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type)
    read(json.loads(config.to_json_string()), tp)
    assert missed in capsys.readouterr().err


@pytest.mark.parametrize("config", [LLAMA, QWEN3_MOE, LLAMA | {"model_type": "unpublished"}])
def test_split_weights_and_unknown_models_raise_no_note(read, capsys, config):
    assert read(config, 4)
    assert "could not account" not in capsys.readouterr().err


def test_it_names_the_layers_that_it_cannot_derive(read, capsys):
    read(LLAMA | {"mamba_d_state": 16, "layer_types": ["attention", "sliding_attention", "odd"]})
    note = capsys.readouterr().err
    assert "for state-space layers (mamba_d_state); layers of type odd. Add their" in note


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 1e9},
        {"n_layer": 10**9},
        {"num_labels": 10**8},
        {"num_codebooks": 10**9},
        {"text_config": LLAMA | {"num_hidden_layers": 10**9}},
        {"vision_config": {"depth": 10**9}},
        {"intermediate_size": list(range(16, 10**6, 16))},
        {"per_layer_config": {i: {"head_dim": 16 * i} for i in range(1, 20_000)}},
        {
            "intermediate_size": list(range(16, 16_000, 16)),
            "per_layer_config": {i: {"head_dim": 16 * i} for i in range(1, 1000)},
        },
    ],
    ids=lambda changes: "+".join(changes),
)
def test_a_count_past_its_limit_is_refused_within_a_second(read, changes):
    start = time.process_time()
    with pytest.raises(ShapeError, match="the limit"):
        read(QWEN3 | changes)
    assert time.process_time() - start < 1


@pytest.mark.parametrize("size", [[16] * 2000, 2**25], ids=["list", "size"])
def test_a_nested_config_past_a_limit_is_refused_without_transformers(read, monkeypatch, size):
    """Its import alone takes seconds."""
    monkeypatch.setattr(model_config, "_defaults", pytest.fail)
    with pytest.raises(ShapeError, match=r"intermediate_size .*; the limit is"):
        read({"text_config": QWEN3 | {"model_type": "qwen3", "intermediate_size": size}})


@pytest.mark.parametrize(
    "choices",
    [
        {"hidden_act": "silu"},
        {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
        {"quantization_config": {"quant_method": "mxfp4"}},
        {"mlp_layer_types": ["dense", "sparse"], "layer_types": ["full_attention"] * 2},
    ],
    ids=lambda choices: next(iter(choices)),
)
def test_the_letter_case_of_a_choice_does_not_matter(read, capsys, choices):
    upper = re.sub(r'"[^"]*"(?=[],}])', lambda value: value[0].upper(), json.dumps(choices))
    model = QWEN3_MOE | {"model_type": "unknown"}
    assert json.loads(upper) != choices
    assert (read(model | json.loads(upper)), capsys.readouterr()) == (
        read(model | choices),
        capsys.readouterr(),
    )
