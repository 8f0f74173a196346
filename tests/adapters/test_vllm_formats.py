"""Checkpoints in each layout go through vLLM's real loader, and Octile's layers give their values.

Each model is compared with one of the same values in bfloat16, which vLLM shards in the same way.
"""

import collections
import contextlib
import functools
import re

import pytest
import torch
from safetensors.torch import load_file
from support import served_checkpoints
from support.gpu import capture
from support.served_checkpoints import LAYOUTS
from support.tensors import assert_same_bits, relative_error
from support.tiny_models import tiny_model
from support.vllm_layers import logged as logged
from support.vllm_layers import plugin_on as plugin_on
from support.vllm_layers import poisoned_reload
from support.vllm_models import engine_config
from torch.nn import functional

# isort: split
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online import mxfp4 as online_mxfp4
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import default_loader, utils
from vllm.utils.import_utils import has_humming

import octile
from octile.scaled import FP4

pytestmark = pytest.mark.usefixtures("plugin_on")
# The limits for a linear layer and for experts. They include the twin's rounding to bfloat16.
UNCAST, CAST = (6e-3, 1.2e-2), (0.04, 0.06)
ROUNDED_AGAIN = (0.055, 0.09)  # where vLLM rounds the weights to FP8 as well
SMALL = {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}


def checkpoint(folder, layout, family="qwen3_moe", seed=0, **changes):
    if layout == "int4_channel" and has_humming():  # vLLM itself then refuses such experts
        family, changes = "llama", {}
    model = tiny_model(family, **(SMALL if family == "qwen3_moe" else {}) | changes)
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():  # joined projections' global scales differ
        if parameter.dim() > 1 and "_proj" in name:
            for part in parameter.data.chunk(2, -2) if parameter.dim() == 3 else [parameter.data]:
                part *= 0.5 + torch.rand(())
    return served_checkpoints.write(model, layout, folder / str(seed))


@contextlib.contextmanager
def served(folder, *rank, **settings):
    with engine_config(folder, *rank, **settings) as config, torch.no_grad():
        loader = default_loader.DefaultModelLoader(config.load_config)
        yield loader.load_model(config, config.model_config)


def twin_of(folder, *rank):
    """With its parameters as they were loaded."""
    with engine_config(folder, *rank) as config, config.device_config.device:
        model = utils.initialize_model(config)
        loader = default_loader.DefaultModelLoader(config.load_config)
        loader.load_weights(model, config.model_config)
    return model


def run_layers(model, is_twin=False, rows=33):
    """The result of each projection and each layer of experts, for this rank."""
    results, device = {}, next(model.parameters()).device

    def random(*shape):
        values = torch.randn(33, *shape, generator=torch.Generator().manual_seed(0), dtype=float)
        return values[:rows].to(device, torch.bfloat16)

    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and "proj" in name:
            x = random(layer.input_size_per_partition)
            if is_twin:
                results[name] = x.float() @ layer.weight.float().T
            else:
                results[name] = layer.quant_method.apply(layer, x, None)
        elif isinstance(layer, RoutedExperts):
            x, (weights, ids) = random(layer.hidden_size), random(4).float().softmax(-1).topk(2)
            if not is_twin:
                results[name] = layer.forward_modular(x, weights, ids)
                continue
            gate, up = torch.einsum("th,enh->etn", x.float(), layer.w13_weight.float()).chunk(2, -1)
            y = torch.einsum("eti,ehi->teh", functional.silu(gate) * up, layer.w2_weight.float())
            results[name] = (y.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)
    return results


def limits_of(layout):
    if layout.endswith("tensor"):  # vLLM gives joined linears one scale
        return ROUNDED_AGAIN[0], CAST[1]
    return CAST if layout in ("block", "channel") or "mxfp8" in layout else UNCAST


def assert_close(actual, expected, limits):
    assert actual.keys() == expected.keys() and len(expected) >= 4
    for name, values in expected.items():
        assert relative_error(actual[name], values) < limits[name.endswith("experts")], name


def assert_all_taken(logged):
    assert re.fullmatch(r"Octile runs [6-9].* the rest: [\d.]+% is not quantized", logged[-1])


# vLLM's own loader cannot reload the static input scales of compressed-tensors' experts.
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "tensor"])
def test_each_layout_loads_and_reloads(layout, tmp_path, logged):
    first, second = (checkpoint(tmp_path, layout, seed=seed) for seed in range(2))
    before, after = (run_layers(twin_of(wide), is_twin=True) for _, wide in (first, second))
    tensors = load_file(second[0] / "model.safetensors")
    with served(first[0]) as model:
        assert_all_taken(logged)
        assert_close(run_layers(model), before, limits_of(layout))
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        with poisoned_reload(model):
            model.load_weights(tensors.items())
        assert_close(run_layers(model), after, limits_of(layout))
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]

        for experts in (each for each in model.modules() if isinstance(each, RoutedExperts)):
            for shift in (1, -1):  # as the expert load balancer moves them
                for tensor in experts.get_expert_weights():
                    tensor.data.view(torch.uint8).copy_(
                        tensor.data.view(torch.uint8).roll(shift, 0)
                    )
                if shift == 1:
                    x = torch.randn(5, 256, device=experts.w2_weight.device)
                    ids = torch.tensor([[0, 2]] * 5, device=x.device)
                    moved = experts.forward_modular(x, x[:, :2].float(), ids + 1)
            assert_same_bits(experts.forward_modular(x, x[:, :2].float(), ids), moved)

        if layout.startswith(("awq", "int4", "nvfp4", "modelopt_nvfp4", "mxfp8")):
            with pytest.raises(octile.UnsupportedError, match=r"packed.*reload_weights"):
                model.load_weights(item for item in sorted(tensors.items()) if "_proj" in item[0])
            assert_close(run_layers(model), after, limits_of(layout))


@pytest.mark.parametrize(
    ("layout", "inner", "ranks"),
    [
        *((name, 256, 2) for name in ("awq", "gptq", "int4_zero_points", "int4_channel", "mxfp8")),
        *((name, 704, 1) for name in ("block", "channel")),
        ("tensor", 256, 2),
        ("modelopt_nvfp4", 352, 2),  # each rank's 176 columns are padded when they are packed
        ("block", 384, 2),  # from here on, the second rank starts inside a group
        ("awq", 384, 2),
        ("gptq", 384, 2),
        ("int4", 96, 2),
        ("nvfp4", 176, 2),
        ("modelopt_nvfp4", 176, 2),
        ("modelopt_mxfp8", 96, 2),
    ],
)
def test_shards_and_odd_widths(layout, inner, ranks, tmp_path, logged):
    sizes = {"moe_intermediate_size": inner, "num_key_value_heads": 4}
    quantized, wide = checkpoint(tmp_path, layout, **sizes)
    total, expected = collections.Counter(), collections.Counter()
    for rank in range(ranks):
        twin = run_layers(twin_of(wide, rank, ranks), is_twin=True)
        with served(quantized, rank, ranks) as model:
            assert_all_taken(logged)
            results = run_layers(model)
        for name in [name for name in twin if name.endswith("experts")]:
            total[name] += results.pop(name).float()
            expected[name] += twin.pop(name)
        assert_close(results, twin, limits_of(layout))
    assert expected or layout == "int4_channel"
    for name, values in expected.items():
        assert relative_error(total[name], values) < limits_of(layout)[1]


@pytest.mark.parametrize("method", ["fp8", "fp8_per_block", "fp8_per_channel", "mxfp8"])
def test_weights_that_vllm_quantizes_while_loading(method, tmp_path, logged):
    (_, first), (_, second) = (checkpoint(tmp_path, "int4", seed=seed) for seed in range(2))
    before, after = (run_layers(twin_of(wide), is_twin=True) for wide in (first, second))
    with served(first, quantization=method) as model:
        assert_all_taken(logged)
        assert_close(run_layers(model), before, ROUNDED_AGAIN)
        with poisoned_reload(model):
            model.load_weights(load_file(second / "model.safetensors").items())
        assert_close(run_layers(model), after, ROUNDED_AGAIN)


def test_weights_that_vllm_quantizes_to_mxfp4_while_loading(tmp_path, logged, monkeypatch):
    def quantize(values):  # in place of vLLM's Triton kernel
        return [each.view(torch.uint8) for each in octile.quantize(values, (1, 32), dtype=FP4)]

    monkeypatch.setattr(online_mxfp4, "mxfp4_quantize", quantize)
    _, wide = checkpoint(tmp_path, "mxfp4")  # whose values the cast keeps
    expected = run_layers(twin_of(wide), is_twin=True)
    with served(wide, quantization="mxfp4") as model:
        assert_all_taken(logged)
        assert_close(run_layers(model), expected, UNCAST)


@pytest.mark.parametrize("layout", ["block", "channel", "mxfp8", "mxfp4", "awq", "modelopt_nvfp4"])
def test_a_shared_expert_joins_the_routed_ones_and_is_reloaded(layout, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "VLLM_DISABLE_SHARED_EXPERTS_STREAM", str(int(not torch.cuda.is_available()))
    )
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    sizes |= {"kv_lora_rank": 512, "moe_intermediate_size": 256, "first_k_dense_replace": 0}
    first, second = (
        checkpoint(tmp_path, layout, "deepseek_v3", seed, num_hidden_layers=1, **sizes)[0]
        for seed in range(2)
    )

    def joined_and_apart(model):
        block = model.model.layers[0].mlp
        layers = {block.experts.layer_name: block.experts}
        x = torch.randn(9, 256, generator=torch.Generator().manual_seed(0), dtype=float)
        x = x.to(block.gate.weight.device, torch.bfloat16)
        with override_forward_context(ForwardContext(layers, {}, {})):
            assert block.experts.is_joined
            return block(x), block.experts(x, x, shared_experts_input=x)

    with served(second) as model:
        expected, apart = joined_and_apart(model)
    assert relative_error(expected, apart) < 0.02
    with served(first) as model:
        assert relative_error(joined_and_apart(model)[0], expected) > 0.1
        with poisoned_reload(model):
            model.load_weights(load_file(second / "model.safetensors").items())
        assert_same_bits(joined_and_apart(model)[0], expected)


def test_a_reload_never_rounds_mxfp8_to_fit_its_first_form(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 4096}
    quantized, _ = checkpoint(tmp_path, "mxfp8", "llama", **sizes)
    by_row, values = load_file(quantized / "model.safetensors"), torch.randn(256, 4096) / 2**16
    values[:, 0] = 0.95
    weight, parts = LAYOUTS["mxfp8"].cast(values)
    assert octile.pack(weight).scale.shape == (256, 32)  # the first weights need only one a row
    by_block = by_row | {f"model.layers.0.mlp.down_proj.{n}": part for n, part in parts.items()}
    with served(quantized) as model:
        layer = model.model.layers[0].mlp.down_proj
        x = torch.randn(5, 4096, dtype=torch.bfloat16, device=layer.weight.device)
        x[:, :128] = 0  # which leaves only the weights that one scale a row would round
        y = layer(x)[0]

        def step():
            y.copy_(layer(x)[0])

        replay = capture(step).replay if x.is_cuda else step
        with poisoned_reload(model):
            model.load_weights(by_block.items())
        replay()
    expected = octile.gemm(octile.quantize(x.cpu()), weight)
    assert relative_error(y.cpu(), expected) < 4e-3


@pytest.mark.parametrize("layout", ["awq", "int4", "nvfp4", "mxfp4", "mxfp8", "fp8_tensor"])
def test_batch_invariance_keeps_the_layers_on_octile(layout, tmp_path, logged, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    quantized, wide = checkpoint(tmp_path, layout)
    expected, calls = run_layers(twin_of(wide), is_twin=True), spy_on_options(monkeypatch)
    with served(quantized) as model:
        assert_all_taken(logged)
        whole, part = run_layers(model), run_layers(model, rows=3)
    assert_close(whole, expected, limits_of(layout))
    assert [options.batch_invariant for options in calls] == [True] * 2 * len(whole)
    for name, values in part.items():
        assert_same_bits(values, whole[name][:3], name)


def spy_on_options(monkeypatch):
    calls = []

    def spy(call, *args, **kwargs):
        calls.append(kwargs["options"])
        return call(*args, **kwargs)

    for name in ("quantized_linear", "fused_moe"):
        monkeypatch.setattr(octile, name, functools.partial(spy, getattr(octile, name)))
    return calls


@pytest.mark.parametrize(("value", "cast_input"), [("1", True), ("0", False)])
def test_a_setting_gives_4_bit_layers_cast_input(value, cast_input, tmp_path, monkeypatch):
    monkeypatch.setenv("OCTILE_VLLM_CAST_INPUT", value)
    quantized, wide = checkpoint(tmp_path, ("channel", "int4"))
    expected, calls = run_layers(twin_of(wide), is_twin=True), spy_on_options(monkeypatch)
    with served(quantized) as model:
        assert_close(run_layers(model), expected, ROUNDED_AGAIN)
    assert [options and options.cast_input for options in calls] == [None] * 4 + [cast_input] * 3


@pytest.mark.parametrize("layout", ["awq", "int4", "nvfp4", "mxfp4", "mxfp8", "channel"])
def test_latent_attention_gets_the_values_of_its_projection(layout, tmp_path):
    sizes = {
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "kv_lora_rank": 512,
    }
    quantized, wide = checkpoint(tmp_path, layout, "deepseek_v3", num_hidden_layers=1, **sizes)
    expected = twin_of(wide).model.layers[0].self_attn.kv_b_proj.weight
    with served(quantized) as model:
        layer = model.model.layers[0].self_attn.kv_b_proj
        assert relative_error(get_and_maybe_dequant_weights(layer, torch.bfloat16), expected) < 4e-3


def test_linears_compile_into_one_graph(tmp_path):
    layouts = ("int4_zero_points", "nvfp4", "mxfp4", "mxfp8", "channel")
    quantized, _ = checkpoint(tmp_path, layouts, "llama", num_hidden_layers=len(layouts))
    with served(quantized) as model:
        layers = [layer.self_attn.qkv_proj for layer in model.model.layers]

        def project(x):
            return [layer(x)[0] for layer in layers]

        x = torch.randn(7, 256, device=next(model.parameters()).device)
        for actual, expected in zip(
            torch.compile(project, fullgraph=True)(x), project(x), strict=True
        ):
            assert_same_bits(actual, expected)
