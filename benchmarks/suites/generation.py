"""Eager models of transformers, converted and in bfloat16."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import octile
from benchmarks.report.results import BFLOAT16, OCTILE
from benchmarks.suites.models import PREFILL_TOKENS, QWEN3_8B, QWEN3_30B_A3B

_ROUNDS, _PROMPT_TOKENS, _NEW_TOKENS = 7, 16, 16


def run(layers: int) -> list[dict[str, str]]:
    models = {"Qwen3-30B-A3B": QWEN3_30B_A3B, "Qwen3-8B": QWEN3_8B}
    return [
        {"Model": name} | line
        for name, sizes in models.items()
        for line in measure(sizes | {"num_hidden_layers": layers})
    ]


@torch.no_grad()
def measure(sizes: Mapping[str, Any], device: str = "cuda") -> Iterator[dict[str, str]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes)).eval()
        plain.get_input_embeddings().weight.normal_()  # so that tokens choose different experts
        tokens = torch.randint(sizes["vocab_size"], (1, PREFILL_TOKENS))
    models = {BFLOAT16: plain, OCTILE: octile.nn.convert(copy.deepcopy(plain), ["lm_head"])}

    def generate(model: Any) -> None:
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        model.generate(tokens[:, :_PROMPT_TOKENS], do_sample=False, **lengths)

    def prefill(model: Any) -> None:
        model(tokens, logits_to_keep=1)

    yield _line("`generate` at batch 1, ms a token", _ms(generate, models, _NEW_TOKENS))
    yield _line(f"Prefill of {PREFILL_TOKENS:,} tokens, ms", _ms(prefill, models))
    peaks = {name: _peak_gigabytes(functools.partial(prefill, m), m) for name, m in models.items()}
    yield _line("Its peak memory with the weights, GB", peaks)


def _ms(step: Callable[[Any], None], models: Mapping[str, Any], count: int = 1) -> dict[str, float]:
    def timed(model: Any) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        step(model)
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3 / count

    _, *turns = [{name: timed(m) for name, m in models.items()} for _ in range(1 + _ROUNDS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in models}


def _peak_gigabytes(step: Callable[[], None], model: torch.nn.Module) -> float:
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - sum(p.nbytes for p in model.parameters())
    step()
    return (torch.cuda.max_memory_allocated() - others) / 1e9


def _line(label: str, values: dict[str, float]) -> dict[str, str]:
    cells = {name: f"{value:.1f}" for name, value in values.items()}
    return {"": label} | cells | {"Ratio": f"{values[BFLOAT16] / values[OCTILE]:.2f}x"}
