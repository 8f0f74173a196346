"""Builds vLLM's model classes on the meta device, with the plugin off and on, and compares them.

    python -m support.vllm_sweep [ARCHITECTURE ...] [--formats NAME ...]

It prints a line of JSON for each architecture and weight format. A model gets the default settings
of its config class, with fewer layers. It is skipped if stock vLLM cannot build it from those.
"""

import argparse
import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

import octile.vllm
from octile.formats import read_weight
from support import fake_hopper
from support.served_checkpoints import LAYOUTS
from support.vllm_models import engine_config

FORMATS = {
    name: LAYOUTS[name].config for name in ("block", "channel", "mxfp8", "int4", "modelopt_nvfp4")
}
FORMATS["mxfp4"] = {"quant_method": "mxfp4"}
# Without a list, vLLM would look into the checkpoint for the layers that are quantized.
FORMATS["awq"] = LAYOUTS["awq"].config | {"modules_to_not_convert": ["lm_head"]}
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
    """The model, and its summary with the linear layers and experts as after loading.

    vLLM repacks some formats with compiled kernels, so their summary is from before that. The bytes
    of Octile's layers are always those after packing.
    """
    from vllm.model_executor.model_loader.utils import initialize_model

    is_repacked = config["quantization_config"] not in (FORMATS["block"], FORMATS["channel"])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):  # models set some
        Path(folder, "config.json").write_text(json.dumps(config))
        with engine_config(folder) as whole, torch.device("meta"), CudaAsMeta():
            model = initialize_model(whole)
            facts = facts_of(model)
            for layer in quantized_layers(model):
                has_mxfp4 = hasattr(layer.quant_method, "mxfp4_backend")  # as in DeepSeek-V4
                if not (is_repacked or has_mxfp4) or runs_on_octile(layer):
                    layer.quant_method.process_weights_after_loading(layer)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return model, (facts if is_repacked else facts_of(model), size)


def quantized_layers(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    return [layer for layer in model.modules() if isinstance(layer, (LinearBase, RoutedExperts))]


def runs_on_octile(layer):
    from octile.vllm._report import left_to_vllm

    return os.environ["OCTILE_VLLM"] == "1" and left_to_vllm(layer) is None


def facts_of(model):
    """What a model or a loader finds in a layer's parameters and its method."""
    facts = set()
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        facts |= {f"{name} has a {kind.__name__}" for kind in type(method).__mro__}
        facts |= {f"{name}'s method has {key}" for key in getattr(method, "__dict__", ())}
        if not hasattr(method, "mxfp4_backend"):  # every backend pads those in its own way
            for key, tensor in layer.named_parameters(recurse=False):
                facts.add(f"{name}.{key} is {tensor.dtype} {tensor.shape} {tensor.stride()}")
    return facts


def run_octile_layers(model):
    """Has Octile check the tensors of each layer that it runs, and counts those layers."""
    layers = [layer for layer in quantized_layers(model) if runs_on_octile(layer)]
    for layer in layers:
        method = layer.quant_method
        if hasattr(layer, "moe_config"):
            shapes = [
                read_weight("w", held.typed(layer)).shape[1:] for held in method._held.values()
            ]
            inner, hidden = layer.intermediate_size_per_partition, layer.hidden_size
            assert shapes == [(2 * inner, hidden), (hidden, inner)]
        else:
            columns = getattr(layer, "input_size_per_partition", layer.input_size)
            with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
                x = torch.empty(3, columns, dtype=torch.bfloat16)
                assert method.apply(layer, x, None).shape == (3, sum(layer.output_partition_sizes))
    return len(layers)


def stock_cases(architecture, formats):
    """Each format in which stock vLLM builds the architecture, with the config and its summary."""
    for config in default_configs(architecture):
        cases, errors = [], {}
        for name in formats:
            quantized = config | {"architectures": [architecture]}
            quantized["quantization_config"] = FORMATS[name]
            try:
                cases.append((name, quantized, build(quantized)[1]))
            except Exception as error:
                errors[name] = repr(error)[:200]
        if cases:
            break
    if errors:
        print(json.dumps({"model": architecture, "skipped": errors}), flush=True)
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("architectures", nargs="*", help="by default, all that vLLM registers")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[*FORMATS])
    arguments = parser.parse_args()
    os.environ |= {"OCTILE_VLLM": "0", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    fake_hopper.install()
    from vllm import ModelRegistry
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("meta"))
    torch.cuda.Stream = torch.cuda.Event = torch.Event = mock.MagicMock
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    names = arguments.architectures or sorted(ModelRegistry.get_supported_archs())
    cases = [case for name in names for case in stock_cases(name, arguments.formats)]
    os.environ["OCTILE_VLLM"] = "1"
    octile.vllm.register()
    for format, config, (stock_facts, stock_bytes) in cases:
        result = {"model": config["architectures"][0], "format": format}
        try:
            model, (facts, size) = build(config)
            result |= {"differences": sorted(stock_facts - facts), "memory": size / stock_bytes}
            result["octile_layers"] = run_octile_layers(model)
        except Exception as error:
            result["differences"] = [*result.get("differences", ()), repr(error)]
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
