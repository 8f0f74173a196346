"""The plugin in real vLLM's expert layers, which its own code builds and loads, rank after rank."""

import pytest
import torch
from support.tensors import relative_error
from support.vllm_layers import CONFIGS, EXPERTS, HIDDEN, TOP_K, experts_layer, set_rank
from support.vllm_layers import plugin as plugin

# isort: split
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

import octile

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
            *(self.x, *self.pairs, self.ids, self.weights),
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
    """As vLLM's `reload_weights`. The memory that it leaves uninitialized holds NaN."""
    empty = torch.empty_strided

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty_strided", poisoned)
        reload.initialize_layerwise_reload(layer)
        load(layer)
        reload.finalize_layerwise_reload(layer, None)


@pytest.mark.parametrize(
    ("format", "inner", "ranks", "by_expert"),
    [
        *((format, 256, 1, False) for format in CONFIGS if format != "per_channel"),
        *((format, 256, 2, ep) for format in ("block", "mxfp4") for ep in (False, True)),
        ("mxfp4", 384, 4, False),
        ("mxfp4", 1408, 8, False),  # from here on, even shards would end inside blocks
        ("mxfp4", 160, 4, False),  # the last rank gets nothing
        ("compressed_mxfp4", 352, 2, False),
        ("block", 384, 8, False),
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
    ("format", "inner", "hidden", "ranks"),
    [
        ("block", 1536, 4096, 8),
        ("block", 768, 2048, 4),
        ("block", 2048, 7168, 8),
        ("mxfp4", 1536, 4096, 8),
        ("mxfp4", 2880, 2880, 8),
        ("mxfp4", 1408, 2048, 8),
    ],
)
def test_experts_take_the_memory_of_their_values(format, inner, hidden, ranks, monkeypatch):
    """The first is Qwen3-235B. Stock vLLM pads MXFP4 shards to 64 or more, and FP8 not at all."""
    set_rank(0, ranks, monkeypatch)
    with torch.device("meta"):
        layer = experts_layer(CONFIGS[format](), inner, hidden)
        layer.quant_method.process_weights_after_loading(layer)
    shard = inner // ranks
    bytes_a_row = (shard + -shard % 64) * 17 / 32 if format == "mxfp4" else shard
    size = sum(parameter.nbytes for parameter in layer.parameters())
    assert size <= 1.02 * EXPERTS * 3 * hidden * bytes_a_row
