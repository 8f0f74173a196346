"""Builds vLLM's model classes on the meta device, with the plugin off and on, and compares them.

    python -m support.vllm_sweep [ARCHITECTURE ...]     # by default, all that vLLM registers

It prints a line of JSON for each architecture and weight format. A model gets the default settings
of its config class, with fewer layers. It is skipped if stock vLLM cannot build it from those.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import octile.vllm
from support import fake_hopper

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYERS = 4


def default_configs(architecture):
    """The config with the longest name that starts the architecture's, and two common ones."""
    from transformers import CONFIG_MAPPING
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    def letters(name):
        return re.sub(r"[^a-z0-9]", "", name.lower())

    names = [*_CONFIG_REGISTRY, *CONFIG_MAPPING.keys()]
    matches = [name for name in names if letters(architecture).startswith(letters(name))]
    for name in [
        *sorted(matches, key=lambda name: -len(letters(name)))[:1],
        "deepseek_v3",
        "llama",
    ]:
        with contextlib.suppress(Exception):
            config = (_CONFIG_REGISTRY if name in _CONFIG_REGISTRY else CONFIG_MAPPING)[name]()
            yield shortened(json.loads(config.to_json_string(use_diff=False)))


def shortened(config):
    """Keeps the first layers of the model and of each of its towers."""
    result = dict(config)
    for count in ("num_hidden_layers", "depth", "encoder_layers", "decoder_layers"):
        if isinstance(layers := config.get(count), int) and layers > LAYERS:
            lists = (k for k, v in config.items() if isinstance(v, list) and len(v) == layers)
            result |= {count: LAYERS} | {key: config[key][:LAYERS] for key in lists}
    return {k: shortened(v) if isinstance(v, dict) else v for k, v in result.items()}


class CudaAsMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "device" in kwargs and str(kwargs["device"]).startswith(("cuda", "0")):
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def build(config):
    """The model, with its linear layers and experts as after loading."""
    from vllm import ModelRegistry
    from vllm.config import KernelConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    (name,) = config["architectures"]
    # Given the class itself, vLLM starts no second interpreter to inspect it.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):  # models set some
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
        whole = VllmConfig(
            model_config=ModelConfig(folder, **settings),
            kernel_config=KernelConfig(enable_jit_warmup=False),
        )
        with set_current_vllm_config(whole), set_default_torch_dtype(torch.bfloat16):
            if not parallel_state.model_parallel_is_initialized():
                for group in ("_WORLD", "_TP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
                    alone = mock.MagicMock(world_size=1, rank=0, rank_in_group=0, local_rank=0)
                    alone.device_group.size.return_value = 1
                    alone.device_group.rank.return_value = 0
                    setattr(parallel_state, group, alone)
            with torch.device("meta"), CudaAsMeta():
                model = initialize_model(whole)
                for layer in model.modules():
                    method = getattr(layer, "quant_method", None)
                    # vLLM's MXFP4 backends repack with compiled kernels, to about the same size.
                    repacks = getattr(getattr(method, "mxfp4_backend", None), "name", "NONE")
                    if isinstance(layer, (LinearBase, RoutedExperts)) and repacks == "NONE":
                        method.process_weights_after_loading(layer)
    return model


def summary(model):
    """What a model or a loader finds in a layer's parameters and its method, and their bytes."""
    facts = set()
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        facts |= {f"{name} has a {kind.__name__}" for kind in type(method).__mro__}
        facts |= {f"{name}'s method has {key}" for key in getattr(method, "__dict__", ())}
        if not hasattr(method, "mxfp4_backend"):  # every backend lays those out in its own way
            for key, tensor in layer.named_parameters(recurse=False):
                facts.add(f"{name}.{key} is {tensor.dtype} {tensor.shape} {tensor.stride()}")
    return facts, sum(parameter.nbytes for parameter in model.parameters())


def run_octile_layers(model):
    """Has Octile check the tensors of each layer that it runs, and counts those layers."""
    count = 0
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        kernels = getattr(method, "fp8_linear", None), getattr(method, "experts_cls", None)
        if "OctileLinear" in repr(kernels) and layer.weight.dim() == 2:
            x = torch.empty(3, layer.weight.shape[1], dtype=torch.bfloat16, device="meta")
            assert method.apply(layer, x).shape == (3, len(layer.weight))
        elif "OctileExperts" in repr(kernels):
            gate_up, down, *_ = method.moe_kernel.fused_experts.quant_config.read_weights()
            rows = [octile.pack(weight).data.shape[1] for weight in (gate_up, down)]
            assert rows == [2 * layer.intermediate_size_per_partition, layer.hidden_size]
        else:
            continue
        count += 1
    return count


def stock_cases(architecture):
    """Each config that stock vLLM builds, in block FP8 and with MXFP4 experts, and its summary."""
    errors = []
    for config in default_configs(architecture):
        config |= {"architectures": [architecture], "quantization_config": FP8}
        try:
            model = build(config)
        except Exception as error:
            errors.append(repr(error)[:200])
            continue
        yield config, summary(model)
        if any(name.endswith("w13_weight") for name, _ in model.named_parameters()):
            config = config | {"quantization_config": {"quant_method": "mxfp4"}}
            with contextlib.suppress(Exception):
                yield config, summary(build(config))
        return
    print(json.dumps({"model": architecture, "skipped": errors}), flush=True)


def main(architectures):
    os.environ |= {"OCTILE_VLLM": "0", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    fake_hopper.install()
    from vllm import ModelRegistry
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("meta"))
    torch.cuda.Stream = torch.cuda.Event = torch.Event = mock.MagicMock
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    names = architectures or sorted(ModelRegistry.get_supported_archs())
    cases = [case for name in names for case in stock_cases(name)]
    os.environ["OCTILE_VLLM"] = "1"
    octile.vllm.register()
    for config, (stock_facts, stock_bytes) in cases:
        result = {"model": config["architectures"][0]}
        result["format"] = config["quantization_config"]["quant_method"]
        try:
            model = build(config)
            facts, size = summary(model)
            result |= {"differences": sorted(stock_facts - facts), "memory": size / stock_bytes}
            result["octile_layers"] = run_octile_layers(model)
        except Exception as error:
            result["differences"] = [*result.get("differences", ()), repr(error)]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
