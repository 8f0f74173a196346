"""Real vLLM engines without the plugin and with it, each in a process of its own."""

import functools
import itertools
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.contenders import vllm_engine, vllm_steps
from benchmarks.contenders.vllm_steps import PREFILL_TOKENS
from benchmarks.contest import Settings, in_turns
from benchmarks.report.results import OCTILE, VLLM, Row
from benchmarks.workloads import models

_SWITCHES = {VLLM: "0", OCTILE: "1"}
_BATCHES, _WHOLE_MODEL_BATCHES = (1, 16, 64), (1, 32)
_MODELS_AT_ONCE = 4  # their eight engines fit an H100
_ROUNDS, _PROMPT_TOKENS, _NEW_TOKENS = 5, 16, 128

# Runs a function in an engine's process, and raises the error of a start that failed.
Engine = Callable[..., Any]


@contextmanager
def _started(
    configs: Mapping[str, models.Config], batches: tuple[int, ...]
) -> Iterator[dict[str, dict[str, Engine]]]:
    """Each model's two engines, once all have started and the card is idle."""

    def call(process: Any, start: Any, function: Callable[..., Any], *arguments: int) -> Any:
        start.result()
        return process.submit(function, *arguments).result()

    engines: dict[str, dict[str, Engine]] = {model: {} for model in configs}
    processes, starts = [], []
    with tempfile.TemporaryDirectory() as parent:
        try:
            for model, (name, switch) in itertools.product(configs, _SWITCHES.items()):
                processes.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                arguments = configs[model], switch, batches, Path(parent, f"{model}-{switch}")
                starts.append(processes[-1].submit(vllm_steps.start, *arguments))
                engines[model][name] = functools.partial(call, processes[-1], starts[-1])
            wait(starts)
            yield engines
        finally:
            with ThreadPoolExecutor() as threads:  # each takes seconds to end
                threads.map(lambda process: process.shutdown(), processes)


def decoder_layers(settings: Settings) -> Iterator[Row]:
    """The GPU's time for a step, over the number of layers."""
    names = settings.models or tuple(models.SERVED)
    for first in range(0, len(names), _MODELS_AT_ONCE):
        configs = {name: models.SERVED[name] for name in names[first : first + _MODELS_AT_ONCE]}
        with _started(configs, _BATCHES) as engines:
            for model, config in configs.items():
                yield from _steps(model, config["num_hidden_layers"], engines[model])


def _steps(model: str, layers: int, engines: Mapping[str, Engine]) -> Iterator[Row]:
    calls: dict[str, Any] = {f"Decode at batch {n}": (vllm_steps.decode, n) for n in _BATCHES}
    calls[f"Prefill of {PREFILL_TOKENS:,} tokens"] = (vllm_steps.prefill,)
    for step, call in calls.items():
        row: Row = {"problem": model, "step": step, "us": {}, "kernels": {}, "failures": {}}
        for name, engine in engines.items():
            try:
                us, kernels = engine(*call)
            except Exception as error:  # the other models are still worth their start
                row["failures"][name] = f"{type(error).__name__}: {error}"
                continue
            row["us"][name] = us / layers
            row["kernels"][name] = {kernel: share / layers for kernel, share in kernels.items()}
        yield row


def whole_model(settings: Settings) -> Iterator[Row]:
    """A block-FP8 model by the wall clock, with its output head and the engine's own work."""
    config = models.QWEN3_30B_A3B | {"num_hidden_layers": settings.model_layers}
    config["quantization_config"] = models.block_fp8(settings.model_layers)
    with _started({"model": config}, _WHOLE_MODEL_BATCHES) as started:
        engines = started["model"]

        def ms(*sizes: int) -> dict[str, float]:
            runs = {
                n: functools.partial(e, vllm_engine.seconds, *sizes) for n, e in engines.items()
            }
            return {name: 1e3 * seconds for name, seconds in in_turns(runs, _ROUNDS).items()}

        kernels = {name: ", ".join(engine(vllm_engine.kernels)) for name, engine in engines.items()}
        yield {"problem": "Kernels", "figures": kernels}
        for batch in _WHOLE_MODEL_BATCHES:
            whole, first = (ms(batch, _PROMPT_TOKENS, new) for new in (1 + _NEW_TOKENS, 1))
            steps = {name: (whole[name] - first[name]) / _NEW_TOKENS for name in engines}
            yield {"problem": f"Decode at batch {batch}, ms a step", "figures": steps}
        prefill = ms(1, PREFILL_TOKENS, 1)
        yield {"problem": f"Prefill of {PREFILL_TOKENS:,} tokens, ms", "figures": prefill}
