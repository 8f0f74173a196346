"""The plugin in real vLLM's linear layers."""

import pytest
import torch
from support.tensors import assert_same_bits, relative_error
from support.vllm_layers import CONFIGS, fp8_config
from support.vllm_layers import plugin as plugin
from support.vllm_layers import plugin_on as plugin_on

# isort: split
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.model_loader import reload

import octile

pytestmark = pytest.mark.usefixtures("plugin")


def load(layer, weight):
    """Loads `weight`, quantized with power-of-two scales, and returns that pair."""
    scale = 2.0 ** torch.randint(-9, -6, [size // 128 for size in weight.shape]).float()
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    data = (weight / 16 / spread).to(torch.float8_e4m3fn)
    for name, parameter in list(layer.named_parameters()):
        tensor = scale if "scale" in name else data
        parameter.weight_loader(parameter, tensor.to(parameter.dtype))
    return data, scale


@pytest.mark.parametrize("format", ["block", "compressed_block"])
@pytest.mark.parametrize("invariant", [False, True])
def test_linears_run_on_octile_at_every_m(format, invariant, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    layer = ColumnParallelLinear(4096, 384, bias=False, quant_config=CONFIGS[format](), prefix="a")
    weight, bias = load(layer, torch.randn(384, 4096)), torch.randn(384)
    layer.quant_method.process_weights_after_loading(layer)
    kernel = getattr(layer, "scheme", layer.quant_method).fp8_linear
    assert type(kernel).__name__ == "OctileFp8Kernel"
    x = torch.randn(300, 4096)
    whole = layer.quant_method.apply(layer, x, bias)
    expected = octile.reference.gemm(octile.quantize(x), weight, bias=bias)
    assert relative_error(whole, expected) < 5e-3
    for rows in (1, 31, 33):
        part = layer.quant_method.apply(layer, x[:rows], bias)
        assert relative_error(part, whole[:rows]) < 5e-3
        if invariant:
            assert_same_bits(part, whole[:rows])


def deepseek_v4_linear(inputs, outputs):
    config = fp8_config()
    config.is_scale_e8m0 = True
    layer = ColumnParallelLinear(inputs, outputs, bias=False, quant_config=config, prefix="a")
    reload.record_metadata_for_reloading(layer)
    return layer


def test_results_follow_the_weights_after_a_reload():
    layer, x = deepseek_v4_linear(256, 384), torch.randn(5, 256)
    load(layer, torch.randn(384, 256))
    layer.quant_method.process_weights_after_loading(layer)
    reload.initialize_layerwise_reload(layer)
    for _ in range(2):  # the second time is a plain `load_weights`
        weight = load(layer, torch.randn(384, 256))
        reload.finalize_layerwise_reload(layer, None)
        assert relative_error(layer(x)[0], octile.reference.gemm(octile.quantize(x), weight)) < 5e-3


def test_deepseek_v4s_output_projection_gets_the_weight_that_it_expects(device):
    """The model marks `wo_a` once it is built, and passes its weight to DeepGEMM's einsum."""
    groups, heads, rank = 2, 8, 256
    layer = deepseek_v4_linear(heads * 512, groups * rank)
    layer.is_bmm, layer.bmm_batch_size = True, groups
    weight = load(layer, torch.randn(groups * rank, heads * 512))
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.shape == (groups, rank, heads * 512)
    assert_same_bits(layer.weight_scale_inv.data, weight[1].unflatten(0, (groups, -1)))
    if device == "cpu":
        return
    from vllm.models.deepseek_v4.nvidia.ops.o_proj import deep_gemm_fp8_o_proj

    o, positions = torch.randn(33, groups * heads, 512), torch.zeros(33, dtype=torch.int64)
    no_rotation = torch.tensor([[1.0] * 32 + [0.0] * 32], dtype=torch.float32)
    actual = deep_gemm_fp8_o_proj(
        *(o, positions, no_rotation, layer, lambda z: z),
        **{"n_groups": groups, "heads_per_group": heads, "nope_dim": 448, "rope_dim": 64},
        **{"o_lora_rank": rank, "einsum_recipe": (1, 128, 128), "tma_aligned_scales": False},
    )
    values = octile.dequantize(weight, torch.float32).unflatten(0, (groups, -1))
    expected = torch.einsum("tgk,grk->tgr", o.float().view(33, groups, -1), values).flatten(1)
    assert relative_error(actual, expected) < 0.04  # the cast of `o` to FP8 gives 0.027
