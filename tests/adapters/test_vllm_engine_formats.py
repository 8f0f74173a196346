"""Real vLLM engines on the GPU, each in its own process, on checkpoints in the served formats.

Starting an engine takes a minute, so run these tests side by side, with `-n 4`.
"""

import importlib.util
import json

import pytest
from support import engine_process, served_checkpoints
from support.engine_process import log_probabilities, side_by_side
from support.tensors import assert_same_bits
from support.tiny_models import load_plain, tiny_model, write_checkpoints

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
ON = {"OCTILE_VLLM": "1"}
QWEN = {"hidden_size": 512, "moe_intermediate_size": 256, "norm_topk_prob": True}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK = MLA | {"num_hidden_layers": 3, "n_group": 2, "topk_group": 2}
GPT_OSS = {  # four layers of gpt-oss-20b: so few that the experts' workspace counts
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}


def qwen(folder, layouts):
    """A checkpoint in this layout, or in one for each of its layers, and its twin in bfloat16."""
    model = tiny_model("qwen3_moe", **QWEN)
    return served_checkpoints.write(model, layouts, folder, share_scales=True)


def assert_as_close(checkpoint, mode, environment=ON, control=None, factor=1.1):
    """Octile is as close to transformers as stock vLLM is, on the same checkpoint or a control.

    The means of 2,000 and of 1,000 random errors themselves vary by a few percent.
    """
    checkpoints = checkpoint, control or checkpoint
    ours, _ = results = side_by_side(
        (log_probabilities, str(checkpoint[0]), mode, environment),
        (log_probabilities, str(checkpoints[1][0]), "eager", {}),
    )
    found, stock = (
        engine_process.distances(result, load_plain(twin).float())
        for result, (_, twin) in zip(results, checkpoints, strict=True)
    )
    print("in prefill and decode: {:.4f}, {:.4f}; stock {:.4f}, {:.4f}".format(*found, *stock))
    print(ours.log, sorted(ours.operators))
    assert ours.log[0].startswith("Octile runs") and "because" not in ours.log[0]
    assert all(a < factor * b for a, b in zip(found, stock, strict=True))
    return ours


@pytest.mark.parametrize(
    ("layouts", "mode"),
    [
        pytest.param("awq", "compiled", id="awq"),
        pytest.param("gptq", "eager", id="gptq"),
        pytest.param("int4", "graphs", id="int4"),
        pytest.param("modelopt_nvfp4", "compiled", id="nvfp4"),
        pytest.param(("channel", "tensor"), "compiled", id="fp8"),
    ],
)
def test_octile_is_as_close_to_transformers_as_vllms_own_kernels(layouts, mode, tmp_path):
    ours = assert_as_close(qwen(tmp_path, layouts), mode)
    assert ("norm_experts" in ours.operators) == (mode == "compiled")


def test_mx_is_as_close_as_fp8_whose_inputs_stock_vllm_casts_too(tmp_path):
    control = qwen(tmp_path / "fp8", ("channel", "tensor"))
    assert_as_close(qwen(tmp_path, ("mxfp8", "mxfp4")), "compiled", control=control)


def test_4_bit_results_are_batch_invariant(tmp_path):
    control = qwen(tmp_path / "int4", "int4")  # also uncast
    checkpoint = qwen(tmp_path, ("int4_zero_points", "nvfp4"))
    ours = assert_as_close(checkpoint, "eager", ON | {"VLLM_BATCH_INVARIANT": "1"}, control, 1.5)
    assert ours.is_batch_invariant


@pytest.mark.parametrize(
    ("family", "sizes", "layout", "operators"),
    [
        ("deepseek_v3", DEEPSEEK, "block", {"norm_linear", "norm_mlp", "norm_experts"}),
        ("gpt_oss", {"intermediate_size": 256}, "gpt_oss", {"norm_experts"}),
    ],
    ids=["deepseek_v3", "gpt_oss"],
)
def test_fused_steps_are_as_close_as_vllms_own(family, sizes, layout, operators, tmp_path):
    model = tiny_model(family, hidden_size=512, **sizes)
    uncast = ON | {"OCTILE_VLLM_CAST_INPUT": "0"}  # as stock vLLM runs MXFP4
    ours = assert_as_close(write_checkpoints(model, layout, tmp_path), "compiled", uncast)
    assert operators <= ours.operators


def test_experts_without_a_gate_are_as_close_as_vllms_own(tmp_path):
    checkpoint = served_checkpoints.write(tiny_model("nemotron_h"), "channel", tmp_path)
    assert {"norm_linear", "norm_experts"} <= assert_as_close(checkpoint, "compiled").operators


def test_4_bit_results_follow_the_weights_through_sleep_and_reloads(tmp_path):
    folder, _ = qwen(tmp_path, ("int4_zero_points", "nvfp4"))
    (after,) = side_by_side((engine_process.after_changes, str(folder), ON))
    assert (after["other"] - after["start"]).abs().mean() > 0.05
    assert_same_bits(after["sleep"], after["start"])
    assert_same_bits(after["back"], after["start"])


def test_a_small_gpt_oss_takes_no_more_memory_than_on_stock_vllm(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS))
    ours, stock = side_by_side(*((engine_process.peak_memory, str(tmp_path), e) for e in (ON, {})))
    print(f"gpt-oss: {ours.peak / 2**20:.0f} MiB at the peak, stock {stock.peak / 2**20:.0f}")
    assert "because" not in ours.log[0] and stock.log == []
    assert ours.peak <= 1.02 * stock.peak
