"""How the plugin is installed, what it logs, and that vLLM's models cannot tell it from stock."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from support.served_checkpoints import LAYOUTS
from support.tensors import assert_same_bits
from support.vllm_layers import compressed_config, config_of, experts_layer, fp8_config, set_rank
from support.vllm_layers import logged as logged
from support.vllm_layers import plugin as plugin
from support.vllm_layers import plugin_on as plugin_on

# isort: split
import vllm
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.weight_cache.protocol import WeightCacheKey

import octile
import octile.vllm
from octile.vllm import _install, _linear, _report

# These read their layers' weights, ask their methods, or subclass them.
MODELS = ["DeepseekV4ForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM"]
MODELS += ["Qwen3MoeForCausalLM", "Qwen3NextForCausalLM"]


def linear(config, inputs=256, **marks):
    layer = ReplicatedLinear(inputs, 256, bias=False, quant_config=config, prefix="a")
    for name, value in marks.items():
        setattr(layer, name, value)
    _linear.take_over_linears(layer)
    return layer


def served(layout, **changes):
    config = config_of(LAYOUTS[layout].config | changes)
    config.modules_in_block_to_quantize = ["a"]  # GPTQ's, which vLLM fills from a checkpoint
    return config


def weight_only_fp8():
    return compressed_config("float-quantized", {"num_bits": 8, "strategy": "channel"}, None)


def int8():
    weights, inputs = ({"type": "int", "strategy": each} for each in ("channel", "token"))
    return compressed_config("int-quantized", weights, inputs)


def test_loading_logs_one_line_with_the_share_of_the_bytes(plugin, logged):
    model = torch.nn.Sequential(
        linear(fp8_config()), linear(None), experts_layer(fp8_config(), 128)
    )
    model.append(linear(fp8_config(), is_bmm=True, bmm_batch_size=2))
    plugin.model_config.word_embeddings_untied_by_checkpoint = False
    base_loader.process_weights_after_loading(
        model, plugin.model_config, torch.get_default_device()
    )
    assert logged == [  # 1, 2, 12 and 1 times 64 KiB
        "Octile runs 81.3% of Sequential's 0.00105 GB of weights. vLLM runs the rest: "
        "12.5% is not quantized; "
        "6.3% in linear layers, because the model multiplies their weights itself"
    ]


@pytest.mark.parametrize(
    ("make_layer", "reason"),
    [
        (lambda: linear(None), "is not quantized"),
        (lambda: linear(None, table=torch.nn.Parameter(torch.arange(9), False)), "not quantized"),
        (lambda: linear(None, later=torch.nn.UninitializedParameter()), "not quantized"),
        (lambda: linear(weight_only_fp8()), "in 16 bits beside FP8 weights, unless OCTILE_VLLM_C"),
        (lambda: linear(served("gptq", bits=8)), "they are 8-bit integers"),
        (lambda: linear(served("awq", group_size=32)), "more memory for their zero points"),
        (lambda: linear(served("awq", group_size=256)), "a scale for each 256 columns"),
        (lambda: linear(served("awq"), is_bmm=True), "the model multiplies their weights itself"),
        (lambda: linear(fp8_config(64)), "a scale for each 64x64 block"),
        (lambda: linear(fp8_config(), 200), "their input size is not a multiple of 16"),
        (lambda: linear(int8()), "not take CompressedTensorsW8A8Int8"),
        (lambda: experts_layer(served("gptq", bits=8), 128), "they are 8-bit integers"),
        (lambda: experts_layer(served("channel"), 88), "256 and 88, are not multiples of 16"),
        (lambda: experts_layer(fp8_config(), 128, activation="swiglustep"), "SWIGLUSTEP"),
    ],
)
def test_the_line_gives_the_reason_for_a_share_of_zero(plugin, logged, make_layer, reason):
    _report.log_share(make_layer())
    (line,) = logged
    assert line.startswith("Octile runs 0.0% of") and "rest: 100.0% " in line and reason in line


def test_the_line_names_the_options_that_keep_a_layer_with_vllm(plugin, logged, monkeypatch):
    set_rank(0, 8, monkeypatch)
    _report.log_share(experts_layer(fp8_config(), 768))
    assert "size of 96 starts" in logged[-1] and "--enable-expert-parallel avoids" in logged[-1]
    set_rank(0, 1, monkeypatch)
    plugin.kernel_config.moe_backend = plugin.kernel_config.linear_backend = "triton"
    _report.log_share(torch.nn.Sequential(linear(fp8_config()), experts_layer(fp8_config(), 128)))
    assert "--moe-backend asks for triton" in logged[-1]
    assert "selects TritonFp8BlockScaledMMKernel" in logged[-1]
    _report.log_share(linear(served("awq")))
    assert "--linear-backend asks for triton" in logged[-1]


def test_the_setting_for_casts_takes_fp8_weights_without_quantized_inputs(plugin, monkeypatch):
    monkeypatch.setenv("OCTILE_VLLM_CAST_INPUT", "1")
    layer, x = linear(weight_only_fp8()), torch.randn(5, 256)
    pair = octile.quantize(torch.randn(256, 256), (1, -1))
    layer.weight.data, layer.weight_scale.data = pair
    layer.quant_method.process_weights_after_loading(layer)
    assert_same_bits(layer(x)[0], octile.quantized_linear(x, pair))
    assert vllm.envs.compile_factors()["OCTILE_VLLM_CAST_INPUT"] is True
    monkeypatch.setenv("OCTILE_VLLM_CAST_INPUT", "fp8")
    with pytest.raises(ValueError, match="OCTILE_VLLM_CAST_INPUT is 'fp8'; set it to 1 or 0"):
        octile.vllm.register()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it fakes the card")
def test_models_find_their_layers_as_stock_vllm_leaves_them():
    formats = ["block", "mxfp4", "modelopt_nvfp4"]
    command = [sys.executable, "-m", "support.vllm_sweep", *MODELS, "--formats", *formats]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [each["model"] for each in results] == [name for name in MODELS for _ in formats]
    for result in results:
        assert result["differences"] == [], result["model"]
        assert result["memory"] <= 1.02 and result["octile_layers"] > 0, result


def test_vllms_caches_tell_octiles_graphs_and_weights_from_others(plugin):
    assert vllm.envs.compile_factors()["OCTILE_VLLM"] == octile.__version__
    model = types.SimpleNamespace(hf_config=None, hf_text_config=None, model="a", revision=None)
    vars(model).update(vars(plugin.model_config))
    key = WeightCacheKey.from_model_config(model, 1, 0, cache_config=plugin.cache_config)
    assert key.moe_backend == "auto with Octile"


def test_an_untested_version_warns_and_a_changed_interface_raises(plugin, logged, monkeypatch):
    install = _install.install.__wrapped__
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(fused_moe.FusedMoEExpertsModular, "apply", lambda self, renamed: None)
    with pytest.raises(
        octile.UnsupportedError, match=r"0\.99\.0 has changed an interface.*renamed"
    ):
        install()
    monkeypatch.setattr(_install, "_hook", lambda: None)
    install()
    assert "tested with vLLM 0.33, not 0.99.0" in logged[-1]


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
