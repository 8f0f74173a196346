"""Whole models in transformers by the wall clock: real sizes, and random weights."""

import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import octile
from benchmarks.contest import Settings, in_turns
from benchmarks.report.results import BFLOAT16, OCTILE, Row
from benchmarks.suites.modules import peak_bytes
from benchmarks.workloads.models import QWEN3_8B, QWEN3_30B_A3B, Config

MODELS: dict[str, Config] = {"Qwen3-30B-A3B": QWEN3_30B_A3B, "Qwen3-8B": QWEN3_8B}
PREFILL_TOKENS, _PROMPT_TOKENS, _EAGER_NEW_TOKENS = 4096, 16, 16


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
