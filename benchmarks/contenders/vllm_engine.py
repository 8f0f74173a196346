"""One vLLM engine in this process, with Octile's plugin or without."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads.models import SMALL_VOCABULARY

_SIZES = {"cudagraph_capture_sizes": [1, 32]}
MODES: dict[str, dict[str, Any]] = {
    "eager": {"enforce_eager": True},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", **_SIZES}},
    "compiled": {"compilation_config": _SIZES},
}
_engine: Any = None


def prepare(environment: dict[str, str]) -> None:
    """Call it before anything imports vLLM."""
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OCTILE_VLLM": "0"} | environment)


def start(folder: str, mode: str, environment: dict[str, str], settings: dict[str, Any]) -> None:
    global _engine
    prepare(environment)
    from vllm import LLM, ModelRegistry

    # Given the class itself, vLLM starts no second interpreter to inspect it.
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    _engine = LLM(
        folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.02,  # only a check at the start, since the cache's size is given
        **{"max_num_seqs": 32} | MODES[mode] | settings,
    )


def kernels() -> list[str]:
    """The classes that run the quantized linear layers and the experts."""

    def classes(model: torch.nn.Module) -> set[str]:
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        layers = [getattr(method, "moe_kernel", None) for method in methods]
        found = [getattr(method, "fp8_linear", None) for method in methods]
        found += [getattr(layer, "fused_experts", None) for layer in layers]
        return {type(each).__name__ for each in found if each is not None}

    return sorted(_engine.apply_model(classes)[0])


def generate(prompts: list[list[int]], new_tokens: int, **settings: Any) -> Any:
    from vllm import SamplingParams

    settings = {"temperature": 0} | settings
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, detokenize=False, **settings)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return _engine.generate(requests, sampling, use_tqdm=False)


def seconds(batch: int, prompt_tokens: int, new_tokens: int, **settings: Any) -> float:
    draw = torch.Generator().manual_seed(batch)
    prompts = torch.randint(SMALL_VOCABULARY, (batch, prompt_tokens), generator=draw).tolist()
    began = time.perf_counter()
    generate(prompts, new_tokens, **settings)
    return time.perf_counter() - began
