"""The frozen `octile.nn.Experts`: its gradients and its state."""

import copy

import pytest
import torch
from support.calls import also_emulated, assert_same_results
from support.tensors import assert_same_bits
from support.trained_experts import (
    assert_near,
    float64_layer,
    frozen_layer,
    step,
)

import octile

device = also_emulated
FORMATS = ("block", "per_row", "per_tensor", "mxfp8", "mxfp4", "int4", "nvfp4")
pytestmark = pytest.mark.filterwarnings("error:.*needs a gradient")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("inner", [128, 96])
def test_frozen_experts_pass_gradients_on(device, format, inner):
    layer, inputs = frozen_layer(device, format, inner=inner)
    weights = [octile.dequantize(each, torch.float32) for each in layer.quantized_weights()]
    biases = layer.gate_up_proj_bias, layer.down_proj_bias

    def exact(x, ids, routing_weights):
        return float64_layer(x, *weights, ids, routing_weights, layer.activation, biases)

    actual = step(layer, inputs, (0, 2))
    assert_near(actual, step(exact, inputs, (0, 2)))
    assert_same_bits(actual[0], layer(*inputs))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("assign", [False, True])
def test_frozen_experts_give_back_what_they_loaded(device, format, assign):
    layer, inputs = frozen_layer(device, format, hidden=1024)
    state = copy.deepcopy(layer.state_dict())
    assert all(tensor.dim() <= 3 for tensor in state.values())
    other = octile.nn.Experts(
        5,
        1024,
        128,
        True,
        "meta" if assign else device,
        torch.bfloat16,
        activation=layer.activation,
    )
    other.load_state_dict(state, assign=assign)
    assert other.state_dict().keys() == state.keys()
    assert_same_results([other.state_dict()[name] for name in state], [*state.values()])
    assert_same_bits(other(*inputs), layer(*inputs))
    assert_same_bits(copy.deepcopy(other).to(torch.bfloat16)(*inputs), layer(*inputs))
    assert other.half().down_proj_scale_inv.dtype == layer.down_proj_scale_inv.dtype


@pytest.mark.parametrize(
    "change, message",
    [
        ({"down_proj": torch.zeros(5, 160, 128)}, "down_proj is torch.float32"),
        ({"down_proj_scale_inv": torch.ones(5, 3, 3)}, "fits no format"),
        ({"down_proj_bias": torch.ones(4, 160)}, "down_proj_bias is"),
        ({"gate_up_proj": torch.zeros(5, 256, 160, dtype=torch.uint8)}, "this layer needs"),
    ],
)
def test_an_unfit_state_changes_nothing(change, message):
    layer, other = frozen_layer("cpu", "block")[0], frozen_layer("cpu", "per_row", tokens=3)[0]
    before = copy.deepcopy(layer.state_dict())
    state = other.state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_same_results([*layer.state_dict().values()], [*before.values()])
