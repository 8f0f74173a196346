"""What a test asks of a vLLM engine, in that engine's process."""

import importlib.util
import itertools
import logging
import os
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.contenders import vllm_engine

SETTINGS = {"max_model_len": 256, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**27}
PROMPTS = torch.randint(3, 256, (32, 64), generator=torch.Generator().manual_seed(0)).tolist()


def start(folder, mode, environment, **settings):
    """Returns the list that receives the plugin's log lines."""
    lines = []  # through a filter, since vLLM removes handlers when it sets its logging up
    logging.getLogger("vllm.octile").addFilter(lambda line: not lines.append(line.getMessage()))
    vllm_engine.start(folder, mode, environment, SETTINGS | settings)
    return lines


def run(prompts=PROMPTS):
    """The sequences with 32 more tokens, and the log-probability of each token but the first."""
    sequences, values = [], []
    for result in vllm_engine.generate(prompts, 32, logprobs=0, prompt_logprobs=0):
        sequences.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        values.append([s[token].logprob for s, token in zip(steps, sequences[-1][1:], strict=True)])
    return torch.tensor(sequences), torch.tensor(values)


def log_probabilities(folder, mode, environment, **settings):
    """Each further size of batch makes vLLM compile kernels, so it runs only those that count."""
    log = start(folder, mode, environment, **settings)
    tokens, values = run()
    return types.SimpleNamespace(
        kernels=vllm_engine.kernels(),
        operators=_octile_operators() if mode == "compiled" else set(),
        log=log,
        tokens=tokens,
        values=values,
        alone=run(PROMPTS[:1])[1] if "VLLM_BATCH_INVARIANT" in environment else None,
    )


def _octile_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        vllm_engine.generate(PROMPTS[:2], 1)  # too many tokens for a CUDA graph
    names = {event.name for event in profile.events()}
    return {name.removeprefix("octile::") for name in names if name.startswith("octile::")}


def after_changes(folder, mode, environment):
    """The log-probabilities after each step of a trainer that updates the engine's weights."""
    # vLLM checks that sleeping frees memory on the card, where other engines take some meanwhile.
    start(folder, mode, environment, enable_sleep_mode=True, kv_cache_memory_bytes=2**32)
    engine, results = vllm_engine._engine, {"start": run()[1]}
    original = [
        item for path in Path(folder).glob("*.safetensors") for item in load_file(path).items()
    ]
    halved = [(name, _halved(t) if "scale" in name and t.dim() > 1 else t) for name, t in original]
    for level, name, weights in ((1, "sleep", None), (2, "other", halved), (2, "back", original)):
        engine.sleep(level)
        engine.wake_up()
        if weights:
            engine.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        results[name] = run()[1]
    if all(tensor.is_floating_point() for _, tensor in original):  # packed weights refuse this
        engine.apply_model(lambda model: model.load_weights(iter(halved)))
        results["loaded"] = run()[1]
    return results


def _halved(scale):
    return (scale.float() / 2).to(scale.dtype) if scale.is_floating_point() else scale - 1


def peak_memory(folder, mode, environment):
    """The most bytes that PyTorch held, from the start through a batch of 8,128 tokens."""
    log = start(folder, mode, environment, load_format="dummy", max_num_batched_tokens=8192)
    vllm_engine.generate([(prompt * 4)[:-2] for prompt in PROMPTS], 2)
    return types.SimpleNamespace(peak=torch.cuda.max_memory_allocated(), log=log)


@torch.no_grad()
def distances(result, reference):
    """The mean distance from a model's log-probabilities, in prefill and in decode."""
    logits = reference(result.tokens).logits[:, :-1]
    expected = logits.log_softmax(-1).gather(2, result.tokens[:, 1:, None])[..., 0]
    errors, prompt = (expected - result.values).abs(), len(PROMPTS[0]) - 1
    return float(errors[:, :prompt].mean()), float(errors[:, prompt:].mean())


def deepseek_v4(folder, mode, environment):
    """`log_probabilities` of a DeepSeek-V4 that has only a config, with random weights."""
    os.environ.update(environment)  # before vLLM's modules read it
    from vllm.model_executor.model_loader import dummy_loader
    from vllm.models.deepseek_v4 import compressor
    from vllm.models.deepseek_v4.nvidia import model

    seeds = itertools.count()

    def draw(tensor, name):
        """vLLM's own dummy weights are so small that every activation vanishes."""
        torch.manual_seed(next(seeds))
        data = tensor.data
        if data.dtype == torch.float8_e4m3fn:
            data.copy_(64 * torch.randn_like(data, dtype=torch.bfloat16))
        elif data.element_size() == 1:  # the scales of FP8, the scales of MXFP4, or its data
            limits = (
                (114, 117) if "scale_inv" in name else (119, 122) if "scale" in name else (0, 256)
            )
            data.view(torch.uint8).random_(*limits)
        elif not data.is_floating_point():  # the experts of each token, in a layer routed by hash
            data.copy_(torch.rand(len(data), 256).topk(data.shape[1]).indices)
        elif data.dim() == 1:
            data.fill_(name == "weight")
        else:
            data.normal_(0, 0.02)

    dummy_loader.initialize_single_dummy_weight = draw
    if not importlib.util.find_spec("tilelang"):
        vars(model).update(hyper_connections_in_pytorch())
    if not importlib.util.find_spec("cutlass"):  # vLLM then compresses with its Triton kernel
        platform = compressor.current_platform
        names = ("device_type", "is_rocm", "is_xpu")
        kept = {name: getattr(platform, name) for name in names}
        compressor.current_platform = types.SimpleNamespace(is_cuda=lambda: False, **kept)
    settings = {"load_format": "dummy", "kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 2**30}
    return log_probabilities(folder, mode, environment, **settings)


def hyper_connections_in_pytorch():
    """Replacements for DeepSeek-V4's TileLang kernels, from vLLM's own reference functions."""
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    def pre(residual, *args, norm_weight, norm_eps, **_):
        post_mix, residual_mix, x = mhc_pre_torch(residual, *args)
        x = torch.nn.functional.rms_norm(x, x.shape[-1:], norm_weight, norm_eps)
        return residual, post_mix, residual_mix, x

    return {
        "mhc_pre_broadcast_tilelang": lambda x, *args, **kwargs: pre(
            x[:, None].repeat(1, 4, 1), *args, **kwargs
        ),
        "mhc_fused_post_pre_tilelang": lambda *args, **kwargs: pre(
            mhc_post_torch(*args[:4]), *args[4:], **kwargs
        ),
        "mhc_post_tilelang": mhc_post_torch,
        "hc_head_fused_kernel_tilelang": lambda streams, *_: streams.mean(1),
    }
