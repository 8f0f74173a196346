"""A block-FP8 Qwen3-30B-A3B in vLLM, with Octile's plugin and without."""

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.contenders import vllm_engine
from benchmarks.report.results import OCTILE, VLLM
from benchmarks.suites.models import PREFILL_TOKENS, QWEN3_30B_A3B

_ROUNDS, _PROMPT_TOKENS, _NEW_TOKENS = 5, 16, 128
_SWITCHES = {VLLM: "0", OCTILE: "1"}
_SETTINGS = {
    "load_format": "dummy",
    "max_model_len": PREFILL_TOKENS + 256,
    "max_num_batched_tokens": PREFILL_TOKENS,
    "kv_cache_memory_bytes": 2**30,
}


def run(layers: int) -> list[dict[str, str]]:
    """Both engines start side by side, and then take turns."""
    routers = [f"model.layers.{index}.mlp.gate" for index in range(layers)]
    stored = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    config = QWEN3_30B_A3B | {"num_hidden_layers": layers}
    config["quantization_config"] = stored | {"modules_to_not_convert": routers}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "config.json").write_text(json.dumps(config))
        spawn = multiprocessing.get_context("spawn")
        engines = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in _SWITCHES}
        starts = {
            name: engines[name].submit(
                vllm_engine.start, folder, "compiled", {"OCTILE_VLLM": switch}, _SETTINGS
            )
            for name, switch in _SWITCHES.items()
        }
        lines = [{"": "Start-up, s"} | {name: f"{s.result():.0f}" for name, s in starts.items()}]

        def on_each(function: Callable[..., Any], *arguments: int) -> dict[str, Any]:
            return {name: e.submit(function, *arguments).result() for name, e in engines.items()}

        def medians(*sizes: int) -> dict[str, float]:
            _, *turns = [on_each(vllm_engine.seconds, *sizes) for _ in range(1 + _ROUNDS)]
            return {name: statistics.median(turn[name] for turn in turns) for name in engines}

        on_each(vllm_engine.draw_weights)
        lines.append(
            {"": "Kernels"} | {n: ", ".join(k) for n, k in on_each(vllm_engine.kernels).items()}
        )
        for batch in (1, 32):
            whole, first = (medians(batch, _PROMPT_TOKENS, new) for new in (1 + _NEW_TOKENS, 1))
            steps = {name: (whole[name] - first[name]) / _NEW_TOKENS for name in engines}
            lines.append(_line(f"Decode at batch {batch}, ms a step", steps))
        lines.append(
            _line(f"Prefill of {PREFILL_TOKENS:,} tokens, ms", medians(1, PREFILL_TOKENS, 1))
        )
    return lines


def _line(label: str, seconds: dict[str, float]) -> dict[str, str]:
    cells = {name: f"{1e3 * each:.2f}" for name, each in seconds.items()}
    return {"": label} | cells | {"Speedup": f"{seconds[VLLM] / seconds[OCTILE]:.2f}x"}
