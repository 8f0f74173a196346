"""INT4 and NVFP4 in the layers: the published layouts, options, gradients and memory."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.calls import assert_same_results
from support.published import FOUR_BIT_CONFIGS, publish
from support.tensors import assert_same_bits, relative_error
from torch import nn

import octile
from octile.nn import Experts, Linear

N, K = 96, 256
UNCAST_ERROR, EXPERTS_ERROR = 4e-3, 1.2e-2
GRADIENT_ERROR = 0.08  # of experts: the weights, and three other operands, are cast to FP8
LAYOUTS = sorted({*FOUR_BIT_CONFIGS} - {"gptq_v2", "gptqmodel"})  # only a config declares those
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
both_formats = pytest.mark.parametrize("format", ["int4", "nvfp4"])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def published(layout, seed=0):
    return publish(normal(N, K, seed=seed) * (1 + seed), layout)


def empty(device="cpu", gptq_version=1, **keywords):
    layer = Linear(K, N, False, device, **keywords)
    layer.gptq_version = gptq_version
    return layer


def loaded(state, device="cpu", **keywords):
    layer = empty(device, **keywords)
    layer.load_state_dict(state)
    return layer


def assert_same_state(layer, state):
    assert_same_results({name: t.cpu() for name, t in layer.state_dict().items()}, state)


@every_layout
def test_a_published_layout_loads_runs_packed_and_is_given_back(layout, device):
    (values, state), x = published(layout), normal(5, K).bfloat16()
    assigned = empty("meta")
    assigned.load_state_dict({name: t.to(device) for name, t in state.items()}, assign=True)
    for layer in (loaded(state, device), copy.deepcopy(assigned), loaded(state).to(device)):
        assert_same_bits(layer.dequantize().cpu(), values)
        assert (
            relative_error(layer(x.to(device)).cpu(), x.double() @ values.double().T) < UNCAST_ERROR
        )
        assert layer.quantized_weight().is_packed
        assert layer.weight.nbytes <= 1.05 * sum(each.nbytes for each in state.values())
        assert_same_state(layer, state)


def test_a_pickled_layer_keeps_its_layout(tmp_path):
    layer = loaded(state := published("nvfp4")[1])
    torch.save(layer, tmp_path / "layer.pt")
    torch.save(dict(layer.named_parameters()), tmp_path / "parameters.pt")
    assert_same_state(torch.load(tmp_path / "layer.pt", weights_only=False), state)
    assert_same_state(loaded(torch.load(tmp_path / "parameters.pt")), state)


def test_every_divisor_is_given_back():
    """Some have the reciprocal of their neighbour."""
    _, state = published("nvfp4")
    divisors = torch.linspace(1.5, 2, 99)
    divisors = divisors[1 / (1 / divisors) != divisors]
    assert len(divisors) > 3
    for divisor in divisors[:4]:
        assert_same_state(loaded(state := state | {"weight_global_scale": divisor[None]}), state)


@every_layout
def test_a_write_to_a_published_state_reaches_the_layer(layout, tmp_path):
    values, state = published(layout, seed=1)
    dcp.save(loaded(state).state_dict(), checkpoint_id=tmp_path)
    dcp.load((layer := loaded(published(layout)[1])).state_dict(), checkpoint_id=tmp_path)
    assert_same_bits(layer.dequantize(), values)
    assert_same_state(layer, state)


def test_a_distributed_checkpoint_never_gives_codes_without_their_zero_points(tmp_path):
    dcp.save(loaded(published("int4_zero_points")[1]).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="no place for them all"):
        dcp.load(loaded(published("int4")[1]).state_dict(), checkpoint_id=tmp_path)


@every_layout
def test_accelerate_offloads_a_published_layout(layout, device):
    accelerate = pytest.importorskip("accelerate")
    (_, state), x = published(layout), normal(5, K).bfloat16().to(device)
    offloaded = accelerate.cpu_offload(loaded(state), torch.device(device))
    for _ in range(2):
        assert_same_bits(offloaded(x), loaded(state, device)(x))


@pytest.mark.parametrize(
    ("layout", "name", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "g_idx reorders"),
        ("gptq", "qweight", lambda t: t.repeat(2, 1), "this layer needs"),
        ("int4", "weight_shape", lambda t: t // 2, "weight_shape is"),
        ("int4", "weight_scale", lambda t: t.repeat(1, 2), "fits no format"),
        ("int4_zero_points", "weight_zero_point", lambda t: t.T, "zero_point has shape"),
        ("nvfp4", "weight_global_scale", lambda t: t.repeat(3), "must broadcast"),
    ],
)
def test_what_cannot_run_is_named_and_changes_nothing(layout, name, change, message):
    layer, (_, state) = loaded(before := published("int4", 1)[1]), published(layout)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | {name: change(state[name])})
    assert_same_state(layer, before)


@pytest.mark.parametrize(("layout", "name"), [("nvfp4", "weight_global_scale"), ("awq", "qzeros")])
def test_a_weight_that_lacks_its_third_tensor_is_not_multiplied(layout, name):
    layer, (_, state) = Linear(K, N, False, format="nvfp4"), published(layout)
    del state[name]
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict(state)
    with pytest.raises(octile.ArgumentError, match="but not the weight's other tensors"):
        layer(normal(2, K))


def test_a_layer_is_made_from_a_weight(device):
    weight = octile.Int4.quantize(normal(N, K).to(device), 64, symmetric=False)
    x, bias = (normal(*shape).to(device, torch.bfloat16) for shape in ((5, K), (N,)))
    for given in (weight, octile.pack(weight)):
        layer = Linear.from_weight(given, bias)
        assert layer.weight.dtype == torch.bfloat16
        assert_same_results([*layer.state_dict().values()], [*weight, bias])
        assert_same_bits(layer(x), octile.quantized_linear(x, octile.pack(weight), bias))
    with pytest.raises(octile.ArgumentError, match=r"must be \[N, K\]"):
        Linear.from_weight(octile.Nvfp4.quantize(normal(2, N, K)))


def test_the_state_has_a_version_that_earlier_releases_refuse():
    experts = Experts(2, K, 128, format="nvfp4")
    layers = nn.Sequential(Linear(K, N, format="int4"), experts)
    assert [layers.state_dict()._metadata[name]["version"] for name in "01"] == [4, 3]


def routed(device):
    x, shares = normal(12, K).to(device, torch.bfloat16), normal(12, 3).to(device).softmax(-1)
    return x, *shares.topk(2)[::-1]


def experts_of(format, device, **keywords):
    gate_up, down = normal(3, 256, K) / 16, normal(3, K, 128) / 12
    weights = (each.to(device, torch.bfloat16) for each in (gate_up, down))
    return Experts.from_weights(*weights, format=format, **keywords)


@both_formats
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_through_frozen_experts(format, compiled, device):
    layer, results = experts_of(format, device), []
    twin = copy.deepcopy(layer).requires_grad_()
    torch.compiler.reset()
    for run in (
        torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer,
        twin,
    ):
        x, ids, shares = routed(device)
        y = run(x.requires_grad_(), ids, shares.requires_grad_())
        results.append(
            [y.detach(), *torch.autograd.grad(y, (x, shares), normal(12, K, seed=1).to(y))]
        )
    errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
    assert errors[0] < EXPERTS_ERROR and max(errors) < GRADIENT_ERROR, errors


@pytest.mark.parametrize("how", ["eager", "gradient", "compiled", "exported"])
def test_the_layers_options_reach_their_calls(how):
    """The library refuses the name of an instance that it lacks, wherever the tensors are."""
    x, ids, shares = routed("cpu")
    x.requires_grad_(how == "gradient")
    lacked = octile.Options(kernel="no_such_kernel", cast_input=True)
    linear = octile.nn.convert(nn.Linear(K, N), format="int4", options=lacked)
    for layer, inputs in (
        (linear, (x,)),
        (experts_of("nvfp4", "cpu", options=lacked), (x, ids, shares)),
    ):
        torch.compiler.reset()
        if how == "compiled":
            layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
        if how == "exported":
            layer = torch.export.export(layer, inputs).module()
        with pytest.raises(octile.OctileError, match="no_such_kernel"):
            layer(*inputs)
    with pytest.raises(octile.ArgumentTypeError, match=r"must be octile\.Options"):
        linear.options = {"cast_input": True}


@pytest.mark.parametrize("experts", [3, 16])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (16, 1), (1, 16, 1)])
def test_experts_broadcast_a_global_scale_as_the_calls_do(experts, shape):
    data, scale, _ = octile.Nvfp4.quantize(normal(experts, 16, 16))
    weight = octile.Nvfp4(data, scale, normal(*shape, seed=1))
    activation = octile.Activation("relu2", gated=False)
    layer = Experts.from_weights(weight, weight, activation=activation)
    twin = Experts(experts, 16, 16, activation=activation)
    twin.load_state_dict(layer.state_dict())
    for held in (*layer.quantized_weights(), *twin.quantized_weights()):
        assert_same_bits(octile.dequantize(held), octile.dequantize(weight))
