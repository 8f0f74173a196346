"""Activations without a gate, and relu2, in the fused calls and the layer."""

import pytest
import torch
from support.four_bit import KINDS, kinds_of
from support.four_bit_cases import casts, extreme_instances, is_accepted, layer
from support.gemm_cases import check_all
from support.moe_cases import UNGATED, MoeCase, MoeTensors
from support.moe_instances import DIRECT, plain_instances, random_moe_case, with_random_formats
from support.tensors import assert_same_bits

import octile
from octile import Activation, Options

RELU2 = UNGATED["relu2"]
BIASES = "bfloat16", "float32"


@pytest.mark.parametrize("name", UNGATED)
def test_fp8_experts(device, name):
    case = MoeCase(9, 4, 272, 208, 2, activation=UNGATED[name], biases=BIASES)
    cases = [case]
    if device == "cuda":
        unfused = next(k.name for k in plain_instances() if "block_e4m3" in k.name)
        cases += [case.using(kernel=DIRECT), case.using(kernel=unfused)]
        cases += [case.but(tokens=700, inner=256, biases=(None, None), routing="wild")]
    check_all(cases, device)


def test_relu2_with_a_gate(device):
    case = MoeCase(32, 4, 272, 320, 2, activation=Activation("relu2"))
    cases = [case, layer(3, 4, 256, 336, 2, "nvfp4", activation=case.activation)]
    check_all(cases + [each.but(tokens=900) for each in cases if device == "cuda"], device)


def test_random_layers_in_the_formats_that_cast():
    cases = [with_random_formats(random_moe_case(seed)) for seed in range(24)]
    activations = [*UNGATED.values()] * 6
    check_all([c.but(activation=a) for c, a in zip(cases, activations, strict=True)], "cuda")


@pytest.mark.parametrize("kind", KINDS)
def test_4_bit_experts(device, kind):
    counts = (3,) if device == "cpu" else (1, 40, 600)
    check_all([layer(n, 4, 256, 336, 2, kind, activation=RELU2) for n in counts], device)


@pytest.mark.parametrize("name", UNGATED)
def test_the_4_bit_instances(name):
    cases = []
    for index, kernel in enumerate(extreme_instances()):
        kinds = kinds_of(kernel.manifest["format"])
        options = Options(kernel=kernel.name, cast_input=casts(kernel))
        case = layer(5, 3, 400, 208, 2, kinds[index % len(kinds)], options=options)
        case = case.but(activation=UNGATED[name])
        cases += [case, case.but(tokens=150, biases=BIASES, weights_on_input=index % 2 == 0)]
    accepted = [case for case in cases if is_accepted(case)]
    assert len(accepted) > len(cases) // 2
    check_all(accepted, "cuda")


@pytest.mark.parametrize("kind", [None, "nvfp4"])
def test_fused_mlp_and_the_layer(device, kind):
    for tokens in (5,) if device == "cpu" else (5, 1100):
        case = MoeCase(tokens, 1, 128, 256, 1, formats=(kind, kind), activation=RELU2, out="new")
        tensors = MoeTensors(case.but(biases=("bfloat16", None)), device)
        tensors.weights.fill_(1)
        weights, bias = (tensors.gate_up, tensors.down), tensors.biases[0]
        experts = octile.nn.Experts.from_weights(*weights, activation=RELU2, gate_up_bias=bias)
        with torch.no_grad():
            assert_same_bits(experts(tensors.x, tensors.ids, tensors.weights), tensors.run())
        matrices = [
            each.map(lambda t: t[0]) if kind else (each[0][0], each[1][0]) for each in weights
        ]
        tensors.out = octile.fused_mlp(tensors.x, *matrices, activation=RELU2, gate_up_bias=bias[0])
        tensors.check()


def test_a_new_layer_loads_such_a_state(device):
    weights = torch.randn(2, 128, 256, device=device), torch.randn(2, 256, 128, device=device)
    saved = octile.nn.Experts.from_weights(*weights, activation=RELU2)
    loaded = octile.nn.Experts(2, 256, 128, device=device, activation=RELU2)
    loaded.load_state_dict(saved.state_dict())
    inputs = [torch.randn(3, 256), torch.ones(3, 1).long(), torch.ones(3, 1)]
    assert_same_bits(*(each(*(t.to(device) for t in inputs)) for each in (loaded, saved)))


def test_a_compiled_cast_has_the_width_of_its_input(device):
    def cast(x):
        return octile.dequantize(octile.silu_mul_quantize(x, activation=RELU2)).sum(0)

    x = torch.randn(5, 129, device=device)
    assert_same_bits(torch.compile(cast, backend="aot_eager", fullgraph=True)(x), cast(x))


def test_mistakes_are_named(device):
    with pytest.raises(octile.ArgumentError, match="gated=False there is no up"):
        Activation(up_offset=1, gated=False)
    tensors = MoeTensors(MoeCase(2, 2, 64, 64, 1, activation=RELU2), device)
    with pytest.raises(octile.ArgumentError, match=r"\[E, 2 \* I, H\] .* gated=True"):
        octile.fused_moe(tensors.x, *tensors.arguments()[0])
    with pytest.raises(octile.ArgumentError, match=r"\[E, I, H\] .* gated=False"):
        gated = MoeTensors(MoeCase(2, 2, 64, 64, 1), device)
        octile.fused_moe(gated.x, *gated.arguments()[0], activation=RELU2)
