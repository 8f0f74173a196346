"""Real vLLM engines on the GPU, each in its own process, on checkpoints that Octile saved."""

import functools
import importlib.util
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import engine_process
from support.tensors import assert_same_bits
from support.tiny_models import tiny_model, write_checkpoints

import octile

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
ON = {"OCTILE_VLLM": "1"}
SPAWN = multiprocessing.get_context("spawn")
BOTH = ["OctileExperts", "OctileFp8Kernel"]
QWEN = {"hidden_size": 512, "num_experts": 16, "moe_intermediate_size": 256, "norm_topk_prob": True}
ENGINES = {
    "stock": ("block", "eager", {}),
    "eager": ("block", "eager", ON),
    "graphs": ("block", "graphs", ON),
    "compiled": ("block", "compiled", ON),
    "invariant": ("block", "eager", ON | {"VLLM_BATCH_INVARIANT": "1"}),
    "per_row": ("per_row", "eager", ON),
    "gpt_oss": ("gpt_oss", "graphs", ON),
}
DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 3,  # a random router would turn rounding errors into other experts
    "topk_method": "noaux_tc",
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}


def dequantized(model, like):
    """`like`, with the values of the converted model's weights."""
    for name, layer in model.named_modules():
        if isinstance(layer, octile.nn.Linear):
            like.get_submodule(name).weight.data = layer.dequantize()
        elif isinstance(layer, octile.nn.Experts):
            stacks = like.get_submodule(name).gate_up_proj, like.get_submodule(name).down_proj
            for stack, pair in zip(stacks, layer.quantized_weights(), strict=True):
                stack.data = octile.dequantize(pair, torch.float32)
    return like


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """A function that waits for an engine's results, and each checkpoint's model in float32."""
    import transformers

    folders, references = {}, {}
    for format in ("block", "per_row"):
        model = octile.nn.convert(tiny_model("qwen3_moe", **QWEN), format=format)
        model.save_pretrained(folders.setdefault(format, tmp_path_factory.mktemp(format)))
        references[format] = dequantized(model, tiny_model("qwen3_moe", **QWEN).float())
    gpt_oss = tiny_model("gpt_oss", num_local_experts=8, hidden_size=512, intermediate_size=256)
    folders["gpt_oss"], wide = write_checkpoints(gpt_oss, "gpt_oss", tmp_path_factory.mktemp("mx"))
    references["gpt_oss"] = transformers.AutoModelForCausalLM.from_pretrained(wide).float()
    jobs = {}
    for kind in ("block", "gpt_oss"):
        jobs[f"{kind}_changes"] = (engine_process.after_changes, str(folders[kind]), ON)
    for name, (kind, *rest) in ENGINES.items():
        jobs[name] = (engine_process.log_probabilities, str(folders[kind]), *rest)
    with ProcessPoolExecutor(len(jobs), SPAWN) as pool:  # starting one takes most of a minute
        futures = {name: pool.submit(*job) for name, job in jobs.items()}
        yield lambda name: futures[name].result(), references


def errors(engines, name):
    """The mean distance from transformers' log-probabilities, in prefill and in decode."""
    results, references = engines
    result = results(name)
    found = engine_process.distances(result, references[ENGINES[name][0]])
    print(f"{name}: {found[0]:.4f} in prefill and {found[1]:.4f} in decode, on {result.kernels}")
    return found


def test_octile_is_as_close_to_transformers_as_vllms_own_kernels(engines):
    results, stock = engines[0], errors(engines, "stock")
    assert not any("Octile" in name for name in results("stock").kernels)
    for name in ("eager", "graphs", "compiled", "invariant"):
        assert results(name).kernels == BOTH
        # The means of 2,000 and of 1,000 random errors themselves vary by a few percent.
        assert all(a < 1.1 * b for a, b in zip(errors(engines, name), stock, strict=True))
    assert results("invariant").is_batch_invariant
    assert results("gpt_oss").kernels == ["OctileExperts"]
    assert "OctileExperts" in results("per_row").kernels
    for name in ("gpt_oss", "per_row"):  # other checkpoints, but with casts of the same precision
        assert all(a < 2 * b for a, b in zip(errors(engines, name), stock, strict=True))


def test_an_engine_logs_one_line(engines):
    results, _ = engines
    for name in ("eager", "per_row"):
        (line,) = results(name).log
        assert line.startswith("Octile runs 9") and line.endswith("% is not quantized")
    assert results("stock").log == []


@pytest.mark.parametrize("kind", ["block", "gpt_oss"])
def test_results_follow_the_weights_through_sleep_and_reloads(engines, kind):
    after = engines[0](f"{kind}_changes")
    assert (after["other"] - after["start"]).abs().mean() > 0.05
    assert_same_bits(after["sleep"], after["start"])
    assert_same_bits(after["back"], after["start"])
    if kind == "block":
        assert_same_bits(after["loaded"], after["other"])


def test_deepseek_v4_gives_the_results_of_stock_vllm(tmp_path):
    """Stock vLLM with other scales in its casts shows how far rounding alone moves the results."""
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V4))
    environments = ON, {}, {"VLLM_USE_DEEP_GEMM_E8M0": "0"}
    with ProcessPoolExecutor(3, SPAWN) as pool:
        run = functools.partial(engine_process.deepseek_v4, str(tmp_path))
        ours, stock, control = pool.map(run, environments)
    assert ours.kernels == BOTH and "the model multiplies their weights itself" in ours.log[0]
    assert ours.values.isfinite().all()
    expected = stock.values[:, :63]  # of the prompts, which all engines share
    distance, rounding = (
        float((r.values[:, :63] - expected).abs().mean()) for r in (ours, control)
    )
    spread = float(expected.std())
    print(
        f"DeepSeek-V4: {distance:.4f} from stock, the control {rounding:.4f}, spread {spread:.4f}"
    )
    assert distance < 1.5 * rounding
    assert distance < 0.2 * spread  # unrelated results are 1.1 times the spread apart
