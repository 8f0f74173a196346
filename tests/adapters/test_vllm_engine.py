"""Real vLLM engines on the GPU, each in its own process, on checkpoints that Octile saved."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support.engine_process import log_probabilities
from support.tiny_models import tiny_model, write_checkpoints

import octile

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
ON = {"OCTILE_VLLM": "1"}
BOTH = ["OctileExperts", "OctileLinearKernel"]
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
def results(tmp_path_factory):
    """For each engine, a future of its results, and the float32 model of its checkpoint."""
    import transformers

    folders, references = {}, {}
    for format in ("block", "per_row"):
        model = octile.nn.convert(tiny_model("qwen3_moe", **QWEN), format=format)
        model.save_pretrained(folders.setdefault(format, tmp_path_factory.mktemp(format)))
        references[format] = dequantized(model, tiny_model("qwen3_moe", **QWEN).float())
    gpt_oss = tiny_model("gpt_oss", num_local_experts=8, hidden_size=512, intermediate_size=256)
    folders["gpt_oss"], wide = write_checkpoints(gpt_oss, "gpt_oss", tmp_path_factory.mktemp("mx"))
    references["gpt_oss"] = transformers.AutoModelForCausalLM.from_pretrained(wide).float()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(ENGINES), spawn) as pool:  # starting one takes most of a minute
        yield {
            name: (pool.submit(log_probabilities, str(folders[kind]), *rest), references[kind])
            for name, (kind, *rest) in ENGINES.items()
        }


@torch.no_grad()
def errors(results, name):
    """The mean distance from transformers' log-probabilities, in prefill and in decode."""
    future, reference = results[name]
    _, tokens, actual, _ = future.result()
    logits = reference(tokens).logits[:, :-1]
    distances = (logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0] - actual).abs()
    found = float(distances[:, :63].mean()), float(distances[:, 63:].mean())
    print(
        f"{name}: {found[0]:.4f} in prefill and {found[1]:.4f} in decode, on {future.result()[0]}"
    )
    return found


def test_octile_is_as_close_to_transformers_as_vllms_own_kernels(results):
    stock = errors(results, "stock")
    assert not any("Octile" in name for name in results["stock"][0].result()[0])
    for name in ("eager", "graphs", "compiled", "invariant"):
        assert results[name][0].result()[0] == BOTH
        # The means of 2,000 and of 1,000 random errors themselves vary by a few percent.
        assert all(a < 1.1 * b for a, b in zip(errors(results, name), stock, strict=True))
    assert results["invariant"][0].result()[3], "a request's results depend on its batch"
    assert results["gpt_oss"][0].result()[0] == ["OctileExperts"]
    assert not any("Octile" in name for name in results["per_row"][0].result()[0])
    for name in ("gpt_oss", "per_row"):  # other checkpoints, but with casts of the same precision
        assert all(a < 2 * b for a, b in zip(errors(results, name), stock, strict=True))
