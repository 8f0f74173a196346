"""The plugin in real vLLM's layers, with no engine. Without a GPU, the platform is faked.

Each rank's layer is made, loaded and called by vLLM's own code, one rank after another.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import types

import pytest
import torch
from support.tensors import assert_same_bits, relative_error

import octile
import octile.vllm
from octile.scaled import FP4

if not importlib.util.find_spec("vllm"):
    pytest.skip("vLLM is not installed; .ci/check-vllm installs it", allow_module_level=True)
if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"

import vllm
from vllm import config as vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.quantization import fp8, mxfp4
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import PlatformEnum, current_platform
from vllm.v1.worker import workspace

from octile.vllm import _common, _install

EXPERTS, HIDDEN, TOP_K = 8, 256, 3
SUM_ERROR = 0.02  # shards round their sums apart, and cast other blocks of the activation


@pytest.fixture
def logged(monkeypatch):
    lines = []

    def note(message, *arguments):
        lines.append(message % arguments)

    logger = types.SimpleNamespace(info_once=note, warning_once=note, warning=note)
    for module in (_common, _install):
        monkeypatch.setattr(module, "logger", logger)
    return lines


@pytest.fixture
def plugin(device, logged, monkeypatch):
    """Registered as vLLM would, and taken out again afterwards."""
    if (device == "cuda") != current_platform.is_cuda():
        pytest.skip("a process has one platform")
    listed = list(kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA])
    monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.CUDA, listed)
    experts = fused_moe.RoutedExperts
    monkeypatch.setattr(experts, "_get_quant_method", experts._get_quant_method)
    monkeypatch.setitem(vllm.envs.environment_variables, "OCTILE_VLLM", None)
    monkeypatch.setenv("OCTILE_VLLM", "1")
    if device == "cpu":
        hopper = types.SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda c: c == 90)
        monkeypatch.setattr(_common, "current_platform", hopper)
        monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, current_platform._enum, listed)
        stock = None, fused_moe.FusedMoEExpertsModular
        monkeypatch.setattr(fp8, "select_fp8_moe_backend", lambda **_: stock)
    else:
        workspace.init_workspace_manager(torch.device("cuda", 0))
    # These would ask for a model's config.
    for name in ("select_mxfp4_moe_backend", "select_deepseek_v4_mxfp4_moe_backend"):
        monkeypatch.setattr(mxfp4, name, lambda moe: (mxfp4.Mxfp4MoeBackend.NONE, None))
    _install.install.cache_clear()
    octile.vllm.register()
    with vllm_config.set_current_vllm_config(vllm_config.VllmConfig()), torch.device(device):
        yield
    _install.install.cache_clear()


def linear_kernel(k=512, block=(128, 128)):
    weights, inputs = (
        quant_utils.create_fp8_quant_key(static, quant_utils.GroupShape(*shape))
        for static, shape in ((True, block), (False, (1, block[1])))
    )
    return kernels.init_fp8_linear_kernel(inputs, weights, torch.bfloat16, torch.bfloat16, (384, k))


@pytest.mark.parametrize("invariant", [False, True])
def test_linears_run_on_octile_at_every_m(plugin, logged, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    kernel, layer = linear_kernel(4096), torch.nn.Module()
    weight, bias = octile.quantize(torch.randn(384, 4096), (128, 128)), torch.randn(384).bfloat16()
    layer.weight, layer.weight_scale_inv = (torch.nn.Parameter(t.clone(), False) for t in weight)
    kernel.process_weights_after_loading(layer)
    assert logged == ["Octile runs block-FP8 linear layers"]
    x = torch.randn(300, 4096).bfloat16()
    whole = kernel.apply_weights(layer, x, bias)
    assert (
        relative_error(whole, octile.reference.gemm(octile.quantize(x), weight, bias=bias)) < 5e-3
    )
    for rows in (1, 31, 33):
        part = kernel.apply_weights(layer, x[:rows], bias)
        assert relative_error(part, whole[:rows]) < 5e-3
        if invariant:
            assert_same_bits(part, whole[:rows])


def test_other_linears_stay_with_vllm(plugin, logged):
    with contextlib.suppress(ValueError):  # the CPU has no other kernel either
        assert "Octile" not in type(linear_kernel(block=(64, 64))).__name__
    assert logged[0].endswith("to vLLM: their blocks are (64, 64), not (128, 128)")


def experts_layer(config, inner, rank, ranks, by_expert, monkeypatch, **settings):
    parallel = fused_moe.FusedMoEParallelConfig.make_no_parallel()
    kind = "ep" if by_expert else "tp"
    vars(parallel).update({f"{kind}_size": ranks, f"{kind}_rank": rank, "use_ep": by_expert})
    monkeypatch.setattr(moe_layer, "make_parallel_config", lambda **_: parallel)
    monkeypatch.setattr(
        parallel_state, "_TP", types.SimpleNamespace(world_size=ranks, rank_in_group=rank)
    )
    vllm_config.get_current_vllm_config().compilation_config.static_forward_context.clear()
    return moe_layer.FusedMoEFactory(
        EXPERTS,
        TOP_K,
        HIDDEN,
        inner,
        params_dtype=torch.bfloat16,
        quant_config=config,
        prefix="model.layers.0.mlp.experts",
        **settings,
    ).routed_experts


def block_config(block=128):
    return fp8.Fp8Config(weight_block_size=[block, block])


def call(layer, x, ids, weights):
    layer.quant_method.process_weights_after_loading(layer)
    return layer.forward_modular(x, weights, ids).float()


def problem(inner, **cast):
    torch.manual_seed(0)
    sizes = 0.5 + torch.rand(EXPERTS, 1, 1)
    steps = 1 + torch.arange(inner) // 128  # so that no block's scale passes for its neighbour's
    gate_up = torch.randn(EXPERTS, 2 * inner, HIDDEN) * sizes / steps.repeat(2)[:, None] / 16
    down = torch.randn(EXPERTS, HIDDEN, inner) * sizes * steps / 16
    weights, ids = torch.rand(37, EXPERTS).topk(TOP_K)
    x = torch.randn(37, HIDDEN).bfloat16()
    return x, octile.quantize(gate_up, **cast), octile.quantize(down, **cast), ids.int(), weights


@pytest.mark.parametrize("format", ["block", "mxfp4"])
@pytest.mark.parametrize(("ranks", "by_expert"), [(1, False), (2, False), (4, False), (2, True)])
def test_the_ranks_experts_sum_to_the_whole_layer(
    plugin, logged, format, ranks, by_expert, monkeypatch
):
    """With four ranks, shards of 192 start inside blocks of 128."""
    is_mx = format == "mxfp4"
    cast = {"block": (1, 32), "dtype": FP4} if is_mx else {"block": (128, 128)}
    x, gate_up, down, ids, weights = problem(768, **cast)
    total = 0
    for rank in range(ranks):
        config = mxfp4.Mxfp4Config() if is_mx else block_config()
        layer = experts_layer(config, 768, rank, ranks, by_expert, monkeypatch, swiglu_limit=1.5)
        for index, suffix in enumerate(("weight", "weight_scale" if is_mx else "weight_scale_inv")):
            first, last = (
                w[index].view(torch.uint8) if is_mx else w[index] for w in (gate_up, down)
            )
            for shard, tensor in zip(("w1", "w3", "w2"), (*first.chunk(2, 1), last), strict=True):
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                for expert in range(EXPERTS):
                    parameter.weight_loader(parameter, tensor[expert], name, shard, expert)
        total += call(layer, x, ids, weights)
        assert type(layer.quant_method.moe_kernel.fused_experts).__name__ == "OctileExperts"
    expected = octile.fused_moe(
        x, gate_up, down, ids, weights, activation=octile.Activation(limit=1.5)
    )
    assert relative_error(total, expected) < (2 if is_mx and ranks == 4 else 1) * SUM_ERROR
    assert set(logged) == {f"Octile runs {'MXFP4' if is_mx else 'block-FP8'} experts"}


def test_gpt_osss_experts_take_turns_and_have_biases(plugin, monkeypatch):
    x, gate_up, down, ids, weights = problem(160, block=(1, 32), dtype=FP4)
    biases = [torch.randn(EXPERTS, n).bfloat16() for n in (320, HIDDEN)]
    settings = {"activation": "swigluoai", "has_bias": True}
    layer = experts_layer(mxfp4.GptOssMxfp4Config(), 160, 0, 1, False, monkeypatch, **settings)
    for stem, pair, bias in (("w13", gate_up, biases[0]), ("w2", down, biases[1])):
        tensors = [*(each.view(torch.uint8) for each in pair), bias]
        for suffix, tensor in zip(("weight", "weight_scale", "bias"), tensors, strict=True):
            tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2) if stem == "w13" else tensor
            getattr(layer, f"{stem}_{suffix}").data.copy_(tensor)
    activation = octile.Activation(alpha=1.702, limit=7.0, up_offset=1.0)
    expected = octile.fused_moe(
        x,
        gate_up,
        down,
        ids,
        weights,
        activation=activation,
        gate_up_bias=biases[0],
        down_bias=biases[1],
    )
    assert relative_error(call(layer, x, ids, weights), expected) < SUM_ERROR


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (block_config(), {"activation": "swiglustep"}, "does not support MoEActivation.SWIGLUSTEP"),
        (block_config(64), {}, "their blocks are [64, 64]"),
        (fp8.Fp8Config(), {}, "neither block FP8 nor MXFP4"),
    ],
)
def test_other_experts_stay_with_vllm(plugin, logged, config, settings, reason, monkeypatch):
    layer = experts_layer(config, 256, 0, 1, False, monkeypatch, **settings)
    assert layer.quant_method.experts_cls.__name__ != "OctileExperts"
    assert len(logged) == 1 and reason in logged[0]


def test_the_compile_cache_tells_octiles_graphs_from_vllms(plugin):
    assert vllm.envs.compile_factors()["OCTILE_VLLM"] == octile.__version__


def test_an_untested_version_warns_and_a_changed_interface_raises(plugin, logged, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    _install.install.cache_clear()
    octile.vllm.register()
    assert "tested with vLLM 0.33, not 0.99.0" in logged[-1]
    _install.install.cache_clear()
    monkeypatch.setattr(fused_moe.FusedMoEExpertsModular, "apply", lambda self, renamed: None)
    with pytest.raises(
        octile.UnsupportedError, match=r"0\.99\.0 has changed an interface.*renamed"
    ):
        octile.vllm.register()


def test_vllm_finds_the_plugin_and_without_the_switch_it_does_nothing():
    script = """if True:
        import sys
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        print(sorted(name for name in sys.modules if name.startswith("octile.vllm")))
    """
    environment = {name: value for name, value in os.environ.items() if name != "OCTILE_VLLM"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.splitlines()[-1] == "['octile.vllm']"
