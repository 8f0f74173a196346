"""Whole models by the wall clock, in vLLM and in transformers: real sizes, and random weights."""

import copy
import functools
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import octile
from benchmarks.contenders import vllm_engine
from benchmarks.contest import Settings, in_turns
from benchmarks.report.results import BFLOAT16, OCTILE, VLLM, Row
from benchmarks.suites.modules import peak_bytes

_QWEN3: dict[str, Any] = {
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
_QWEN3_30B_A3B = _QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_8B = _QWEN3 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_key_value_heads": 8,
    "intermediate_size": 12288,
}
MODELS: dict[str, dict[str, Any]] = {"Qwen3-30B-A3B": _QWEN3_30B_A3B, "Qwen3-8B": _QWEN3_8B}
PREFILL_TOKENS, _PROMPT_TOKENS = 4096, 16
_VLLM_ROUNDS, _VLLM_NEW_TOKENS, _EAGER_NEW_TOKENS = 5, 128, 16
_VLLM_SETTINGS = {
    "load_format": "dummy",
    "max_model_len": PREFILL_TOKENS + 256,
    "max_num_batched_tokens": PREFILL_TOKENS,
    "kv_cache_memory_bytes": 2**30,
}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}


def vllm(settings: Settings) -> Iterator[Row]:
    """A block-FP8 model without the plugin and with it. Both engines start side by side."""
    routers = [f"model.layers.{index}.mlp.gate" for index in range(settings.model_layers)]
    config = _QWEN3_30B_A3B | {"num_hidden_layers": settings.model_layers}
    config["quantization_config"] = _BLOCK_FP8 | {"modules_to_not_convert": routers}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "config.json").write_text(json.dumps(config))
        spawn, engines, starts = multiprocessing.get_context("spawn"), {}, {}
        for name, switch in ((VLLM, "0"), (OCTILE, "1")):
            engines[name] = stack.enter_context(ProcessPoolExecutor(1, spawn))
            arguments = folder, "compiled", {"OCTILE_VLLM": switch}, _VLLM_SETTINGS
            starts[name] = engines[name].submit(vllm_engine.start, *arguments)
        for start in starts.values():
            start.result()

        def on(name: str, function: Callable[..., Any], *arguments: int) -> Any:
            return engines[name].submit(function, *arguments).result()

        def ms(*sizes: int) -> dict[str, float]:
            runs = {n: functools.partial(on, n, vllm_engine.seconds, *sizes) for n in engines}
            return {name: 1e3 * seconds for name, seconds in in_turns(runs, _VLLM_ROUNDS).items()}

        for name in engines:
            on(name, vllm_engine.draw_weights)
        yield _row("Kernels", {name: ", ".join(on(name, vllm_engine.kernels)) for name in engines})
        for batch in (1, 32):
            whole, first = (ms(batch, _PROMPT_TOKENS, new) for new in (1 + _VLLM_NEW_TOKENS, 1))
            steps = {name: (whole[name] - first[name]) / _VLLM_NEW_TOKENS for name in engines}
            yield _row(f"Decode at batch {batch}, ms a step", steps)
        yield _row(f"Prefill of {PREFILL_TOKENS:,} tokens, ms", ms(1, PREFILL_TOKENS, 1))


def transformers(settings: Settings) -> Iterator[Row]:
    """Eager models, in bfloat16 and converted."""
    for name in MODELS:
        yield from _eager_model(name, settings)


@torch.no_grad()
def _eager_model(label: str, settings: Settings) -> Iterator[Row]:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**MODELS[label], num_hidden_layers=settings.model_layers)
    with torch.device(settings.device):
        plain = AutoModelForCausalLM.from_config(config).eval()
        plain.get_input_embeddings().weight.normal_()  # so that tokens choose different experts
        tokens = torch.randint(config.vocab_size, (1, PREFILL_TOKENS))
    models = {BFLOAT16: plain, OCTILE: octile.nn.convert(copy.deepcopy(plain), ["lm_head"])}

    def generate(model: Any) -> None:
        lengths = {"min_new_tokens": _EAGER_NEW_TOKENS, "max_new_tokens": _EAGER_NEW_TOKENS}
        model.generate(tokens[:, :_PROMPT_TOKENS], do_sample=False, **lengths)

    def prefill(model: Any) -> None:
        model(tokens, logits_to_keep=1)

    def ms(step: Callable[[Any], None], count: int = 1) -> dict[str, float]:
        runs = {name: functools.partial(_seconds, step, model) for name, model in models.items()}
        return {n: 1e3 * s / count for n, s in in_turns(runs, settings.method.rounds).items()}

    def peak_gigabytes(model: Any) -> float:
        weights = sum(parameter.nbytes for parameter in model.parameters())
        return (weights + peak_bytes(lambda: prefill(model))) / 1e9

    yield _row(f"{label}: `generate` at batch 1, ms a token", ms(generate, _EAGER_NEW_TOKENS))
    yield _row(f"{label}: prefill of {PREFILL_TOKENS:,} tokens, ms", ms(prefill))
    peaks = {name: peak_gigabytes(model) for name, model in models.items()}
    yield _row(f"{label}: its peak memory with the weights, GB", peaks)


def _seconds(step: Callable[[Any], None], model: Any) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    step(model)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def _row(problem: str, figures: Mapping[str, float | str]) -> Row:
    """The baseline's figure comes first."""
    return {"problem": problem, "figures": figures}
