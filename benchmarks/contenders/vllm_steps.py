"""Starts an engine on random weights, and times its steps on the GPU, without the host's share."""

import collections
import fcntl
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.contenders import vllm_engine
from benchmarks.workloads.models import Config

PREFILL_TOKENS = 4096
_PROMPT_TOKENS, _DECODE_STEPS, _REPLAYS = 256, 24, 3


class Step(NamedTuple):
    us: float
    kernels: dict[str, float]  # the microseconds by which each moved the end of the step


def start(config: Config, switch: str, batches: tuple[int, ...], folder: Path) -> None:
    """Engines that start side by side have their folders in one parent."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    vllm_engine.prepare({"OCTILE_VLLM": switch})
    from vllm.model_executor.model_loader import dummy_loader

    load = dummy_loader.DummyModelLoader.load_model

    def load_alone(*args: Any, **kwargs: Any) -> Any:
        """Repacking experts takes some kernels tens of gigabytes for a moment."""
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            model = load(*args, **kwargs)
            torch.cuda.empty_cache()
        return model

    dummy_loader.DummyModelLoader.load_model = load_alone
    dummy_loader.initialize_single_dummy_weight = functools.partial(_draw, config["vocab_size"])
    settings = {
        "load_format": "dummy",
        "max_model_len": PREFILL_TOKENS + 256,
        "max_num_batched_tokens": PREFILL_TOKENS,
        "max_num_seqs": max(batches),
        "kv_cache_memory_bytes": 2**30,
        "compilation_config": {"cudagraph_capture_sizes": [*batches]},
    }
    vllm_engine.start(str(folder), "compiled", {"OCTILE_VLLM": switch}, settings)
    for batch in batches:  # some kernels are compiled when they are first used
        vllm_engine.seconds(batch, _PROMPT_TOKENS, 4)
    vllm_engine.seconds(1, PREFILL_TOKENS, 1)


def _draw(vocabulary: int, tensor: torch.Tensor, *_: Any, name: str = "", **__: Any) -> None:
    """vLLM's own dummy weights are so small that all tokens would choose the same experts."""
    data, is_scale = tensor.data, "scale" in name
    if data.dtype == torch.float8_e4m3fn and is_scale:
        data.view(torch.uint8).random_(0x50, 0x60)  # 8 to 30
    elif data.dtype == torch.float8_e4m3fn:
        for matrix in data.view(-1, *data.shape[-2:]):
            matrix.copy_(torch.empty_like(matrix, dtype=torch.bfloat16).normal_(0, 64))
    elif data.dtype == torch.uint8:  # E8M0 scales near 2^-10, or pairs of FP4 values
        data.random_(*((116, 119) if is_scale else (0, 256)))
    elif data.dtype == torch.int32 and data.dim() > 1 and not name.endswith(("shape", "idx")):
        data.view(torch.uint8).random_(0, 256).bitwise_or_(0x11)  # odd INT4 codes average 8
    elif not data.is_floating_point() or data.dim() == 0:
        return
    elif is_scale:
        data.fill_(2.0**-13 if data.dtype == torch.float32 else 2.0**-9)
    elif data.dim() == 1 or "bias" in name:
        data.fill_(name == "weight")  # only a norm's vector has that name
    else:
        data.normal_(0, 1 if len(data) == vocabulary else 0.01)


def decode(batch: int) -> Step:
    """Replays vLLM's CUDA graph of each step of a generation, and takes the median step."""
    replay = torch.cuda.CUDAGraph.replay
    samples: dict[Any, list[float]] = collections.defaultdict(list)
    profiles = {}

    def replay_and_time(graph: Any) -> None:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (began, ended):  # the first replays keep the GPU busy until the timed ones
            for _ in range(_REPLAYS):
                replay(graph)
            event.record()
        ended.synchronize()
        samples[graph].append(1e3 * began.elapsed_time(ended) / _REPLAYS)
        if len(samples[graph]) == _DECODE_STEPS // 2:
            profiles[graph] = _profile(lambda: replay(graph))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay_and_time):
        vllm_engine.seconds(batch, _PROMPT_TOKENS, _DECODE_STEPS, temperature=1)
    whole_batch = max(samples, key=lambda graph: len(samples[graph]))
    return Step(statistics.median(samples[whole_batch]), profiles[whole_batch].kernels)


def prefill() -> Step:
    steps = [_profile(lambda: vllm_engine.seconds(1, PREFILL_TOKENS, 1)) for _ in range(3)]
    return min(steps, key=lambda step: step.us)


def _profile(call: Callable[[], object]) -> Step:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_gpu = [each for each in profile.events() if each.device_type.name == "CUDA"]
    return busy_time([(each.time_range.start, each.time_range.end, each.name) for each in on_gpu])


def busy_time(spans: list[tuple[float, float, str]]) -> Step:
    """For each kernel's start, end and name. Where kernels overlap, that time counts once."""
    shares: dict[str, float] = collections.defaultdict(float)
    reached = 0.0
    for began, ended, name in sorted(spans):
        shares[name] += max(0, ended - max(began, reached))
        reached = max(reached, ended)
    return Step(sum(shares.values()), dict(shares))
