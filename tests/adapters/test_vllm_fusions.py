"""The steps between the GEMMs, in vLLM's own modules and under its own compiler passes."""

import types

import pytest
import torch
from support.served_checkpoints import LAYOUTS
from support.tensors import assert_same_bits, relative_error
from support.vllm_layers import EXPERTS, HIDDEN, TOP_K, config_of, set_rank
from support.vllm_layers import plugin as plugin
from support.vllm_layers import plugin_on as plugin_on
from torch._inductor.compile_fx import compile_fx

# isort: split
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers import activation, layernorm, linear
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.models.llama import LlamaMLP

from octile.vllm import _linear, _mlp, _router

pytestmark = pytest.mark.usefixtures("plugin")
RECAST_ERROR = 0.03  # one side rounds to bfloat16 before a cast, and so to other FP8 values


def loaded(model, layout):
    """The model after the plugin's steps, with the same random weights on every rank."""
    _linear.take_over_linears(model)
    _mlp.take_over_mlps(model)
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, (layernorm.RMSNorm, layernorm.GemmaRMSNorm)):
            layer.weight.data.uniform_(0.5, 1.5)
        if isinstance(layer, linear.LinearBase):
            values = torch.randn(layer.output_size, layer.input_size) / 16
            parts = LAYOUTS[layout].cast(values)[1] | {"bias": torch.randn(layer.output_size)}
            for name, parameter in layer.named_parameters():
                parameter.weight_loader(parameter, parts[name])
            layer.quant_method.process_weights_after_loading(layer)
    return model


def mlp(layout="block", kind=LlamaMLP, act_fn=None, inner=512, **settings):
    block = kind(HIDDEN, inner, "silu", config_of(LAYOUTS[layout].config), prefix="a", **settings)
    block.act_fn = act_fn or block.act_fn
    return block


def unfused(block, x):
    return block.down_proj(block.act_fn.forward_native(block.gate_up_proj(x)[0]))[0]


@pytest.mark.parametrize(
    ("layout", "make_activation"),
    [
        ("block", activation.SiluAndMul),
        *((name, activation.SiluAndMul) for name in ("channel", "mxfp8", "mxfp4", "awq")),
        ("modelopt_nvfp4", lambda: activation.GeluAndMul("tanh")),
        ("block", lambda: activation.GeluAndMul("tanh")),
        ("block", lambda: activation.SiluAndMulWithClamp(1.0, 1.702, 1.0)),
        ("block", lambda: activation.SituAndMul(0.5, 0.75)),
    ],
)
def test_a_feed_forward_block_is_one_call(layout, make_activation):
    block = loaded(mlp(layout, act_fn=make_activation(), bias=True), layout)
    x = torch.randn(7, HIDDEN)
    assert isinstance(block, _mlp.FusedMlp)
    assert relative_error(block(x), unfused(block, x)) < RECAST_ERROR


def test_the_ranks_blocks_are_summed_with_one_bias(monkeypatch):
    x, shares = torch.randn(7, HIDDEN), []
    expected = loaded(mlp(bias=True), "block")(x)
    monkeypatch.setattr(_mlp, "tensor_model_parallel_all_reduce", shares.append)
    for rank in range(2):
        set_rank(rank, 2, monkeypatch)
        loaded(mlp(bias=True), "block")(x)
    assert relative_error(sum(shares), expected) < 0.01


class Scaled(LlamaMLP):
    def forward(self, x):
        return super().forward(x) * 2


class WithResidual(LlamaMLP):
    def forward(self, x):
        return x.add_(super().forward(x))


class Branching(LlamaMLP):
    def forward(self, x):
        return super().forward(x) if x.shape[0] else x


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        *(("block", {"kind": kind}) for kind in (Scaled, WithResidual, Branching)),
        ("block", {"act_fn": torch.nn.GLU()}),
    ],
)
def test_other_blocks_keep_their_own_forward(layout, settings):
    assert not isinstance(loaded(mlp(layout, **settings), layout), _mlp.FusedMlp)


@pytest.mark.parametrize("layout", ["channel", "int4"])
def test_a_block_with_rotations_keeps_its_own_forward(layout):
    rotation = {
        "type": "hadamard",
        "head_dim": 64,
        "apply": [{"targets": ["re:.*down_proj"], "location": "input"}],
    }
    settings = LAYOUTS[layout].config | {"transform_config": {"config_groups": {"v": rotation}}}
    block = LlamaMLP(HIDDEN, 512, "silu", config_of(settings), prefix="a")
    _linear.take_over_linears(block)
    _mlp.take_over_mlps(block)
    assert block.down_proj.quant_method.input_transform is not None
    assert not isinstance(block, _mlp.FusedMlp)


def test_blocks_stay_apart_for_lora(plugin):
    plugin.lora_config = types.SimpleNamespace(max_loras=1)
    assert not isinstance(loaded(mlp(), "block"), _mlp.FusedMlp)


def compiled(function, config, *inputs):
    """Its results under vLLM's passes and Inductor, and the Octile operators that then ran."""
    config.model_config.using_transformers_backend = lambda: False
    backend = VllmBackend(config)
    backend.configure_post_pass()

    def compile_graph(graph, examples):
        with pass_context(Range(1, 64)):
            settings = backend.inductor_config | {"force_disable_caches": True}
            return compile_fx(graph, examples, config_patches=settings)

    for each in inputs:
        torch._dynamo.mark_dynamic(each, 0)
    function = torch.compile(function, backend=compile_graph, fullgraph=True)
    # As in an engine, no default device is set: Dynamo cannot trace vLLM's parameters under one.
    with torch.no_grad(), torch.overrides._pop_mode_temporarily():
        function(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = function(*inputs)
    names = [event.name for event in profile.events() if event.name.startswith("octile::")]
    return results, [name.removeprefix("octile::") for name in names]


def test_norms_join_the_layers_that_alone_read_them(plugin):
    def projection(layout):
        config = config_of(LAYOUTS[layout].config)
        layer = linear.ColumnParallelLinear(
            HIDDEN, HIDDEN, quant_config=config, prefix="a", return_bias=False
        )
        return loaded(layer, layout)

    block, channel, mxfp4 = map(projection, ("block", "channel", "mxfp4"))
    feed_forward, nvfp4_feed_forward = (loaded(mlp(n), n) for n in ("block", "modelopt_nvfp4"))
    norm, gemma = layernorm.RMSNorm(HIDDEN), layernorm.GemmaRMSNorm(HIDDEN)
    head = layernorm.RMSNorm(64)
    loaded(torch.nn.Sequential(norm, gemma, head), None)

    def layers(x, residual):
        y = block(norm.forward_native(x))
        y, total = gemma.forward_native(y, residual)
        y, total = norm.forward_native(channel(y), total)
        y = feed_forward(y.view(-1, HIDDEN))
        four_bit = mxfp4(norm.forward_native(3 * x))
        four_bit, other_total = norm.forward_native(four_bit, 2 * x)
        four_bit = nvfp4_feed_forward(four_bit)
        # None of these may be fused.
        shared = norm.forward_native(x)
        by_head = block(head.forward_native(x.view(-1, 4, 64)).view(-1, HIDDEN))
        return y, total, block(shared), shared, by_head, four_bit, other_total

    inputs = torch.randn(7, HIDDEN), torch.randn(7, HIDDEN)
    before = [each.clone() for each in inputs]
    results, names = compiled(layers, plugin, *inputs)
    assert [names.count(each) for each in ("norm_linear", "norm_mlp", "frozen_linear")] == [3, 2, 3]
    for given, copy in zip(inputs, before, strict=True):
        assert_same_bits(given, copy)
    with torch.no_grad():
        for result, expected in zip(results, layers(*before), strict=True):
            assert relative_error(result, expected) < 3 * RECAST_ERROR  # over four casts


class Block(torch.nn.Module):
    """A norm and experts, as a model holds them. `inner` says whether they hold their gate."""

    def __init__(self, inner=True, shared_inner=0, **settings):
        super().__init__()
        self.norm = layernorm.RMSNorm(HIDDEN)
        self.gate = GateLinear(HIDDEN, EXPERTS, bias=not inner, prefix="gate")
        self.shared = mlp(inner=shared_inner, reduce_results=False) if shared_inner else None
        loaded(torch.nn.ModuleList([self.norm, *filter(None, [self.shared])]), "block")
        for parameter in self.gate.parameters():
            parameter.data.normal_(0, 0.1)
        settings |= {"gate": self.gate if inner else None, "shared_experts": self.shared}
        config = config_of(LAYOUTS["block"].config)
        self.runner = FusedMoEFactory(
            EXPERTS, TOP_K, HIDDEN, 128, quant_config=config, prefix="a.0.experts", **settings
        )
        experts = self.runner.routed_experts
        for name, parameter in experts.named_parameters():
            if name.startswith("w"):
                values = 2.0**-9 if "scale" in name else 32 * torch.randn(parameter.shape)
                parameter.data.copy_(torch.as_tensor(values))
        experts.quant_method.process_weights_after_loading(experts)
        _router.take_over_routers(self)
        _router.take_over_shared_experts(self)

    def forward(self, x, residual):
        x, total = self.norm.forward_native(x * 2, residual)
        logits = x if self.runner.gate else self.gate(x)[0]
        return self.runner(x.view(-1, HIDDEN), logits), total


def in_a_step(config, is_padding=None):
    layers = config.compilation_config.static_forward_context
    return override_forward_context(ForwardContext(layers, {}, {}, is_padding=is_padding))


def vllms_choice(block, x):
    """By vLLM's grouped top-k in plain PyTorch, of which its other routers are special cases."""
    router = block.runner.router
    logits = torch.nn.functional.linear(x.float(), block.gate.weight.float())
    logits += 0 if block.gate.bias is None else block.gate.bias
    groups = (getattr(router, name, 1) for name in ("num_expert_group", "topk_group"))
    scale = getattr(router, "routed_scaling_factor", 1.0)
    return grouped_topk.__wrapped__(
        *(x, logits, TOP_K, router.renormalize, *groups, router.scoring_func, scale),
        getattr(router, "e_score_correction_bias", None),
    )


def vllms_result(block, x):
    y = block.runner.routed_experts.forward_modular(x, *vllms_choice(block, x))
    y *= block.runner.routed_scaling_factor
    return y + block.shared(x) if block.shared else y


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
SIGMOID = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
SCALED_OUTPUT = {
    "shared_inner": 512,
    "routed_scaling_factor": 2.5,
    "apply_routed_scale_to_output": True,
}
JOINED = SCALED_OUTPUT | {"shared_inner": 128}  # the routed experts' width


@pytest.fixture
def plain_top_k(device, monkeypatch):
    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", str(int(device == "cpu")))


@pytest.mark.parametrize(
    ("settings", "has_bias"),
    [
        ({}, False),
        ({"renormalize": False}, False),
        (GROUPS, False),
        (SIGMOID, True),
        (GROUPS | SIGMOID | {"shared_inner": 512}, True),
        (SIGMOID | SCALED_OUTPUT, True),
        (GROUPS | SIGMOID | JOINED, True),
    ],
)
def test_octile_chooses_the_experts_that_vllm_would(settings, has_bias, plugin, plain_top_k):
    bias = torch.randn(EXPERTS, dtype=torch.float32) / 4 if has_bias else None
    # With fewer tokens, a joined shared expert would run on the direct kernels. They round their
    # sums otherwise than the GEMMs that run it for `vllms_result`.
    block, x = Block(e_score_correction_bias=bias, **settings), torch.randn(40, HIDDEN)
    assert isinstance(block.runner, _router.OctileRunner)
    recorded = []
    block.runner.router.set_capture_fn(recorded.append)
    with in_a_step(plugin), torch.no_grad():
        assert relative_error(block.runner(x, x), vllms_result(block, x)) < 0.005
    assert torch.equal(recorded[0].sort().values, vllms_choice(block, x)[1].sort().values)


@pytest.mark.parametrize("tokens", [3, 300])  # vLLM overlaps the shared experts up to 256
def test_the_sum_goes_into_the_shared_experts_result(tokens, plugin, plain_top_k):
    block, x, results = Block(**SCALED_OUTPUT), torch.randn(tokens, HIDDEN), []
    block.shared.register_forward_hook(lambda layer, inputs, y: results.append(y))
    with in_a_step(plugin), torch.no_grad():
        y = block.runner(x, x)
        assert y.data_ptr() == results[0].data_ptr() or (tokens == 3 and y.is_cuda)
        assert relative_error(y, vllms_result(block, x)) < 0.005
        # A model that gives the shared experts their own input gets vLLM's scale and add.
        assert relative_error(block.runner(x, x, shared_experts_input=x), y) < 0.005


def test_a_shared_expert_of_two_layers_joins_only_one(plugin, plain_top_k):
    first, x = Block(**JOINED), torch.randn(40, HIDDEN)
    del plugin.compilation_config.static_forward_context["a.0.experts"]
    second = Block(**SCALED_OUTPUT)
    second.shared = second.runner._shared_experts._layer = first.shared
    _router.take_over_shared_experts(second)
    assert first.runner.is_joined and not second.runner.is_joined
    first.shared.down_proj.weight_scale_inv.data *= 4
    plugin.compilation_config.static_forward_context["a.0.experts"] = first.runner
    with in_a_step(plugin), torch.no_grad():
        assert relative_error(first.runner(x, x), vllms_result(first, x)) < 0.005


def test_tokens_that_pad_the_batch_take_no_expert(plugin):
    block, x = Block(), torch.randn(8, HIDDEN)
    with in_a_step(plugin, torch.arange(16) >= 5), torch.no_grad():
        assert block.runner(x, x).any(1).tolist() == [True] * 5 + [False] * 3


@pytest.mark.parametrize(
    "settings",
    [{"custom_routing_function": lambda **_: None}, GROUPS | {"num_expert_group": 3}],
)
def test_other_routers_stay_with_vllm(settings):
    assert not isinstance(Block(**settings).runner, _router.OctileRunner)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        SCALED_OUTPUT,
        {"inner": False},
        JOINED,
        *(each | {"inner": False} for each in (SCALED_OUTPUT, JOINED)),
    ],
)
def test_the_norm_joins_the_router(settings, plugin, plain_top_k):
    block, x, residual = Block(**settings), torch.randn(7, HIDDEN), torch.randn(7, HIDDEN)
    with in_a_step(plugin), torch.no_grad():
        (y, total), names = compiled(block, plugin, x, residual)
        normed, expected_total = block.norm.forward_native(x * 2, residual)
        assert relative_error(y, vllms_result(block, normed)) < 2 * RECAST_ERROR
    assert_same_bits(total, expected_total)
    assert "norm_experts" in names
