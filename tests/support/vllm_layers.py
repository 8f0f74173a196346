"""Real vLLM's layers with the plugin on, and no engine. Without a GPU, the card is faked.

Importing this module skips a test module where vLLM is not installed.
"""

import contextlib
import copy
import importlib.util
import sys
import types

import pytest
import torch

import octile.vllm
from support import fake_hopper
from support.served_checkpoints import LAYOUTS

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; .ci/check-vllm installs it", allow_module_level=True)
if not torch.cuda.is_available():
    if "vllm.model_executor.layers.linear" in sys.modules:
        pytest.skip("vLLM is set up for the CPU; .ci/check-vllm runs this", allow_module_level=True)
    fake_hopper.install()

from vllm import config as vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import reload
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from octile.vllm._common import logger

EXPERTS, HIDDEN, TOP_K = 8, 256, 3


def config_of(settings):
    name = "modelopt_fp4" if settings.get("quant_algo") == "NVFP4" else settings["quant_method"]
    return get_quantization_config(name).from_config(copy.deepcopy(settings))


def fp8_config(block=128):
    return config_of(LAYOUTS["block"].config | {"weight_block_size": [block, block]})


def compressed_config(format, weights, inputs):
    scheme = {"type": "float", "symmetric": True}
    group = {
        "targets": ["Linear", "RoutedExperts"],
        "weights": scheme | {"dynamic": False} | weights,
        "input_activations": inputs and scheme | {"dynamic": True} | inputs,
    }
    return get_quantization_config("compressed-tensors").from_config(
        {"format": format, "config_groups": {"group_0": group}}
    )


_MX = {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
CONFIGS = {
    "block": fp8_config,
    "mxfp4": lambda: get_quantization_config("mxfp4")(),
    "compressed_block": lambda: compressed_config(
        "float-quantized",
        {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
        {"num_bits": 8, "strategy": "group", "group_size": 128},
    ),
    "compressed_mxfp4": lambda: compressed_config("mxfp4-pack-quantized", _MX, _MX),
}


@pytest.fixture
def logged(monkeypatch):
    lines = []

    def note(message, *arguments):
        lines.append(message % arguments)

    for level in ("info_once", "warning_once", "warning"):
        monkeypatch.setattr(logger, level, note)
    return lines


@pytest.fixture
def plugin_on(device, monkeypatch):
    """The plugin then stays in this process's vLLM."""
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("a process has one platform")
    monkeypatch.setenv("OCTILE_VLLM", "1")
    octile.vllm.register()
    workspace.init_workspace_manager(torch.device(device))


@pytest.fixture
def plugin(plugin_on, device, monkeypatch):
    """The config of an engine with the plugin on, for layers without a model."""
    set_rank(0, 1, monkeypatch)
    config = vllm_config.VllmConfig()
    config.model_config = types.SimpleNamespace(
        dtype=torch.bfloat16, hf_text_config=None, quantization_config=None, quantization=None
    )
    config.model_config.enable_cumem_allocator = False
    with (
        vllm_config.set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device(device),
    ):
        yield config


@contextlib.contextmanager
def poisoned_reload(model):
    """As in vLLM's `reload_weights`. The memory that it leaves uninitialized holds NaN."""
    empty = torch.empty_strided

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        torch.as_strided(tensor, (tensor.numel(),), (1,)).view(torch.uint8).fill_(255)
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_strided", poisoned)
        reload.initialize_layerwise_reload(model)
        yield
        reload.finalize_layerwise_reload(model, vllm_config.get_current_vllm_config().model_config)


def set_rank(rank, ranks, monkeypatch, by_expert=False, **settings):
    """Layers that are built from now on are this rank's shards."""
    parallel = fused_moe.FusedMoEParallelConfig.make_no_parallel()
    kind = "ep" if by_expert else "tp"
    vars(parallel).update({f"{kind}_size": ranks, f"{kind}_rank": rank, "use_ep": by_expert})
    vars(parallel).update(settings)
    monkeypatch.setattr(moe_layer, "make_parallel_config", lambda **_: parallel)
    group = types.SimpleNamespace(world_size=ranks, rank_in_group=rank)
    monkeypatch.setattr(parallel_state, "_TP", group)


def experts_layer(config, inner, hidden=HIDDEN, **settings):
    vllm_config.get_current_vllm_config().compilation_config.static_forward_context.clear()
    prefix = "model.layers.0.mlp.experts"
    return moe_layer.FusedMoEFactory(
        EXPERTS, TOP_K, hidden, inner, quant_config=config, prefix=prefix, **settings
    ).routed_experts
