"""Real vLLM's loader gives its layers the values that Octile's layers held when they were saved.

Each checkpoint is compared with one of the same values in bfloat16, as vLLM loads both.
"""

import importlib.util

import pytest
import torch
from support.tensors import relative_error
from support.tiny_models import (
    FAMILIES,
    assert_same_model,
    dequantized_twin,
    rewrite,
    tiny_model,
    tiny_qwen3_vl_moe,
    write_checkpoints,
    write_modelopt,
)

import octile

if not importlib.util.find_spec("vllm") or torch.cuda.is_available():
    pytest.skip("it needs vLLM on the CPU, as .ci/check-vllm runs it", allow_module_level=True)

from support import vllm_loader

PACKING_ERROR = 1e-3  # a layer rounds the tiniest elements of MXFP8, which the file has exactly
SMOL_LM = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
# Each rank's rows are whole blocks. vLLM refuses other splits, of any block-FP8 checkpoint.
FOR_TWO_RANKS = {"num_key_value_heads": 4, "moe_intermediate_size": 256, "intermediate_size": 256}


def read_by_vllm(model, folder, ranks=1):
    """Checks every rank's values. Returns the last parts of the names of the quantized layers."""
    model.save_pretrained(folder / "saved")
    dequantized_twin(model).save_pretrained(folder / "twin")
    if model.config.model_type == "qwen3_vl_moe":  # as it is published
        rewrite(
            folder / "twin",
            lambda t: t.update({k: t[k].mT.contiguous() for k in t if ".experts." in k}),
        )
    for rank in range(ranks):
        loaded, twin = (vllm_loader.load(folder / name, rank, ranks) for name in ("saved", "twin"))
        (actual, quantized), (expected, _) = map(vllm_loader.values_of, (loaded, twin))
        assert actual.keys() == expected.keys()
        for key, values in expected.items():
            ours = actual[key][tuple(map(slice, values.shape))]  # vLLM pads some experts
            assert torch.equal(ours, values) or relative_error(ours, values) < PACKING_ERROR, key
    return {key.split(".")[-2] for key in quantized}


@pytest.mark.parametrize("format", ["block", "per_row"])
@pytest.mark.parametrize(
    "family",
    [*FAMILIES, "phi3", "jamba", "llama4_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"],
)
def test_each_family(family, format, tmp_path):
    model = octile.nn.convert(tiny_model(family), format=format)
    assert "o_proj" in read_by_vllm(model, tmp_path)


@pytest.mark.parametrize("format", ["per_tensor", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_each_format(family, format, tmp_path):
    quantized = read_by_vllm(octile.nn.convert(tiny_model(family), format=format), tmp_path)
    assert (
        "routed_experts" if family == "gpt_oss" and format == "mxfp4" else "qkv_proj"
    ) in quantized


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        *((name, 1) for name in ("mixtral", "deepseek_v3", "gpt_oss", "phi3", "qwen3_5_moe_text")),
        *(("llama", 2), ("qwen2_moe", 1), ("qwen3_moe", 2)),
    ],
)
def test_four_bits(family, ranks, format, tmp_path):
    """v_proj needs another global scale than q_proj, and up_proj another than gate_proj."""
    model = tiny_model(family, **(FOR_TWO_RANKS if ranks > 1 else {}))
    for name, parameter in model.named_parameters():
        if name.endswith(("v_proj.weight", ".up_proj.weight")):
            parameter.data *= 0.2
    quantized = read_by_vllm(octile.nn.convert(model, format=format), tmp_path, ranks)
    has_experts = family not in ("llama", "phi3", "gpt_oss")
    assert "o_proj" in quantized and ("routed_experts" in quantized) == has_experts
    assert family == "deepseek_v3" or "qkv_proj" in quantized


@pytest.mark.parametrize("family", ["falcon_mamba", "zamba2"])
def test_a_model_that_vllm_takes_only_unquantized(family, tmp_path):
    model = octile.nn.convert(tiny_model(family))
    assert not read_by_vllm(model, tmp_path)
    assert_same_model(octile.hf.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", SMOL_LM, {"down_proj"}),
        ("llama", {"num_key_value_heads": 1}, {"o_proj", "gate_up_proj", "down_proj"}),
        ("llama", {"intermediate_size": 320}, {"qkv_proj", "o_proj"}),
        ("phi3", {"num_key_value_heads": 1}, {"o_proj", "gate_up_proj", "down_proj"}),
    ],
)
def test_projections_that_would_share_a_block(family, changes, expected, tmp_path):
    assert read_by_vllm(octile.nn.convert(tiny_model(family, **changes)), tmp_path) == expected


@pytest.mark.parametrize("format", ["block", "per_row"])
def test_a_joined_weight_of_which_one_part_was_skipped(format, tmp_path):
    model = octile.nn.convert(tiny_model("llama"), ["k_proj", "up_proj"], format=format)
    assert read_by_vllm(model, tmp_path) == {"o_proj", "down_proj"}


@pytest.mark.parametrize(
    "family", ["llama", "qwen3_moe", "qwen3_next", "qwen3_5_text", "deepseek_v3"]
)
def test_two_ranks(family, tmp_path):
    model = octile.nn.convert(
        tiny_model(
            family, **FOR_TWO_RANKS, v_head_dim=96 + 32, qk_nope_head_dim=128, qk_rope_head_dim=64
        )
    )
    assert "o_proj" in read_by_vllm(model, tmp_path, ranks=2)


@pytest.mark.parametrize("format", ["block", "per_row"])
def test_experts_that_the_source_holds_stacked(format, tmp_path):
    tiny_model("qwen3_5_moe_text").save_pretrained(tmp_path, save_original_format=False)
    model = octile.hf.from_pretrained(tmp_path, format=format)
    assert "routed_experts" in read_by_vllm(model, tmp_path)


@pytest.mark.parametrize("format", ["block", "per_row"])
def test_a_multimodal_model_whose_experts_vllm_reads_transposed(format, tmp_path):
    tiny_qwen3_vl_moe().save_pretrained(tmp_path)
    model = octile.hf.from_pretrained(tmp_path, format=format)
    assert "o_proj" in read_by_vllm(model, tmp_path)
    assert_same_model(octile.hf.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    "layout", ["block", "per_row", "mxfp4", "modelopt", "int4_zero_points", "gptq_symmetric", "awq"]
)
def test_a_published_checkpoint_with_a_merged_adapter(layout, tmp_path):
    peft = pytest.importorskip("peft")
    if layout == "modelopt":
        source, _ = write_modelopt(tiny_model("llama"), "FP8_PER_CHANNEL_PER_TOKEN", tmp_path)
    else:
        source, _ = write_checkpoints(tiny_model("llama"), layout, tmp_path)
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(octile.hf.from_pretrained(source), settings).merge_and_unload()
    assert read_by_vllm(model, tmp_path) == {"o_proj", "gate_up_proj", "down_proj"}


def test_a_published_checkpoint_that_vllm_misreads_is_not_passed_on(tmp_path):
    source, _ = write_checkpoints(tiny_model("llama", **SMOL_LM), "block", tmp_path)
    assert read_by_vllm(octile.hf.from_pretrained(source), tmp_path) == {"down_proj"}
