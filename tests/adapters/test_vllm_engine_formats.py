"""Real vLLM engines on the GPU, each in its own process, on checkpoints in the served formats."""

import importlib.util
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from support import engine_process, served_checkpoints
from support.tensors import assert_same_bits
from support.tiny_models import load_plain, tiny_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
ON = {"OCTILE_VLLM": "1"}
QWEN = {"hidden_size": 512, "moe_intermediate_size": 256, "norm_topk_prob": True}
# The checkpoint's layout, or one for each of its two layers, and the mode of Octile's engine.
COMPARED = {
    "awq": ("awq", "compiled"),
    "gptq": ("gptq", "eager"),
    "int4": (("int4", "int4_zero_points"), "graphs"),
    "nvfp4": ("modelopt_nvfp4", "compiled"),
    "fp8": (("channel", "tensor"), "compiled"),
}
OTHERS = {"mx": ("mxfp8", "mxfp4"), "uncast": ("int4_zero_points", "nvfp4")}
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


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A function that waits for an engine's results, and each checkpoint's twin in bfloat16."""
    gpt_oss, run = tmp_path_factory.mktemp("gpt_oss"), engine_process.log_probabilities
    (gpt_oss / "config.json").write_text(json.dumps(GPT_OSS))
    folders, twins = {}, {}
    for name, layouts in ({name: pair[0] for name, pair in COMPARED.items()} | OTHERS).items():
        model, folder = tiny_model("qwen3_moe", **QWEN), tmp_path_factory.mktemp(name)
        quantized, twins[name] = served_checkpoints.write(model, layouts, folder, share_scales=True)
        folders[name] = str(quantized)
    jobs = {name: (run, folders[name], mode, ON) for name, (_, mode) in COMPARED.items()}
    jobs |= {f"{name}_stock": (run, folders[name], "eager", {}) for name in COMPARED}
    jobs |= {
        "mx": (run, folders["mx"], "compiled", ON),
        "uncast": (run, folders["uncast"], "eager", ON | {"VLLM_BATCH_INVARIANT": "1"}),
        "changes": (engine_process.after_changes, folders["uncast"], ON),
        "memory": (engine_process.peak_memory, str(gpt_oss), ON),
        "memory_stock": (engine_process.peak_memory, str(gpt_oss), {}),
    }
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        futures = {name: pool.submit(*job) for name, job in jobs.items()}
        yield lambda name: futures[name].result(), twins


def errors(engines, name):
    """The mean distance from transformers' log-probabilities, in prefill and in decode."""
    result, twin = engines[0](name), engines[1][name.removesuffix("_stock")]
    found = engine_process.distances(result, load_plain(twin).float())
    print(f"{name}: {found[0]:.4f} in prefill and {found[1]:.4f} in decode; {result.log}")
    if not name.endswith("_stock"):
        assert result.log[0].startswith("Octile runs") and "because" not in result.log[0]
    return found


def assert_as_close(engines, name, control, factor):
    pairs = zip(errors(engines, name), errors(engines, control), strict=True)
    assert all(ours < factor * stock for ours, stock in pairs)


def test_a_small_gpt_oss_takes_no_more_memory_than_on_stock_vllm(engines):
    ours, stock = engines[0]("memory"), engines[0]("memory_stock")
    print(f"gpt-oss: {ours.peak / 2**20:.0f} MiB at the peak, stock {stock.peak / 2**20:.0f}")
    assert "because" not in ours.log[0] and stock.log == []
    assert ours.peak <= 1.02 * stock.peak


@pytest.mark.parametrize("name", ["gptq", "int4", "awq", "nvfp4", "fp8"])
def test_octile_is_as_close_to_transformers_as_vllms_own_kernels(engines, name):
    # The means of 2,000 and of 1,000 random errors themselves vary by a few percent.
    assert_as_close(engines, name, f"{name}_stock", 1.1)


def test_mx_is_as_close_as_fp8_whose_inputs_stock_vllm_casts_too(engines):
    assert_as_close(engines, "mx", "fp8_stock", 1.1)


def test_4_bit_results_are_batch_invariant(engines):
    assert engines[0]("uncast").is_batch_invariant
    assert_as_close(engines, "uncast", "int4_stock", 1.5)  # another checkpoint, also uncast


def test_4_bit_results_follow_the_weights_through_sleep_and_reloads(engines):
    after = engines[0]("changes")
    assert (after["other"] - after["start"]).abs().mean() > 0.05
    assert_same_bits(after["sleep"], after["start"])
    assert_same_bits(after["back"], after["start"])
