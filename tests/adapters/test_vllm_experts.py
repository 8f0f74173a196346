"""The plugin in real vLLM's expert layers, which its own code builds and loads, rank after rank."""

import pytest
import torch
from support.served_checkpoints import LAYOUTS
from support.tensors import assert_same_bits, relative_error
from support.vllm_layers import (
    CONFIGS,
    EXPERTS,
    HIDDEN,
    TOP_K,
    config_of,
    experts_layer,
    poisoned_reload,
    set_rank,
)
from support.vllm_layers import plugin as plugin
from support.vllm_layers import plugin_on as plugin_on

# isort: split
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4MoEMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

import octile
from octile.vllm._common import options_for
from octile.vllm._formats import MXFP4, NVFP4, Format
from octile.vllm._moe_methods import OctileMoEMethod

pytestmark = pytest.mark.usefixtures("plugin")
SUM_ERROR = 0.02  # shards round their sums apart
RECAST_ERROR = 0.04  # of shards that also cast the activation in other blocks of 128
GPT_OSS = {"activation": "swigluoai", "has_bias": True, "routed_experts_cls": GptOssRoutedExperts}


class Problem:
    """Random experts and tokens, and the whole layer's result."""

    def __init__(self, format, inner, seed=0, has_bias=False, **activation):
        torch.manual_seed(seed)
        self.is_mx = "mxfp4" in format
        fp4 = {"block": (1, 32), "dtype": torch.float4_e2m1fn_x2}
        cast = fp4 if self.is_mx else {"block": (128, 128)}
        sizes = (0.5 + torch.rand(EXPERTS, 1, 1)) / 16
        steps = 1 + torch.arange(inner) // cast["block"][1] % 3  # neighbours' scales differ
        gate_up = torch.randn(EXPERTS, 2 * inner, HIDDEN) * sizes / steps.repeat(2)[:, None]
        down = torch.randn(EXPERTS, HIDDEN, inner) * sizes * steps
        self.pairs = [octile.quantize(each, **cast) for each in (gate_up, down)]
        self.biases = [torch.randn(EXPERTS, n) if has_bias else None for n in (2 * inner, HIDDEN)]
        self.weights, self.ids = torch.rand(37, EXPERTS, dtype=torch.float32).topk(TOP_K)
        self.x = torch.randn(37, HIDDEN)
        self.expected = octile.fused_moe(
            # As in the plugin, MXFP4 is packed. Only then does the GPU leave few tokens uncast.
            *(self.x, *map(octile.pack, self.pairs), self.ids, self.weights),
            activation=octile.Activation(**activation),
            gate_up_bias=self.biases[0],
            down_bias=self.biases[1],
        )

    def tensors(self, layer):
        """Each of the layer's parameters, by name, with the checkpoint's tensor for it."""
        for name, parameter in list(layer.named_parameters()):
            index = name.startswith("w2")
            tensor = self.biases[index] if "bias" in name else self.pairs[index]["scale" in name]
            is_bytes = self.is_mx and "bias" not in name
            yield name, parameter, tensor.view(torch.uint8) if is_bytes else tensor

    def load(self, layer):
        for name, parameter, tensor in self.tensors(layer):
            if name == "w2_bias":  # only one rank may add it
                tensor = tensor * (layer.moe_config.tp_rank == 0)
            shards = ("w2",) if name.startswith("w2") else ("w1", "w3")
            for shard, part in zip(shards, tensor.chunk(len(shards), 1), strict=True):
                for expert in range(EXPERTS):
                    parameter.weight_loader(parameter, part[expert], name, shard, expert)

    def load_gpt_oss(self, layer):
        """Expert by expert, with gate and up in alternating rows."""
        for name, parameter, tensor in self.tensors(layer):
            stem = name.partition("_")[0]
            if stem == "w13":
                tensor = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
            for expert in range(EXPERTS):
                parameter.weight_loader(parameter, tensor[expert], name, f"gpt_oss_{stem}", expert)

    def call(self, layer, ids=None):
        assert type(layer.quant_method.moe_kernel.fused_experts).__name__ == "OctileExperts"
        return layer.forward_modular(self.x, self.weights, self.ids if ids is None else ids).float()


def load_first(layer, load):
    reload.record_metadata_for_reloading(layer)
    load(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def reload_weights(layer, load):
    with poisoned_reload(layer):
        load(layer)


@pytest.mark.parametrize(
    ("format", "inner", "ranks", "by_expert"),
    [
        *((format, 256, 1, False) for format in CONFIGS),
        *((format, 256, 2, ep) for format in ("block", "mxfp4") for ep in (False, True)),
        ("mxfp4", 384, 4, False),
        ("mxfp4", 1408, 8, False),  # from here on, even shards would end inside blocks
        ("mxfp4", 160, 4, False),  # the last rank gets nothing
        ("compressed_mxfp4", 352, 2, False),
        ("block", 384, 8, False),
        ("compressed_block", 384, 2, False),
    ],
)
def test_the_ranks_experts_sum_to_the_whole_layer(format, inner, ranks, by_expert, monkeypatch):
    problem, total = Problem(format, inner, limit=1.5), 0
    for rank in range(ranks):
        set_rank(rank, ranks, monkeypatch, by_expert)
        layer = experts_layer(CONFIGS[format](), inner, swiglu_limit=1.5)
        total += problem.call(load_first(layer, problem.load))
    is_recast = problem.is_mx and inner // ranks % 128
    assert relative_error(total, problem.expected) < (RECAST_ERROR if is_recast else SUM_ERROR)


def test_biases_follow_shards_of_whole_blocks(monkeypatch):
    problem, total = Problem("mxfp4", 224, has_bias=True), 0
    for rank in range(2):
        set_rank(rank, 2, monkeypatch)
        layer = experts_layer(CONFIGS["mxfp4"](), 224, has_bias=True)
        total += problem.call(load_first(layer, problem.load))
    assert relative_error(total, problem.expected) < SUM_ERROR


def test_a_models_own_shards_that_split_blocks_are_refused():
    layer = experts_layer(CONFIGS["mxfp4"](), 256)
    layer.moe_config.intermediate_size_per_partition_unpadded = 48  # as Kimi-K3 over 64 ranks
    with pytest.raises(octile.UnsupportedError, match=r"48 .* splits MXFP4's blocks"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize(("inner", "ranks"), [(160, 1), (256, 1), (224, 2)])
def test_gpt_oss_loads_expert_by_expert_and_again(inner, ranks, monkeypatch):
    activation = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
    first, second = (Problem("mxfp4", inner, seed, True, **activation) for seed in range(2))
    before = after = 0
    for rank in range(ranks):
        set_rank(rank, ranks, monkeypatch)
        layer = experts_layer(GptOssMxfp4Config(), inner, **GPT_OSS)
        before += first.call(load_first(layer, first.load_gpt_oss))
        reload_weights(layer, second.load_gpt_oss)
        layer.quant_method.process_weights_after_loading(layer)  # trainers call it once more
        after += second.call(layer)
    assert relative_error(before, first.expected) < SUM_ERROR
    assert relative_error(after, second.expected) < SUM_ERROR


def test_gpt_oss_in_nvfp4_has_one_global_scale_for_gate_and_up():
    activation = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
    problem = Problem("mxfp4", 128, **activation)
    weights = [octile.Nvfp4.quantize(octile.dequantize(pair)) for pair in problem.pairs]
    layer = experts_layer(config_of(LAYOUTS["nvfp4"].config), 128, **GPT_OSS | {"has_bias": False})
    layer.w13_weight_global_scale.data.fill_(torch.nan)
    for stem, weight in zip(("w13", "w2"), weights, strict=True):
        data, scale = (each.view(torch.uint8) for each in (weight.data, weight.scale))
        if stem == "w13":
            data, scale = (torch.stack(t.chunk(2, 1), 2).flatten(1, 2) for t in (data, scale))
        getattr(layer, f"{stem}_weight_packed").data.copy_(data)
        getattr(layer, f"{stem}_weight_scale").data.view(torch.uint8).copy_(scale)
        first = getattr(layer, f"{stem}_weight_global_scale").data.view(EXPERTS, -1)[:, 0]
        first.copy_(1 / weight.global_scale.flatten())
    layer.quant_method.process_weights_after_loading(layer)
    expected = octile.fused_moe(
        *(problem.x, *map(octile.pack, weights), problem.ids, problem.weights),
        activation=octile.Activation(**activation),
    )
    assert_same_bits(problem.call(layer), expected.float())


@pytest.mark.parametrize("has_bias", [False, True])
def test_shards_with_a_partial_block_load_again(has_bias, monkeypatch):
    problems, totals = [Problem("block", 384, seed, has_bias) for seed in range(3)], [0, 0, 0]
    for rank in range(2):
        set_rank(rank, 2, monkeypatch)
        layer = experts_layer(CONFIGS["block"](), 384, has_bias=has_bias)
        assert layer.w2_weight.shape[-1] == 192
        totals[0] += problems[0].call(load_first(layer, problems[0].load))
        reload_weights(layer, problems[1].load)
        totals[1] += problems[1].call(layer)
        problems[2].load(layer)
        totals[2] += problems[2].call(layer)
        assert len(layer.get_expert_weights()) == 4 + 2 * has_bias
    for problem, total in zip(problems, totals, strict=True):
        assert relative_error(total, problem.expected) < RECAST_ERROR


@pytest.mark.parametrize("format", ["block", "compressed_block", "mxfp4", "compressed_mxfp4"])
def test_results_follow_the_weights_after_a_reload(format):
    first, second, third = (Problem(format, 128, seed) for seed in range(3))
    layer = load_first(experts_layer(CONFIGS[format](), 128), first.load)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    reload_weights(layer, second.load)
    assert relative_error(second.call(layer), second.expected) < SUM_ERROR

    for tensor in layer.get_expert_weights():  # as the expert load balancer moves them
        tensor.data.view(torch.uint8).copy_(tensor.data.view(torch.uint8).roll(1, 0))
    moved = (second.ids + 1) % EXPERTS
    assert relative_error(second.call(layer, moved), second.expected) < SUM_ERROR

    if third.is_mx:
        with pytest.raises(octile.UnsupportedError, match=r"packed.*reload_weights"):
            third.load(layer)
        assert relative_error(second.call(layer, moved), second.expected) < SUM_ERROR
        reload_weights(layer, third.load)
    else:
        third.load(layer)
    assert relative_error(third.call(layer), third.expected) < SUM_ERROR
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]


@pytest.mark.parametrize(
    ("layout", "inner", "hidden", "ranks"),
    [
        ("block", 1536, 4096, 8),  # Qwen3-235B
        ("block", 2048, 7168, 8),
        ("channel", 704, 2816, 1),
        ("mxfp8", 768, 2048, 1),
        ("mxfp4", 1536, 4096, 8),
        ("mxfp4", 2880, 2880, 8),
        ("mxfp4", 1408, 2048, 8),
        ("int4", 2048, 7168, 8),  # Kimi-K2.5
        ("awq", 768, 2048, 2),
        ("gptq", 768, 2048, 2),
        ("modelopt_nvfp4", 768, 2048, 1),
    ],
)
def test_packing_adds_little_to_the_memory_of_experts(layout, inner, hidden, ranks, monkeypatch):
    """Stock vLLM holds at least the loaded tensors. Humming and Marlin pad MXFP4 shards to 128."""
    set_rank(0, ranks, monkeypatch)
    with torch.device("meta"):
        layer = experts_layer(config_of(LAYOUTS[layout].config), inner, hidden)
        stock = sum(parameter.nbytes for parameter in layer.parameters())
        layer.quant_method.process_weights_after_loading(layer)
    if layout == "mxfp4":
        shard = inner // ranks
        stock = EXPERTS * 3 * hidden * (shard + -shard % 128) * 17 / 32
    assert isinstance(layer.quant_method, OctileMoEMethod)
    assert sum(parameter.nbytes for parameter in layer.parameters()) <= 1.02 * stock


def test_experts_without_an_exchange_reserve_none_of_vllms_workspace(monkeypatch):
    problem = Problem("mxfp4", 128)
    layer = load_first(experts_layer(CONFIGS["mxfp4"](), 128), problem.load)
    with monkeypatch.context() as patch:
        patch.setattr(modular_kernel, "current_workspace_manager", None)
        direct = problem.call(layer)
    # With an exchange, vLLM's modular kernel calls the same layer.
    arguments = problem.x, problem.weights, problem.ids, None, None
    assert_same_bits(Mxfp4MoEMethod.apply(layer.quant_method, layer, *arguments).float(), direct)


@pytest.mark.parametrize("cast", ["", "0", "1"])
@pytest.mark.parametrize("format", [MXFP4, NVFP4, Format("int4", 32)])
def test_the_workspace_is_no_larger_than_that_of_vllms_leanest_kernel(format, cast, monkeypatch):
    """That is gpt-oss's, which holds the activation and the second product in bfloat16."""
    monkeypatch.setenv("OCTILE_VLLM_CAST_INPUT", cast)
    settings = {"weight_format": format.name, "options": options_for(format)}
    for experts, hidden, inner, top_k in ((32, 2880, 2880, 4), (384, 7168, 256, 8)):
        for tokens in (1, 64, 8192):
            sizes = tokens, experts, hidden, inner, top_k
            plan = octile.explain_moe(*sizes, group=format.group, **settings)
            assert plan.workspace_bytes <= 1.002 * tokens * top_k * (inner + hidden) * 2 + 2**20


@pytest.mark.parametrize(
    ("layout", "inner", "ranks"),
    [
        *((layout, 256, 1) for layout in ("channel", "mxfp8", "mxfp4", "awq", "int4", "nvfp4")),
        ("block", 384, 2),
        ("modelopt_tensor", 128, 1),
        ("modelopt_nvfp4", 464, 4),  # as Nemotron's 1,856, even shards would split groups
    ],
)
def test_experts_without_a_gate(layout, inner, ranks, monkeypatch):
    tokens, cast = Problem("block", 128), LAYOUTS[layout].cast
    shapes = {"w13": (inner, HIDDEN), "w2": (HIDDEN, inner)}
    casts = {n: [cast(torch.randn(s) / 16) for _ in range(EXPERTS)] for n, s in shapes.items()}
    up, down = (torch.stack([octile.dequantize(w).float() for w, _ in casts[n]]) for n in shapes)
    y = ((tokens.x.float() @ up.mT).relu().square() @ down.mT).transpose(0, 1)
    expected = (y.take_along_dim(tokens.ids[..., None], 1) * tokens.weights[..., None]).sum(1)
    no_gate = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
    total = 0
    for rank in range(ranks):
        set_rank(rank, ranks, monkeypatch)
        layer = experts_layer(config_of(LAYOUTS[layout].config), inner, **no_gate)
        for stem, experts in casts.items():
            for expert, (_, parts) in enumerate(experts):
                for last, tensor in parts.items():
                    parameter = getattr(layer, name := f"{stem}_{last}")
                    parameter.weight_loader(parameter, tensor, name, stem[:2], expert)
        layer.quant_method.process_weights_after_loading(layer)
        total += tokens.call(layer)
    assert relative_error(total, expected) < (0.015 if layout.endswith(("4", "awq")) else 0.06)
