"""The vLLM engines that the tests compare, and their checkpoints. Each engine runs once."""

import functools
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import octile
from support import engine_process, served_checkpoints
from support.tiny_models import dequantized_twin, load_plain, tiny_model, write_checkpoints

ON = {"OCTILE_VLLM": "1"}
INVARIANT = ON | {"VLLM_BATCH_INVARIANT": "1"}
UNCAST = ON | {"OCTILE_VLLM_CAST_INPUT": "0"}  # as stock vLLM runs MXFP4
_QWEN = {"hidden_size": 512, "moe_intermediate_size": 256, "norm_topk_prob": True}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V3 = _MLA | {"hidden_size": 512, "num_hidden_layers": 3, "n_group": 2, "topk_group": 2}
_GPT_OSS = {"hidden_size": 512, "intermediate_size": 256}
_DEEPSEEK_V4 = {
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
_GPT_OSS_20B = {  # four of its layers: so few that the experts' workspace counts
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "num_hidden_layers": 4,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}


def _saved_by_octile(format, folder):
    model = octile.nn.convert(tiny_model("qwen3_moe", num_experts=16, **_QWEN), format=format)
    model.save_pretrained(folder / "quantized")
    dequantized_twin(model).save_pretrained(folder / "wide")
    return folder / "quantized", folder / "wide"


def _qwen(layouts, folder, dense_layers=(0,)):
    """One layout gets a dense layer and one of experts. Several get a layer of experts each."""
    is_one = isinstance(layouts, str)
    layers = {"mlp_only_layers": [*dense_layers]} if is_one else {"num_hidden_layers": len(layouts)}
    model = tiny_model("qwen3_moe", **_QWEN, **layers)
    return served_checkpoints.write(model, layouts, folder, share_scales=True)


def _config_alone(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return folder, None


# Each writes a quantized checkpoint, and one of the same values in bfloat16.
_CHECKPOINTS = {
    **{name: functools.partial(_saved_by_octile, name) for name in ("block", "per_row")},
    **{name: functools.partial(_qwen, name) for name in ("awq", "int4")},
    # Stock vLLM takes this family's dense layers for unquantized under GPTQ, and fails to load.
    "gptq": functools.partial(_qwen, "gptq", dense_layers=()),
    "nvfp4": functools.partial(_qwen, "modelopt_nvfp4"),
    "fp8": functools.partial(_qwen, ("channel", "tensor")),
    "mx": functools.partial(_qwen, ("mxfp8", "mxfp4")),
    "two_4_bit": functools.partial(_qwen, ("int4_zero_points", "nvfp4")),
    "packed": functools.partial(_qwen, ("int4_zero_points", "nvfp4", "mxfp8")),
    "deepseek_v3": lambda to: write_checkpoints(
        tiny_model("deepseek_v3", **_DEEPSEEK_V3), "block", to
    ),
    "gpt_oss": lambda to: write_checkpoints(tiny_model("gpt_oss", **_GPT_OSS), "gpt_oss", to),
    "nemotron_h": lambda to: served_checkpoints.write(tiny_model("nemotron_h"), "channel", to),
    "deepseek_v4": functools.partial(_config_alone, _DEEPSEEK_V4),
    "gpt_oss_20b": functools.partial(_config_alone, _GPT_OSS_20B),
}


class Engine(NamedTuple):
    checkpoint: str
    mode: str = "eager"
    environment: tuple = ()  # the variables' names and values; with none it is stock vLLM
    job: str = "log_probabilities"  # a function of `engine_process`

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.environment]
        return " ".join([self.checkpoint, self.mode, *(settings or ["stock"])])

    def result(self):
        return self.start().result()

    @functools.cache  # noqa: B019
    def start(self):
        """Queues the engine, which gets a new process as soon as a core is free."""
        return _cores().submit(self._run, checkpoint(self.checkpoint)[0])

    def _run(self, folder):
        environment, began = dict(self.environment), time.monotonic()
        # A child of the fork server has imported vLLM already, so it may miss vLLM's own settings.
        sets_vllm = any(name.startswith("VLLM_") for name in environment)
        context = multiprocessing.get_context("spawn" if sets_vllm else "forkserver")
        pool = ProcessPoolExecutor(1, context)
        try:
            job = getattr(engine_process, self.job)
            return pool.submit(job, str(folder), self.mode, environment).result()
        finally:
            pool.shutdown(wait=False)
            print(f"engine {self} ({self.job}) took {time.monotonic() - began:.0f} s")

    def distances(self):
        """The mean distance from transformers' log-probabilities, in prefill and in decode."""
        reference = load_plain(checkpoint(self.checkpoint)[1]).float()
        return engine_process.distances(self.result(), reference)


def ours(checkpoint, mode, environment=ON, job="log_probabilities"):
    return Engine(checkpoint, mode, tuple(environment.items()), job)


@functools.cache
def checkpoint(name):
    folder = Path(_folder().name, name)
    folder.mkdir()
    return _CHECKPOINTS[name](folder)


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def _cores():
    """An engine spends most of its start in imports and compilers. The imports are shared."""
    modules = ["support.engine_process", "vllm.entrypoints.llm", "vllm.v1.engine.llm_engine"]
    multiprocessing.set_forkserver_preload(modules)
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 12))
