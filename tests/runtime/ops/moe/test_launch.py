"""What the expert layer, routing and combining hand to the library, checked without a GPU."""

import pytest
import torch
from support.emulated_library import STREAM, emulate
from support.moe_cases import MoeCase, MoeTensors
from support.moe_instances import random_moe_case
from support.routing import check_combine, check_random_route
from support.tensors import assert_same_bits

import octile
from octile._native import abi
from octile.ops.moe import launch

CASE = MoeCase(tokens=12, experts=3, hidden=48, inner=32, top_k=2)


@pytest.fixture
def launches(monkeypatch):
    return emulate(monkeypatch)


def test_structs_describe_random_layers_when_new_and_when_repeated(launches):
    for seed in range(30):
        case = random_moe_case(seed)
        case = case.but(tokens=case.tokens % 20, experts=min(case.experts, 3), hidden=144)
        layer = MoeTensors(case, "cpu")
        for _ in range(2):
            assert_same_bits(layer.run().double(), layer.step_by_step(), case)
            assert launches[-1].workspace_bytes == case.plan().workspace_bytes
    assert len(launches) == 60 and {args.stream for args in launches} == {STREAM}


@pytest.mark.parametrize("out", ["new", "packed", "x"])
def test_a_repeated_layer_skips_its_checks(launches, monkeypatch, out):
    case = CASE.but(out=out, biases=("float32", "float16"), all_experts=5)
    case.check("cpu")
    monkeypatch.delattr(launch, "check_call")
    case.but(seed=1).check("cpu")
    assert len(launches) == 2


def test_optional_tensors_of_one_shape_are_told_apart(launches):
    case = CASE.but(hidden=64)
    for biases in [("float32", None), (None, "float32")] * 2:
        case.but(biases=biases).check("cpu")
    assert [bool(args.down_bias) for args in launches] == [False, True] * 2


def test_tensors_that_the_library_cannot_address_are_copied(launches):
    layer = MoeTensors(CASE.but(out="new", weights_dtype="float64"), "cpu")
    expected = layer.run().view(3, 4, -1).transpose(0, 1)
    x, ids, weights = (
        t.view(3, 4, -1).transpose(0, 1) for t in (layer.x, layer.ids, layer.weights)
    )
    for each in (
        x,
        x.clone(),
        [t.view(3, 4, -1).transpose(0, 1) for t in octile.quantize(layer.x)],
    ):
        for out in (None, torch.empty_like(expected)) * 2:
            result = octile.fused_moe(each, layer.gate_up, layer.down, ids, weights, out=out)
            assert out is None or result is out
            assert_same_bits(result, expected)


def test_autograd_sees_a_layer_that_runs_in_place(launches):
    layer = MoeTensors(CASE.but(out="x"), "cpu")
    for _ in range(3):
        loss = (torch.ones(1, requires_grad=True) * layer.x).sum()
        layer.call()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_structs_describe_random_routings_and_sums(launches):
    for seed in range(12):
        check_random_route(seed, "cpu")
        check_combine(seed, "cpu")
    assert sum(isinstance(args, abi.CombineArgs) for args in launches) == 24
    assert sum(isinstance(args, abi.RouteArgs) for args in launches) == 36


def test_the_combining_kernel_passes_gradients(launches):
    routing = octile.route(torch.tensor([[0, 1], [1, -1]]), 2)
    y, weights = torch.ones(4, 8, requires_grad=True), torch.full((2, 2), 0.5, requires_grad=True)
    routing.combine(y, weights).sum().backward()
    assert y.grad[:, 0].tolist() == [0.5, 0.5, 0.5, 0] and weights.grad.tolist() == [[8, 8], [8, 0]]
    assert isinstance(launches[-1], abi.CombineArgs)
